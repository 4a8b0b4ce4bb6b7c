"""The primitives in JAX, with the derivatives of the real arithmetic that they stand for."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lion_core._graph import Function
from lion_core._ops import Ops

_COUNT_BITS = 31


class JaxOps(Ops):
    """Norms are summed in int64, so use these inside `jax.enable_x64`."""

    guarded = True

    def constant(self, value: Any, dtype: str) -> Any:
        return value.astype(dtype) if isinstance(value, Array) else np.asarray(value, dtype)

    def where(self, condition: Array, a: Array, b: Array) -> Array:
        return jnp.where(condition, a, b)

    def sqrt(self, x: Array) -> Array:
        return _sqrt(x)

    def cast(self, x: Array, dtype: str) -> Array:
        return lax.convert_element_type(x, dtype)

    def bitcast(self, x: Array, dtype: str) -> Array:
        return lax.bitcast_convert_type(x, dtype)

    def flush(self, x: Array, dtype: str, inclusive: bool) -> Array:
        return self.rounded_from(super().flush(x, dtype, inclusive), x)

    def sign(self, x: Array, dtype: str) -> Array:
        return lax.sign(x)

    def fold_bits(self, count: Array, start: Array, body: Callable[[Array, Array], Array]) -> Array:
        def take_bit(at: Array, x: Array) -> Array:
            return body(x, (count >> (_COUNT_BITS - 1 - at)) & 1 == 1)

        return lax.fori_loop(np.int32(0), np.int32(_COUNT_BITS), take_bit, start)

    def largest(self, x: Array) -> Array:
        return jnp.max(x, initial=0)

    def total(self, x: Array) -> Array:
        return jnp.sum(x, dtype="int64")

    def rounded_from(self, x: Array, source: Array) -> Array:
        return _rounded_from(x, source)

    def norm_of(self, norm: Array, *tensors: Array) -> Array:
        return _norm_of(norm, tensors)

    def call(self, function: Function, values: Mapping[str, Any]) -> dict[str, Any]:
        return _compiled(function)({name: values[name] for name in function.inputs})


JAX = JaxOps()


@cache
def _compiled(function: Function) -> Callable[[dict[str, Any]], dict[str, Any]]:
    """Shared by all optimizers, so a formula is traced and compiled once for each shape."""
    return jax.jit(partial(function, JAX))


@jax.custom_jvp
def _rounded_from(x: Array, source: Array) -> Array:
    return x


@_rounded_from.defjvp
def _rounded_from_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _rounded_from(*primals), tangents[1]


@jax.custom_jvp
def _sqrt(x: Array) -> Array:
    return lax.sqrt(x)


@_sqrt.defjvp
def _sqrt_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    root = _sqrt(*primals)
    return root, tangents[0] * _quotient_or_zero(0.5, root)


@jax.custom_jvp
def _norm_of(norm: Array, tensors: tuple[Array, ...]) -> Array:
    return norm


@_norm_of.defjvp
def _norm_of_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    norm = _norm_of(*primals)
    parts = [
        jnp.sum(_quotient_or_zero(x.astype(norm.dtype), norm) * dx.astype(norm.dtype))
        for x, dx in zip(primals[1], tangents[1], strict=True)
    ]
    return norm, jnp.sum(jnp.stack(parts))


def _quotient_or_zero(a: Array | float, b: Array) -> Array:
    """Roots and norms have no slope at 0. Calling it 0 keeps NaN out of the other derivatives."""
    return jnp.where(b == 0, 0, a / jnp.where(b == 0, 1, b))
