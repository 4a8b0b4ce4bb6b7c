"""`record`, for any optax transformation."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np
import optax
from jax.experimental import io_callback

from lion_core import Rule
from lion_core._files.container import StrPath
from lion_core._frontend import BUILT_IN, check_rule, factory_name
from lion_jax._drop_in import states
from lion_jax._drop_in.chain import Chain
from lion_jax._drop_in.fallback import DropIn
from lion_jax._engine.arguments import ScalarOrSchedule
from lion_jax._engine.transformation import Transformation
from lion_jax._engine.trees import TREES, inexact_paths
from lion_porting.trace import Observed, Recording, as_stock

from .. import codec
from . import forward
from .state import LiveState, plain, scalar


class Recorded(optax.GradientTransformationExtraArgs):
    """A transformation that writes a trace."""

    def observe(
        self,
        inputs: Any = None,
        output: Any = None,
        loss: Any = None,
        modules: Mapping[str, Any] | None = None,
    ) -> None:
        """Before `update`, keep sketches of a loss, or of a forward pass that is not flax's.

        Args:
            inputs: The batch: an array, or a list or dict of them.
            output: The model's, such as its logits.
            loss: The number that is differentiated.
            modules: Outputs in their order, by the names that the other run has for those modules.
        """
        self.init.__self__.recording.observe(inputs, output, loss, modules)

    def close(self) -> None:
        """Finish writing the steps so far, and record no more. The run goes on."""
        with self.init.__self__.recording:
            jax.effects_barrier()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def record(
    optimizer: optax.GradientTransformation,
    folder: StrPath,
    rule: Rule | Mapping[Any, Rule] | None = None,
    *,
    learning_rate: ScalarOrSchedule | None = None,
    mask: Any = None,
    start: int = 1,
    stop: int | None = None,
    last: int | None = None,
    overwrite: bool = False,
) -> Recorded:
    """The same transformation with the same state, which also writes each step to a trace.

    It also keeps sketches of flax's forward passes that are traced from now on.
    Its `update` needs the parameters. JAX runs ahead of Python, so before reading the trace from
    the same process, call its `close()`, leave its `with` block, or call `jax.effects_barrier()`.

    Put it inside `optax.MultiSteps`. Modules inside a `scan` or `remat` give no sketches. Steps
    outside `start` and `stop` still reach the host.

    Args:
        optimizer: Any transformation whose updates go to `optax.apply_updates`.
        folder: It is made if need be.
        rule: What the transformation computes, as in `snapshot`, and so are `learning_rate` and
            `mask`. Ours know all three. Without a rule, `lion-suite diff` works it out if it can.
        start: The first step to keep. A run's first update is step 1.
        stop: The last step to keep.
        last: Keep only this many of the latest steps.
        overwrite: Replace a trace that the folder holds. Otherwise that is a FileExistsError.
    """
    if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
        raise TypeError(f"optimizer must be an optax transformation, got {optimizer!r}")
    ours = getattr(optimizer.update, "__self__", None)
    if isinstance(ours, Transformation):
        if any(given is not None for given in (rule, learning_rate, mask)):
            raise ValueError(
                "this transformation knows its rule, learning_rate and mask: omit them"
            )
        name = factory_name(type(ours.rule)) if ours.rule._name in BUILT_IN else "from_rule"
        kind = f"lion_jax.{name}"
        rule, mask, live = ours.rule, ours.mask, ours.live
    else:
        for each in rule.values() if isinstance(rule, Mapping) else [rule] * (rule is not None):
            check_rule(each)
        if rule is None and mask is not None:
            raise ValueError("mask says where a rule's weight decay applies, so it needs the rule")
        schedule = learning_rate if callable(learning_rate) else lambda count: learning_rate
        kind, live = "optax", {} if learning_rate is None else {"lr": schedule}
        rule, ahead = codec.looking_ahead(rule, learning_rate)
        live |= ahead
    recording = Recording(
        folder, "jax", kind, start=start, stop=stop, last=last, overwrite=overwrite
    )
    forward.watch(recording)
    recorder = _Recorder(optax.with_extra_args_support(optimizer), recording, rule, live, mask)
    return Recorded(recorder.init, recorder.update)


@dataclass(frozen=True, eq=False)
class _Recorder:
    """`live` holds functions of the count, by the names in `Rule._hypers`."""

    inner: Any
    recording: Recording
    rule: Any
    live: Mapping[str, Any]
    mask: Any

    def init(self, params: Any) -> Any:
        state = self.inner.init(params)
        _refuse_accumulation(state)
        traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((state, params)))
        if self.rule is not None and not traced:  # From a compiled step, an error is hard to read.
            LiveState(state, params, self.rule, None, self.mask).trained(0)
        return state

    def update(self, updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        if self.recording._closed:
            return self.inner.update(updates, state, params, **extra)
        if params is None:
            raise ValueError("record needs the parameters: call update(gradients, state, params)")
        _refuse_accumulation(state)
        steps, new_state = self.inner.update(updates, state, params, **extra)
        arrays, names, moves = TREES.leaves(params), inexact_paths(params), TREES.leaves(steps)
        grads = TREES.matching(arrays, updates, "the gradients")
        if len(set(names.values())) != len(names):
            raise ValueError("two parameters have the same path, so a trace cannot name them")
        parts = states.parts(state, self.rule)
        counts = [getattr(part.state, part.count_field) for part in parts if part.count_field]
        counts = jax.tree.leaves(counts) or [0]
        values = {
            "state": state,
            "params": params,
            "before": {name: arrays[keys] for keys, name in names.items()},
            "grads": {name: grads[keys] for keys, name in names.items()},
            "after": {name: _applied(arrays[k], moves.get(k)) for k, name in names.items()},
            # The host cannot call JAX, and only it knows which count is the schedule's.
            "live": [(n, {name: at(n) for name, at in self.live.items()}) for n in counts],
            "lrs": [getattr(p.state, "hyperparams", {}) for p in states.parts(new_state)],
        }
        leaves, structure = jax.tree.flatten(values)
        sent = {at: x for at, x in enumerate(leaves) if isinstance(x, jax.Array)}
        kept = [None if at in sent else x for at, x in enumerate(leaves)]

        def write(got: dict[int, Any]) -> None:
            found = [np.asarray(got[at]) if at in got else x for at, x in enumerate(kept)]
            self._write(jax.tree.unflatten(structure, found))

        io_callback(write, None, jax.lax.stop_gradient(sent), ordered=True)
        return steps, new_state

    def _write(self, values: dict[str, Any]) -> None:
        state, params = values["state"], values["params"]
        parts = states.parts(state, self.rule)
        count = codec.count_of(
            LiveState(state, params, self.rule, None, None).plain() if parts else []
        )
        if count is not None:
            self.recording._seek(count)
        if self.recording._skips():
            self.recording._pass()
            return
        live = next(numbers for n, numbers in values["live"] if n == (count or 0))
        lr = live.get("lr", _injected_lr(values["lrs"]))
        lr = None if lr is None else float(lr)
        corrections = [
            plain(part).count or 0 for part in parts if part.corrects_bias and part.count_field
        ]
        updates = max(corrections, default=count or 0)
        seen = {
            name: Observed(np.asarray(weight), values["grads"][name], None, lr, updates, {})
            for name, weight in values["before"].items()
        }
        if self.rule is not None and (lr is None or 0 <= lr < np.inf):
            rule = self.rule
            if others := {name: np.asarray(x) for name, x in live.items() if name != "lr"}:
                rule = codec.with_injected(rule, others)
            run = LiveState(state, params, rule, lr, self.mask)
            ours = any(part.is_ours for part in parts)
            is_drop_in = _has_drop_in(self.inner.update)
            for name, (own, step, weight, slots) in run.trained(count)[1].items():
                if not ours:
                    stored = as_stock(own, weight.dtype.name)
                    own = stored.replace(rounding=own.rounding) if is_drop_in else stored
                arrays = {slot: np.asarray(array).copy() for slot, array in slots.items()}
                seen[name] = seen[name]._replace(rule=own, updates=step, slots=arrays)
        self.recording._add(count or 0, seen, values["after"])


def _has_drop_in(update: Any) -> bool:
    owner = getattr(update, "__self__", None)
    members = owner.members.values() if isinstance(owner, Chain) else ()
    return isinstance(owner, DropIn) or any(map(_has_drop_in, members))


def _applied(param: Any, update: Any) -> Any:
    param = jax.numpy.asarray(param)
    return param if update is None else optax.apply_updates(param, update)


def _injected_lr(hyperparams: list[Mapping[str, Any]]) -> Any:
    """The lr that `optax.inject_hyperparams` has just used, if there is exactly one."""
    found = [each["learning_rate"] for each in hyperparams if "learning_rate" in each]
    return scalar(found[0]) if len(found) == 1 else None


def _refuse_accumulation(state: Any) -> None:
    if any(part.accumulated for part in states.parts(state)):
        raise ValueError(
            "record would see only parts of each gradient here: "
            "write optax.MultiSteps(record(optimizer, ...), ...)"
        )
