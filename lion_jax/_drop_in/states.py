"""Finding the slots and counts in an optax state, however it is nested, and putting new ones in."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from lion_core._frontend import BUILT_IN, SharedSlots

from .._checked import Checked
from .._engine.trees import TREES
from .._state import State


class RoundingCount(NamedTuple):
    """How `parts` shows the count that a drop-in keeps where optax's state has none.

    In the state it is a bare uint32 in the place of an `EmptyState`. orbax and flax match either
    with the other, and then give the `EmptyState`, None or `{}`.
    """

    count: Any


#: The states that count updates but hold no slots, and the field in which they count.
_COUNTS = {
    "RoundingCount": "count",
    "ScaleByScheduleState": "count",
    "WrappedScheduleState": "count",
    "WeightDecaySchedule": "count",
    "InjectHyperparamsState": "count",
    "InjectStatefulHyperparamsState": "count",
    "MultiStepsState": "gradient_step",
}

#: The states that show a schedule, and the argument that it moves.
_SCHEDULES = {"ScaleByScheduleState": "learning_rate", "WeightDecaySchedule": "weight_decay"}

#: States that hold nothing that a later update depends on, beside the states inside them.
_WRAPPERS = ("MaskedState", "PartitionState", "MultiTransformState", "ApplyIfFiniteState")
_INNER = ["inner_state", "inner_states", "inner_opt_state", "fast_state", "hyperparams_states"]
_INNER += ["base_optimizer_state"]
_SHARED = {name for kind in BUILT_IN.values() for name in kind()._shared}


class Part(NamedTuple):
    """One of the named tuples in a state.

    Attributes:
        rule: What the caller says that the whole state follows: a rule, some by label, or None.
        label: Its label in `optax.partition`, if it is inside one.
        injected: The constant numbers of each `inject_hyperparams` around it, and its own.
        accumulated: Whether it is `optax.MultiSteps`' state, or inside that.
    """

    state: Any
    rule: Any
    label: Any = None
    injected: Mapping[str, Any] = {}
    accumulated: bool = False

    @property
    def kind(self) -> str:
        return type(self.state).__name__

    @property
    def is_ours(self) -> bool:
        return isinstance(self.state, State)

    @property
    def own_rule(self) -> Any:
        return self.rule.get(self.label) if isinstance(self.rule, Mapping) else self.rule

    @property
    def shared_keys(self) -> list[str]:
        """Those of its `slots` that are one scalar, as far as the rule tells."""
        if not self.is_ours:
            return [name for name in self.fields if name in _SHARED]
        return SharedSlots(self.own_rule, ()).names if self.own_rule else []

    @property
    def fields(self) -> dict[str, str]:
        """Where one of optax's states has each slot. Rules share states, so its own comes first."""
        own = self.own_rule
        rules = [own, *BUILT_IN.values()]
        if self.kind == "EmaState":  # Adafactor's momentum, or else an average beside the rule.
            rules = [own] if "exp_avg" in getattr(own, "_all_slots", ()) else []
        for rule in rules:
            main = getattr(rule, "dialects", {}).get("optax")
            for dialect in main._family() if main else ():
                if self.kind in dialect.states.split():
                    slots = dialect.slots.items()
                    return {ours: its for ours, its in slots if its in self.state._fields}
        return {}

    @property
    def slots(self) -> dict[str, Any]:
        """Trees like the parameters, by our names."""
        if self.is_ours:
            return self.state.slots
        state = _without_placeholders(self.state) if self.kind == "FactoredState" else self.state
        trees = {ours: getattr(state, its) for ours, its in self.fields.items()}
        for name in (ours for ours, its in self.fields.items() if its == "count"):
            trees[name] = jax.tree.map(lambda x: x.astype("float32"), trees[name])
        return {name: x for name, x in trees.items() if state is self.state or TREES.present(x)}

    @property
    def corrects_bias(self) -> bool:
        """Whether its count belongs to the slots, and not to a schedule."""
        return self.is_ours or bool(self.fields)

    @property
    def count_field(self) -> str | None:
        if self.corrects_bias:
            return "count" if "count" in self.state._fields else None
        return _COUNTS.get(self.kind)

    @property
    def count_fields(self) -> list[str]:
        """AdEMAMix's state has a second one, which indexes the schedules of `b3` and `alpha`."""
        return [x for x in (self.count_field, "count_m2") if x and hasattr(self.state, x)]

    @property
    def scheduled(self) -> list[str]:
        """The arguments that a schedule of optax's moves."""
        injected = list(getattr(self.state, "hyperparams_states", ()))
        return [_SCHEDULES[self.kind]] if self.kind in _SCHEDULES else injected

    @property
    def is_known(self) -> bool:
        stateless = self.kind in _WRAPPERS or not jax.tree.leaves(self.state)
        return stateless or self.corrects_bias or self.kind in _COUNTS

    @property
    def own_fields(self) -> dict[str, Any]:
        """All but the states inside it."""
        return {name: x for name, x in self.state._asdict().items() if name not in _INNER}

    def with_slots(self, slots: Mapping[str, Any]) -> dict[str, Any]:
        """The fields to replace, for these trees."""
        if self.is_ours:
            return {"slots": dict(slots)}
        fields = {its: slots[ours] for ours, its in self.fields.items() if ours in slots}
        fields.pop("count", None)  # A slot may read it, but it advances as a count does.
        if self.kind != "FactoredState":
            return fields
        return {
            k: TREES.replaced(getattr(self.state, k), TREES.present(x)) for k, x in fields.items()
        }


def parts(state: Any, rule: Any = None) -> list[Part]:
    found: list[Part] = []

    def collect(part: Part) -> dict[str, Any]:
        found.append(part)
        return {}

    rebuilt(state, rule, collect)
    return found


def rebuilt(state: Any, rule: Any, changes: Callable[[Part], dict[str, Any]]) -> Any:
    """A state of the same structure, with the fields that `changes` gives for each part."""

    def walk(node: Any, around: Part) -> Any:
        if isinstance(node, tuple) and hasattr(node, "_fields"):
            part = _inside(around, node)
            inner = {
                name: walk(getattr(node, name), part) for name in node._fields if name in _INNER
            }
            return node._replace(**inner, **changes(part))  # type: ignore[attr-defined]
        if isinstance(node, Checked):
            return node._trusted((member(child, around) for child in node), node._fault)
        if isinstance(node, tuple | list):
            return type(node)(member(child, around) for child in node)
        if isinstance(node, dict):
            labelled = around.kind in ("PartitionState", "MultiTransformState")
            return type(node)(
                (key, walk(child, around._replace(label=key) if labelled else around))
                for key, child in node.items()
            )
        return node

    def member(node: Any, around: Part) -> Any:
        return walk(RoundingCount(node), around).count if is_count(node) else walk(node, around)

    return walk(state, Part(None, rule))


def is_count(node: Any) -> bool:
    """Whether it is a `RoundingCount` as the state holds it."""
    return getattr(node, "dtype", None) == np.uint32 and node.shape == ()


def is_negated(part: Part, slot: str) -> bool:
    """optax applies the lr together with the minus sign, so a buffer that has one has both."""
    has_lr = getattr(part.rule, "lr_in_buffer", False)
    return not part.is_ours and slot == "momentum_buffer" and has_lr


def _without_placeholders(state: Any) -> Any:
    """Adafactor's state has an array of shape (1,) wherever a tensor lacks a slot."""
    rows, columns = TREES.present(state.v_row), TREES.present(state.v_col)
    factored = {k for k in rows if not np.shape(rows[k]) == np.shape(columns[k]) == (1,)}
    others = dict.fromkeys(rows.keys() - factored)
    return state._replace(
        v_row=TREES.replaced(state.v_row, others),
        v_col=TREES.replaced(state.v_col, others),
        v=TREES.replaced(state.v, dict.fromkeys(factored)),
    )


def _inside(around: Part, node: Any) -> Part:
    scheduled = getattr(node, "hyperparams_states", {})
    own = {k: v for k, v in getattr(node, "hyperparams", {}).items() if k not in scheduled}
    accumulated = around.accumulated or type(node).__name__ == "MultiStepsState"
    return Part(node, around.rule, around.label, {**around.injected, **own}, accumulated)
