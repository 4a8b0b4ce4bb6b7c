"""optax's `adafactor` and `contrib.muon`, whose arguments a dialect's names cannot all say."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
import optax

from lion_core import Adafactor, Muon, Rule
from lion_core._util.nest import Keys, Leaves

from .._engine.arguments import is_live
from .._engine.transformation import Transformation
from .._engine.trees import TREES
from .._engine.unsupported import UnsupportedError
from . import states
from .calls import Meaning, check_slot_dtype, defaults_of, plainly, transformation_for
from .fallback import extends
from .layout import StockLayout, foreign_state, widened

#: The arguments of `muon` that are for `adamw`, by its names.
_OF_ADAMW = {name: f"adam_{name}" for name in ("b1", "b2", "eps_root", "weight_decay")}
#: An older `muon` lacks some of these, and has another formula.
MUON_ARGUMENTS = {*_OF_ADAMW.values(), "adam_learning_rate", "consistent_rms"}


def adafactor_options() -> list[str]:
    said = ("beta2_decay", "factor", "weight_decay")
    return [name for name in _meaning(Adafactor, optax.adafactor).options if name not in said]


def adafactor(theirs: Any, arguments: dict[str, Any], own: dict[str, Any]) -> Transformation:
    _refuse_arrays(arguments, "decay_rate", "clipping_threshold", "eps", "min_dim_size_to_factor")
    rest = dict(arguments)
    check_slot_dtype(rest.pop("dtype_momentum"))  # The state shows it.
    if rest["learning_rate"] is None:
        rest["learning_rate"] = 1.0
    decay = rest.pop("weight_decay_rate")
    settings = {
        "beta2_decay": -rest.pop("decay_rate"),
        "factor": "largest" if rest.pop("factored") else "none",
        "weight_decay": 0.0 if decay is None else decay,
    }
    ours = transformation_for([_meaning(Adafactor, optax.adafactor)], rest, settings | own)
    plain = plainly(optax.adafactor, arguments)
    return replace(ours, layout=StockLayout("adafactor", theirs, plain, extends(own)))


def muon(
    serve_adamw: Callable[..., Transformation],
    theirs: Any,
    arguments: dict[str, Any],
    own: dict[str, Any],
) -> "_Muon":
    _refuse_arrays(arguments, "ns_steps", "consistent_rms")
    rest = dict(arguments)
    of_adamw = defaults_of(optax.adamw) | {k: rest.pop(name) for k, name in _OF_ADAMW.items()}
    of_adamw |= {name: rest[name] for name in ("learning_rate", "eps", "mu_dtype", "nesterov")}
    if (lr := rest.pop("adam_learning_rate")) is not None:
        of_adamw["learning_rate"] = lr
    numbers, rms = rest.pop("muon_weight_dimension_numbers"), rest.pop("consistent_rms")

    with jax.ensure_compile_time_eval(), jax.enable_x64(True):  # They may be a preset's name.
        state = optax.contrib.muon(1.0, rest["ns_coeffs"], rest["ns_steps"]).init({})
    rows = np.asarray(optax.tree_utils.tree_get(state, "ns_coeffs")).tolist()
    rest |= {"ns_coeffs": rows, "ns_steps": len(rows) if np.ndim(rows) == 2 else rest["ns_steps"]}
    scale = {} if rms is None else {"adjust_lr_fn": "match_rms_adamw", "target_rms": rms}
    ours = transformation_for([_meaning(Muon, optax.contrib.muon)], rest, scale | own)
    plain = plainly(optax.contrib.scale_by_muon, {"mu_dtype": rest["mu_dtype"]})
    matrices = replace(ours, layout=StockLayout("muon", theirs, plain, False))
    return _Muon(theirs, matrices, serve_adamw(theirs, of_adamw, own), numbers)


@dataclass(eq=False)
class _Muon:
    """A partition, whose state shows which tensors each of its two rules has.

    Attributes:
        numbers: optax's `muon_weight_dimension_numbers`.
    """

    stock: optax.GradientTransformation
    matrices: Transformation
    others: Transformation
    numbers: Any

    def init(self, params: Any) -> Any:
        return widened(self.others.rule, self.stock.init(params))

    def update(self, grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
        if sorted(getattr(state, "inner_states", ())) != ["adam", "muon"]:
            raise foreign_state("muon", type(state).__name__)
        steps: Leaves = {}
        inner, left = {}, set(TREES.present(grads))
        for label, half in {"muon": self.matrices, "adam": self.others}.items():
            masked = state.inner_states[label]
            trees = [tree for part in states.parts(masked) for tree in part.slots.values()]
            own = {keys for tree in trees for keys in TREES.present(tree)}
            half = replace(half, settings=self._axes(grads, own) if label == "muon" else None)
            found, new = half.update(_only(own, grads), masked.inner_state, _only(own, params))
            steps |= TREES.present(found)
            inner[label], left = masked._replace(inner_state=new), left - own
        for keys in left:
            raise ValueError(f"the state has no slot for {TREES.path(keys)!r}")
        return TREES.replaced(grads, steps), state._replace(inner_states=inner)

    def _axes(self, grads: Any, among: set[Keys]) -> dict[Keys, dict[str, Any]]:
        """Muon's settings for each tensor."""
        numbers = self.numbers(grads) if callable(self.numbers) else self.numbers
        kind, found = optax.contrib.MuonDimensionNumbers, {}
        prefixes = jax.tree_util.tree_leaves_with_path(numbers, lambda x: isinstance(x, kind))
        for keys, grad in TREES.present(grads).items():
            for prefix, (inputs, outputs) in prefixes if keys in among else ():
                if keys[: len(prefix)] == prefix:
                    named = {at % max(1, np.ndim(grad)) for at in np.append(inputs, outputs)}
                    batch = [at for at in range(np.ndim(grad)) if at not in named]
                    found[keys] = {"out_axes": outputs, "batch_axes": batch or None}
        return found


def _meaning(kind: type[Rule], factory: Callable[..., Any]) -> Meaning:
    return Meaning(kind, kind.dialects["optax"], defaults_of(factory))


def _refuse_arrays(arguments: Mapping[str, Any], *names: str) -> None:
    for name in names:
        if is_live(arguments[name]):
            raise UnsupportedError(
                f"{name} must be a Python number: give it to inject_hyperparams in static_args"
            )


def _only(own: set[Keys], tree: Any) -> Any:
    """As `optax.masked` hands a tree on."""
    others = TREES.present(tree).keys() - own
    return TREES.replaced(tree, dict.fromkeys(others, optax.MaskedNode()))
