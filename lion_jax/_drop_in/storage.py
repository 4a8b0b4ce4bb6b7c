"""optax keeps each slot in a dtype of its own choice, so here a tensor's rule follows its state."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import jax

from lion_core._backend import COMPLEX, HALF, SGD, Keys, Rule, Tensor

from .._engine.transformation import Transformation
from .._engine.trees import TREES

#: For each tensor, the dtype of each of its slots.
Dtypes = Mapping[Keys, Mapping[str, str]]


@dataclass(frozen=True, eq=False)
class AsStored(Transformation):
    """`settings` holds those in which a tensor departs from the rule."""

    dtypes: Dtypes
    settings: Mapping[Keys, Mapping[str, Any]] = field(default_factory=dict)

    def _as_stored(self, tensors: list[Tensor]) -> list[Tensor]:
        tensors = [
            t._replace(rule=t.rule._with(**own)) if (own := self.settings.get(t.keys)) else t
            for t in tensors
        ]
        return [t._replace(rule=_rule_for(t, self.dtypes.get(t.keys, {}))) for t in tensors]


def dtypes_of(slots: Mapping[str, Any]) -> Dtypes:
    found: dict[Keys, dict[str, str]] = {}
    for name, tree in slots.items():
        for keys, leaf in TREES.present(tree).items():
            found.setdefault(keys, {})[name] = TREES.dtype_of(leaf)
    return found


def small_ones_widened(rule: Rule, slots: Mapping[str, Any]) -> dict[str, Any]:
    """A rule holds these in the working precision, where optax has the parameter's dtype."""

    def widened(slot: Any) -> Any:
        return slot.astype("float32") if TREES.dtype_of(slot) in HALF else slot

    small = [name for name, slot in rule._all_slots.items() if slot.axes is not None]
    return {name: jax.tree.map(widened, slots[name]) for name in small if name in slots}


def _rule_for(tensor: Tensor, dtypes: Mapping[str, str]) -> Rule:
    """The tensor's rule, with these slot dtypes wherever a rule can have them."""
    if tensor.dtype in COMPLEX and not isinstance(tensor.rule, SGD):
        raise TypeError(
            f"parameter {tensor.path!r} is complex: optax takes its modulus, where a rule sees "
            "two reals"
        )
    program = tensor.program
    wanted = {k: x if k in program.axes else dtypes.get(k, x) for k, x in program.slots.items()}
    if wanted == program.slots:
        return tensor.rule
    narrow = {"int8", *HALF, "float32"} - {program.work}
    return _with_slot_dtype(tensor.rule, tuple(x for x in wanted.items() if x[1] in narrow))


@lru_cache(maxsize=256)
def _with_slot_dtype(rule: Rule, dtypes: tuple[tuple[str, str], ...]) -> Rule:
    return rule._with(slot_dtype=dict(dtypes) or None)
