"""The state of a transformation: and refusing one that does not fit."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lion_core._backend import Rule, check_rule_id, id_for

from ._engine.trees import TREES


class State(NamedTuple):
    """What a transformation remembers between steps.

    Attributes:
        count: The updates so far, an int32 scalar.
        rule_id: The number of the rule that made this state, an int32 scalar. It is 0 in a state
            that was reset by zeroing it, until the next update.
        slots: By name, a tree like the parameters, with None where a tensor has no such slot.
        rule_name: Such as `{"Adam": None}`. It puts the rule into the tree's structure, which
            `jax.jit` and checkpoint libraries see, while they cannot see `rule_id`'s value.
    """

    count: jax.Array  # type: ignore[assignment]  # optax's name for it; it hides `tuple.count`.
    rule_id: jax.Array
    slots: dict[str, Any]
    rule_name: dict[str, None]


def claimed(rule: Rule, state: Any) -> State:
    """The state, with the rule's number back in it if it was zeroed.

    Refuses what is not a state of this rule, as far as that shows while tracing.
    """
    if not isinstance(state, State):
        raise TypeError(
            f"state must come from this transformation's init or update, got {type(state).__name__}"
        )
    for name, value in {"count": state.count, "rule_id": state.rule_id}.items():
        if np.shape(value) != ():
            raise ValueError(f"state.{name} must be a scalar, got shape {np.shape(value)}")
        if TREES.dtype_of(value) not in ("int32", "int64"):
            raise TypeError(f"state.{name} must be an int32, got {TREES.dtype_of(value)}")
    for name in state.rule_name:
        check_rule_id(rule, id_for(name))
    if not isinstance(state.rule_id, jax.core.Tracer):
        check_rule_id(rule, int(state.rule_id))
    return state._replace(rule_id=jnp.where(state.rule_id == 0, rule._id, state.rule_id))
