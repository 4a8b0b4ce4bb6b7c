"""The state of a transformation, and refusing one that does not fit."""

from contextlib import suppress
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from lion_core import Rule
from lion_core._frontend import check_rule_id, id_for, name_of_id, named

from ._checked import Checked, register
from ._engine.codes import miscast, number_in
from ._engine.trees import TREES


class _Fields(NamedTuple):
    count: jax.Array  # type: ignore[assignment]  # optax's name for it; it hides `tuple.count`.
    rule_id: jax.Array
    slots: dict[str, Any]
    rule_name: dict[str, None]


class State(_Fields, Checked):
    """What a transformation remembers between steps.

    It holds no settings, so build the same transformation to resume. orbax, `flax.serialization`
    and `pickle` resume exactly, and zeroing every leaf resets it. Adam and AdamW take each other's
    state, and any other rule's is refused.

    int8 slots hold codes. A script may set elements to 0, but other arithmetic on them is refused.
    So is a checkpoint of another `slot_dtype`, which a snapshot can convert.

    Attributes:
        count: The updates so far, an int32 scalar.
        rule_id: The number of the rule that made this state, an int32 scalar. It is 0 in a state
            that was reset by zeroing it, until the next update.
        slots: By name, a tree like the parameters, with None where a tensor has no such slot.
            A shared slot is one scalar.
        rule_name: Such as `{"Adam": None}`. It puts the rule into the tree's structure, which
            `jax.jit` and checkpoint libraries see, while they cannot see `rule_id`'s value. A
            rule with `evaluate` has the settings for `eval_params` in the place of None.
    """

    __module__ = "lion_jax"

    def __new__(cls, count: Any, rule_id: Any, slots: Any, rule_name: Any) -> Self:
        return cls._loaded((count, rule_id, slots, rule_name))

    def __reduce__(self) -> Any:
        return type(self), tuple(self), self._fault and {"_fault": self._fault}

    def _replace(self, **changes: Any) -> Self:
        """A caller who sets the count and the slots together vouches for both."""
        fields = _Fields(*self)._replace(**changes)
        if "count" not in changes and "rule_id" not in changes:
            return self._rebuilt(self, fields)
        new = self._trusted(fields, self._fault)
        new._fault = new._fault or new._of_another_rule()
        return new

    @property
    def _count(self) -> Any:
        return self[0]

    def _find_fault(self) -> str | None:
        return self._of_another_rule() or (miscast(self.slots) if number_in(self.count) else None)

    def _of_another_rule(self) -> str | None:
        number = number_in(self.rule_id)
        for name in self.rule_name if number and isinstance(self.rule_name, dict) else ():
            if number and not _fits(name, number):
                return f"the state belongs to {name_of_id(number)}, not to {name}"
        return None


register(State)


def claimed(rule: Rule, state: Any) -> State:
    """The state as this rule's own. Refuses one that the rule cannot go on from."""
    if not isinstance(state, State):
        raise TypeError(
            f"state must come from this transformation's init or update, got {type(state).__name__}"
        )
    for name, value in {"count": state.count, "rule_id": state.rule_id}.items():
        if np.shape(value) != ():
            raise ValueError(f"state.{name} must be a scalar, got shape {np.shape(value)}")
        if TREES.dtype_of(value) not in ("int32", "int64"):
            raise TypeError(f"state.{name} must be an int32, got {TREES.dtype_of(value)}")
    for number in [*map(id_for, state.rule_name), number_in(state.rule_id) or 0]:
        if not _fits(rule._name, number):
            check_rule_id(rule, number)
    state._check()
    slots = state.slots | _restarted(rule, state)
    rule_id = jnp.where(state.rule_id == rule._id, state.rule_id, rule._id)  # It may be donated.
    return state._trusted((state.count, rule_id, slots, {rule._name: None}))


def _fits(name: str, number: int) -> bool:
    """Rules with one formula, such as Adam and AdamW, take each other's state."""
    with suppress(ValueError):  # The class may not be loaded.
        return named(name).update is named(name_of_id(number)).update
    return number == id_for(name)


def _restarted(rule: Rule, state: State) -> dict[str, Any]:
    """In a zeroed state, the scalars that start elsewhere, such as NAdam's product."""

    def restarted(tree: Any, start: float) -> Any:
        return jax.tree.map(lambda x: jnp.where(state.rule_id == 0, start, x), tree)

    scalars = {k: x for k, x in rule._all_slots.items() if x.axes == () and not x.shared}
    starts = {k: x.initial for k, x in scalars.items() if x.initial}
    return {k: restarted(state.slots[k], x) for k, x in starts.items() if k in state.slots}
