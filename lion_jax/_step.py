"""`update` and `optax.apply_updates` as one operation."""

from typing import Any

import optax

from lion_core._backend import Rule

from ._drop_in.transformation import DropIn
from ._engine.transformation import Transformation
from ._engine.trees import applied


def step(
    tx: optax.GradientTransformation, grads: Any, state: Any, params: Any, **extra_args: Any
) -> tuple[Any, Any]:
    """The new parameters and state, with the values of `tx.update` and `optax.apply_updates`.

    On one CPU device, a transformation of ours runs as a fused kernel. Under a `jax.jit` that
    donates the parameters and state, and returns them in the order in which it takes them, it
    overwrites them and needs no other memory. Arrays that are not donated never change.

    >>> import jax.numpy as jnp
    >>> import lion_jax
    >>> tx, params = lion_jax.lion(0.25), jnp.ones(2)
    >>> params, state = step(tx, jnp.array([3.0, -3.0]), tx.init(params), params)
    >>> params.tolist()
    [0.75, 1.25]

    Args:
        tx: Any optax transformation.
        grads: The gradients.
        state: From `tx.init` or the last step.
        params: The parameters.
        **extra_args: For `tx.update`.
    """
    if isinstance(tx, Rule) or not callable(getattr(tx, "update", None)):
        raise TypeError(
            f"tx must be an optax transformation, got {type(tx).__name__}: "
            "call a factory such as lion_jax.lion, or lion_jax.from_rule"
        )
    if params is None:
        raise ValueError("step needs the parameters: call step(tx, grads, state, params)")
    if isinstance(ours := getattr(tx.update, "__self__", None), Transformation | DropIn):
        return ours.step(grads, state, params)
    updates, state = tx.update(grads, state, params, **extra_args)
    return applied(params, updates), state
