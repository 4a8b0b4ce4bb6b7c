"""The weights to evaluate, from a state however it is wrapped."""

import sys
from typing import Any

import jax
import jax.numpy as jnp
from optax.contrib import ScheduleFreeState

from lion_core import ScheduleFreeAdamW
from lion_core._frontend import SharedSlots, apply_no_decay
from lion_engines.jax.ops import JAX

from ._drop_in.chain import carries_in
from ._engine.evaluation import settings_in
from ._engine.trees import TREES, is_inexact_array
from ._state import State


def eval_params(state: Any, params: Any) -> Any:
    """The weights to evaluate and ship. They are the `params` unless the rule has `evaluate`.

    It works under `jax.jit`. Go on training from the `params`, and save those with the state.

    Args:
        state: An optimizer's, with ours anywhere in it: in `optax.chain`, `MultiSteps`,
            `inject_hyperparams` or `partition`. optax's own Schedule-Free state will do too.
        params: The parameters that it trains.
    """
    state, arrays = _unboxed(state), _unboxed(params)
    nodes = jax.tree.leaves(state, lambda x: isinstance(x, State | ScheduleFreeState))
    found = [x for x in nodes if isinstance(x, State | ScheduleFreeState)]
    if not found and not isinstance(state, tuple):
        raise TypeError(
            f"state must come from an optimizer's init or update, got {type(state).__name__}: "
            "call eval_params(state, params)"
        )
    new = arrays
    for own in found:
        if isinstance(own, ScheduleFreeState):
            new = _by_optaxs_state(own, new)
            continue
        own._check()
        if settings := settings_in(own):
            new = _evaluated(own, new, *settings)
    if new is arrays:
        return params
    return jax.tree.unflatten(jax.tree.structure(params), jax.tree.leaves(new))


def _unboxed(tree: Any) -> Any:
    """With arrays in place of flax.nnx's variables, of which `nnx.Optimizer`'s state is made."""
    kind = getattr(sys.modules.get("flax.nnx"), "Variable", ())

    def array(x: Any) -> Any:
        return jax.tree.leaves(x)[0] if isinstance(x, kind) else x

    return jax.tree.map(array, tree, is_leaf=lambda x: isinstance(x, kind))


def _by_optaxs_state(state: Any, params: Any) -> Any:
    """Whatever it wraps, its `z` has started, which any second moment but 0 says."""
    weights, held = TREES.leaves(params), TREES.present(state.z)
    own = {k: x for k, x in held.items() if is_inexact_array(x)}
    z = {k: x.astype(jnp.promote_types(weights[k].dtype, "float32")) for k, x in own.items()}
    slots = {"z": z, "exp_avg_sq": {keys: jnp.ones_like(x) for keys, x in z.items()}}
    if carries := carries_in(state):
        slots["carry"] = carries
    trees = {k: TREES.replaced(state.z, dict.fromkeys(held) | x) for k, x in slots.items()}
    rule = ScheduleFreeAdamW(weight_lr_power=0.0, kahan=bool(carries))
    ours = State._trusted((state.step_count - 1, rule._id, trees, {}))
    return _evaluated(ours, params, rule, rule._hypers | {"beta1": state.b1})


def _evaluated(state: State, params: Any, rule: Any, hypers: Any) -> Any:
    """A tensor that has none of the slots is another optimizer's."""
    leaves, names = TREES.leaves(params), state.slots.keys() - SharedSlots(rule, ()).names
    slots = (TREES.matching(leaves, state.slots[name], f"slot {name!r}") for name in names)
    own = {keys for slot in slots for keys, x in slot.items() if x is not None}
    tensors = apply_no_decay(rule, TREES.describe(rule, params, own if names else None))
    with jax.enable_x64(True):  # Norms are summed in int64.
        return TREES.evaluated(JAX, rule, tensors, params, state, hypers)
