"""An optax state, its parameters and the rule that the caller says it follows, checked together."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from lion_core import SGD, Rule
from lion_core._compile.driver import Tensor
from lion_core._define.mismatch import check_rule_id, check_slot_names, check_slot_shape
from lion_core._ir.dtypes import COMPLEX
from lion_core._rule import check_rule
from lion_core._util.checks import finite
from lion_jax._checked import Checked
from lion_jax._drop_in import states
from lion_jax._drop_in.states import Part
from lion_jax._engine.trees import TREES, exclude, inexact_paths
from lion_porting.snapshot import Reading


class Trained(NamedTuple):
    """A parameter, and for each of its slots the part of the state that holds it, and the array."""

    tensor: Tensor
    param: Any
    slots: dict[str, tuple[Part, Any]]


class Run:
    """Raises ValueError or TypeError unless state, parameters and rule fit together.

    Attributes:
        parts: The states whose slots and counts belong to a snapshot.
        foreign: The class names of the others.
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
        self.foreign = [part.kind for part in found if not self.covers(part)]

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
            stated = self._learning_rate is not None or rule.schedule is not None
            names = (name for part in parts for name in part.scheduled)
            found += [name for name in names if not (stated and name == "learning_rate")]
        return list(dict.fromkeys(found))

    def count(self) -> int | None:
        """The index of the schedule, which optax keeps apart from the count of bias correction."""
        ours = [part for part in self.parts if part.is_ours]
        schedules = [p for p in self.parts if not p.corrects_bias and p.kind != "RoundingCount"]
        for parts in (ours, schedules, self.parts):
            if counts := [count_of(part) for part in parts if part.count_field]:
                return max(counts)
        return None

    def trained(self, count: int) -> tuple[Rule, dict[str, Trained]]:
        """The first rule and the tensors by name, with the lr that follows `count` updates."""
        arrays, paths = TREES.leaves(self._params), inexact_paths(self._params)
        divisions = [(self._live(rule, parts, count), parts) for rule, parts in self._divisions()]
        held = [_slots_by_path(parts) for _, parts in divisions]
        claimed = {path for slots in held for path in slots}
        if strays := sorted(claimed - set(paths.values())):
            raise ValueError(f"the state has slots for {strays[0]!r}, which params lacks")
        found = {}
        for (rule, parts), slots in zip(divisions, held, strict=True):
            free = {keys for keys, path in paths.items() if path in slots or path not in claimed}
            # A tensor without slots is not trained, unless it needs none, as under plain SGD.
            tensors = [
                t
                for t in TREES.describe(rule, self._params, free)
                if not slots
                or t.path in slots
                or not t._replace(rule=rule._for_tensor(t.path, len(t.shape))).program.slots
            ]
            for tensor in exclude(rule, tensors, self._mask, self._params):
                if tensor.path in found:
                    raise ValueError(f"two parameters or two rules share the path {tensor.path!r}")
                found[tensor.path] = Trained(
                    tensor, arrays[tensor.keys], slots.get(tensor.path, {})
                )
                _check(found[tensor.path], any(part.is_ours for part in parts))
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
        ours = [part for part in parts if part.is_ours]
        for part in ours:
            check_rule_id(rule, states.scalar(part.state.rule_id))
        if not ours and any(x.like != "optax" for x in rule._parts.values() or [rule]):
            raise ValueError(
                "the state is optax's own, and does not say which formula made it: describe the "
                f'optimizer with a rule that has like="optax", got {rule}'
            )
        injected = {name: value for part in parts for name, value in part.injected.items()}
        rule = states.with_injected(rule, injected)
        if self._learning_rate is None:
            return rule
        lr = self._learning_rate(count) if self.is_scheduled else self._learning_rate
        return rule._with(lr=max(finite("learning_rate", lr), 0.0))


def count_of(part: Part) -> int:
    return states.scalar(getattr(part.state, part.count_field or ""))


def reading_of(trained: Trained, count: int | None) -> Reading:
    """Copies of one tensor and its slots, with our signs."""
    tensor, param, held = trained
    slots = {
        slot: np.array(states.signed(part, tensor.rule, slot, leaf))
        for slot, (part, leaf) in held.items()
    }
    steps = [count_of(part) for part, _ in held.values() if part.count_field]
    if not steps:  # Without a count, a buffer still shows that the first step is over.
        steps = [int(any(slot.any() for slot in slots.values())) if count is None else count]
    return Reading(tensor.rule, steps[0], np.array(param, tensor.dtype), slots)


def _slots_by_path(parts: list[Part]) -> dict[str, dict[str, tuple[Part, Any]]]:
    found: dict[str, dict[str, tuple[Part, Any]]] = {}
    for part in parts:
        for slot, tree in part.slots.items():
            arrays = TREES.leaves(tree)
            for keys, path in TREES.paths(tree).items():
                if slot in found.setdefault(path, {}):
                    raise ValueError(f"the state holds slot {slot!r} of {path!r} twice")
                found[path][slot] = (part, arrays[keys])
    return found


def _check(trained: Trained, ours: bool) -> None:
    tensor, _, slots = trained
    needed = tensor.program.slots if ours else tensor.rule._slots_of(tensor.shape)
    check_slot_names(tensor.rule, slots, needed)
    for slot, (_, leaf) in slots.items():
        check_slot_shape(tensor.rule, slot, tensor.path, leaf.shape, tensor.shape)
    if not ours and tensor.dtype in COMPLEX and not isinstance(tensor.rule, SGD):
        raise TypeError(
            f"{tensor.path!r} is complex: optax takes its modulus, where a rule sees two reals"
        )
