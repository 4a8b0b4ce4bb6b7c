"""The weights to evaluate, from a state however it is wrapped."""

from typing import Any

import jax

from lion_core._frontend import SharedSlots, apply_no_decay
from lion_engines.jax.ops import JAX

from ._engine.evaluation import settings_in
from ._engine.trees import TREES
from ._state import State


def eval_params(state: Any, params: Any) -> Any:
    """The weights to evaluate and ship. They are the `params` unless the rule has `evaluate`.

    It works under `jax.jit`. Go on training from the `params`, and save those with the state.

    Args:
        state: An optimizer's, with ours anywhere in it: in `optax.chain`, `MultiSteps`,
            `inject_hyperparams` or `partition`.
        params: The parameters that it trains.
    """
    nodes = jax.tree.leaves(state, lambda x: isinstance(x, State))
    if not (found := [x for x in nodes if isinstance(x, State)]) and not isinstance(state, tuple):
        raise TypeError(
            f"state must come from an optimizer's init or update, got {type(state).__name__}: "
            "call eval_params(state, params)"
        )
    for own in found:
        own._check()
        if settings := settings_in(own):
            params = _evaluated(own, params, *settings)
    return params


def _evaluated(state: State, params: Any, rule: Any, hypers: Any) -> Any:
    """A tensor that has none of the slots is another optimizer's."""
    leaves, names = TREES.leaves(params), state.slots.keys() - SharedSlots(rule, ()).names
    slots = (TREES.matching(leaves, state.slots[name], f"slot {name!r}") for name in names)
    own = {keys for slot in slots for keys, x in slot.items() if x is not None}
    tensors = apply_no_decay(rule, TREES.describe(rule, params, own if names else None))
    with jax.enable_x64(True):  # Norms are summed in int64.
        return TREES.evaluated(JAX, rule, tensors, params, state, hypers)
