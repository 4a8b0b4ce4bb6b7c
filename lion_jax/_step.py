"""`update` and `optax.apply_updates` as one operation."""

from contextlib import suppress
from typing import Any

import jax
import optax

from lion_core import Rule
from lion_core._util.dtypes import working
from lion_engines.jax import as_reals, from_reals
from lion_engines.jax.ops import JaxOps
from lion_engines.jax.sums import known_sum

from ._drop_in.fallback import DropIn
from ._engine.transformation import Transformation
from ._engine.trees import TREES, is_inexact_array
from ._engine.unsupported import UnsupportedError


def step(
    tx: optax.GradientTransformation, grads: Any, state: Any, params: Any, **extra_args: Any
) -> tuple[Any, Any]:
    """The new parameters and state, with the values of `tx.update` and `optax.apply_updates`.

    On one CPU device, a transformation of ours runs as a fused kernel. Under a `jax.jit` that
    donates the parameters and state, and returns them in the order in which it takes them, it
    overwrites them and needs no other memory. Arrays that are not donated never change.

    It warns if llvmlite cannot run the kernel, and flushes the sum on any device. On other devices
    or several, and under `vmap`, `grad` and `jax.export`, XLA's own operations give the same
    values.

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
    if isinstance(ours := getattr(tx.update, "__self__", None), DropIn):
        ours = ours.ours
    if isinstance(ours, Transformation):
        with suppress(UnsupportedError):  # `update` leaves it to optax, or raises it again.
            return ours.step(grads, state, params)
    updates, state = tx.update(grads, state, params, **extra_args)
    return jax.tree.map(_applied, params, updates, is_leaf=lambda x: x is None), state


def _applied(param: Any, update: Any) -> Any:
    """`optax.apply_updates`, with subnormal numbers flushed on any device, as they are on a CPU."""
    if update is None:
        return param
    if (new := known_sum(param, update)) is not None:
        return new
    with jax.numpy_dtype_promotion("standard"):  # A carry's update is float32.
        return _flushed(optax.apply_updates(_flushed(param), _flushed(update)))


def _flushed(leaf: Any) -> Any:
    if not is_inexact_array(leaf) or (dtype := TREES.dtype_of(leaf)) == "float16":
        return leaf
    return from_reals(JaxOps().flush(as_reals(leaf), working(dtype), inclusive=False), dtype)
