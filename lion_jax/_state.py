"""The state of a transformation: making it, and refusing one that does not fit."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lion_core import Rule
from lion_core._compile.tracing import stored_slots
from lion_core._define.mismatch import (
    check_rule_id,
    check_shape,
    check_slot_dtype,
    check_slot_names,
)
from lion_core._define.registry import BUILT_IN
from lion_core._ir.dtypes import COMPLEX

from ._engine import trees
from ._engine.ops import JAX
from ._engine.tensors import Tensor, dtype_of
from ._engine.trees import Keys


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


def initial_state(
    rule: Rule, tensors: list[Tensor], params: Any, hypers: Mapping[str, Any]
) -> State:
    arrays = trees.leaves(params)
    programs = {tensor.program for tensor in tensors}
    starts = {program: program.initial_values(JAX, hypers) for program in programs}

    def filled(tensor: Tensor, name: str) -> jax.Array | None:
        if name not in tensor.program.slots:
            return None
        start, dtype = starts[tensor.program][name], tensor.program.slots[name]
        start = jax.lax.complex(start, start) if dtype in COMPLEX else start
        return jnp.full_like(arrays[tensor.keys], start, dtype)

    slots = {
        name: trees.replaced(params, {tensor.keys: filled(tensor, name) for tensor in tensors})
        for name in stored_slots(rule, (tensor.dtype for tensor in tensors))
    }
    return State(jnp.int32(0), jnp.int32(rule._id), slots, {rule._name: None})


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
        if dtype_of(value) not in ("int32", "int64"):
            raise TypeError(f"state.{name} must be an int32, got {dtype_of(value)}")
    for name in state.rule_name.keys() & BUILT_IN.keys():
        check_rule_id(rule, BUILT_IN[name]._id)
    if not isinstance(state.rule_id, jax.core.Tracer):
        check_rule_id(rule, int(state.rule_id))
    return state._replace(rule_id=jnp.where(state.rule_id == 0, rule._id, state.rule_id))


def lined_up_slots(
    rule: Rule, tensors: list[Tensor], arrays: Mapping[Keys, Any], state: State
) -> dict[str, dict[Keys, Any]]:
    """Each slot's leaf for each of `arrays`, the leaves of the parameters."""
    check_slot_names(rule, state.slots, stored_slots(rule, (tensor.dtype for tensor in tensors)))
    return {
        name: trees.matching(arrays, tree, f"slot {name!r}") for name, tree in state.slots.items()
    }


def checked_slots(tensor: Tensor, lined_up: Mapping[str, Mapping[Keys, Any]]) -> dict[str, Any]:
    """One tensor's slots, which must have its shape and the rule's dtypes."""
    slots = {name: lined_up[name][tensor.keys] for name in tensor.program.slots}
    for name, slot in slots.items():
        if slot is None:
            raise ValueError(f"the state has no slot {name!r} for {tensor.path!r}")
        check_shape(f"slot {name!r}", tensor.path, np.shape(slot), tensor.shape)
        check_slot_dtype(name, tensor.path, dtype_of(slot), tensor.program.slots[name])
    return slots
