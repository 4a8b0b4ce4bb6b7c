"""An optax state, its parameters and the rule that the caller says it follows, checked together."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import numpy as np

from lion_core import Rule
from lion_core._define.mismatch import check_slot_names
from lion_core._frontend import Tensor, check_rule, hyperparameter_names
from lion_core._util.checks import finite, live
from lion_core._util.dtypes import to_numpy
from lion_core._util.lazy import Stored
from lion_jax._checked import Checked
from lion_jax._drop_in import states
from lion_jax._drop_in.states import Part
from lion_jax._engine.trees import TREES, inexact_paths, masked_out
from lion_porting.snapshot import Reading

from .. import codec


class LiveState:
    """Raises ValueError or TypeError unless state, parameters and rule fit together.

    Attributes:
        parts: The states whose slots and counts belong to a snapshot.
        foreign: The others, by their class names. A second of one class has "#2" after it.
    """

    def __init__(self, state: Any, params: Any, rule: Any, learning_rate: Any, mask: Any) -> None:
        self._params, self._rule = params, rule
        self._learning_rate, self._mask = learning_rate, mask
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((state, params))):
            raise TypeError("snapshots need real values: call this outside of jax.jit")
        found = states.parts(state, rule)
        if not found:
            raise TypeError(f"state must be an optax state, got {type(state).__name__}")
        for node in jax.tree.leaves(state, lambda x: isinstance(x, Checked)):
            if isinstance(node, Checked):
                node._check()
        self._accumulates = any(part.accumulated for part in found)
        self.parts = [part for part in found if self.covers(part)]
        self.foreign: dict[str, Part] = {}
        for part in (part for part in found if not self.covers(part)):
            earlier = sum(x.kind == part.kind for x in self.foreign.values())
            self.foreign[part.kind + f"#{earlier + 1}" * bool(earlier)] = part

    def covers(self, part: Part) -> bool:
        """Outside of MultiSteps a count is of micro-batches, and no state says how many."""
        outside = self._accumulates and not part.accumulated and part.count_field is not None
        return part.is_known and not outside

    @property
    def is_scheduled(self) -> bool:
        """Whether optax moves the lr."""
        return callable(self._learning_rate)

    def unstated_schedules(self) -> list[str]:
        """The arguments that the state shows to be scheduled, without the caller saying how."""
        found = []
        for rule, parts in self._divisions():
            stated = self._learning_rate is not None or rule.schedule or codec.warms_up(rule)
            ours = {x for x, key in hyperparameter_names(rule).items() if key in rule._schedules}
            names = (name for part in parts for name in part.scheduled if name not in ours)
            found += [name for name in names if not (stated and name == "learning_rate")]
        return list(dict.fromkeys(found))

    def plain(self) -> list[codec.Part]:
        return list(map(plain, self.parts))

    def trained(self, count: int | None) -> tuple[Rule, dict[str, Reading]]:
        """The first rule and the tensors by name, with the lr that follows `count` updates."""
        divisions = [
            (self._live(rule, parts, count or 0), list(map(plain, parts)))
            for rule, parts in self._divisions()
        ]
        params = named(self._params)
        found = codec.decode(
            divisions, {path: _stored(x) for path, (_, x) in params.items()}, count
        )
        tensors = [
            Tensor(params[path][0], path, x.weight.shape, x.weight.dtype.name, x.rule, -1)
            for path, x in found.items()
        ]
        ours = any(part.is_ours for part in self.parts) and len(divisions) == 1
        for tensor, out in zip(tensors, masked_out(tensors, self._mask, self._params), strict=True):
            if out:
                tensor = tensor._replace(rule=tensor.rule.replace(weight_decay=0.0))
                found[tensor.path] = found[tensor.path]._replace(rule=tensor.rule)
            if ours:  # The codec lets a carry be missing.
                needed = [*tensor.program.slots, *tensor.rule._shared]
                check_slot_names(tensor.rule, found[tensor.path].slots, needed)
        return divisions[0][0], found

    def _divisions(self) -> list[tuple[Rule, list[Part]]]:
        """Each rule, with the parts of the state that follow it."""
        if not isinstance(self._rule, Mapping) or not self._rule:
            return [(check_rule(self._rule), self.parts)]
        labels = list(dict.fromkeys(part.label for part in self.parts if part.label is not None))
        holding = [part.label for part in self.parts if part.slots]
        if set(self._rule) - set(labels) or set(holding) - set(self._rule):
            raise ValueError(
                f"rule has the labels {list(self._rule)}, but optax.partition's state has {labels}"
            )
        return [
            (check_rule(rule), [part for part in self.parts if part.label == label])
            for label, rule in self._rule.items()
        ]

    def _live(self, rule: Rule, parts: list[Part], count: int) -> Rule:
        codec.check_origin(rule, [scalar(part.state.rule_id) for part in parts if part.is_ours])
        injected = {name: jax.tree.leaves(x)[0] for p in parts for name, x in p.injected.items()}
        rule = codec.with_injected(rule, injected)
        if self._learning_rate is None:
            return rule
        lr = self._learning_rate(count) if self.is_scheduled else self._learning_rate
        return rule.replace(lr=live(finite("learning_rate", lr)))


def plain(part: Part) -> codec.Part:
    role: Any = "rounding" if part.kind == "RoundingCount" else "schedule"
    slots, keys = part.slots, part.shared_keys
    shared = {key: _stored(jax.tree.leaves(slots[key])[0]) for key in slots if key in keys}
    return codec.Part(
        "ours" if part.is_ours else "slots" if part.corrects_bias else role,
        scalar(getattr(part.state, part.count_field)) if part.count_field else None,
        {slot: _arrays(tree) for slot, tree in slots.items() if slot not in shared},
        scalar(part.state.mini_step) if part.kind == "MultiStepsState" else 0,
        shared,
    )


def named(tree: Any) -> dict[str, tuple[Any, Any]]:
    """The keys and the array of each leaf that holds floats."""
    leaves, paths = TREES.leaves(tree), inexact_paths(tree)
    found = {path: (keys, leaves[keys]) for keys, path in paths.items()}
    if twice := [path for keys, path in paths.items() if found[path][0] != keys]:
        raise ValueError(f"two parameters share the path {twice[0]!r}")
    return found


def scalar(value: Any) -> Any:
    """The Python number in an array, or in the variable of flax.nnx that wraps one."""
    if (array := jax.tree.leaves(value)[0]).size != 1:
        raise ValueError(
            f"the state has a count of shape {array.shape}, as after pmap or vmap: pass one copy "
            "of it and of params, such as flax.jax_utils.unreplicate gives"
        )
    return array.item()


def _arrays(tree: Any) -> dict[str, Stored]:
    leaves = TREES.leaves(tree)
    return {path: _stored(leaves[keys]) for keys, path in TREES.paths(tree).items()}


def _stored(leaf: Any) -> Stored:
    dtype = to_numpy(TREES.dtype_of(leaf))
    return Stored(np.shape(leaf), dtype, partial(np.asarray, leaf, dtype))
