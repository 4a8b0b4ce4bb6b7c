"""The primitives in JAX, with the derivatives of the real arithmetic that they stand for."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AxisType, auto_axes

from lion_core._backend import Function, Ops
from lion_core._util.dtypes import FORMATS

from . import gpu
from .fusion import arranged


class JaxOps(Ops):
    """Norms are summed in int64, so use these inside `jax.enable_x64`.

    An instance keeps traced constants, so `call` makes a new one for each trace.
    """

    guarded = True

    def __init__(self) -> None:
        self._flush_constants: dict[Any, tuple[Array, Array]] = {}

    def constant(self, value: Any, dtype: str) -> Any:
        return value.astype(dtype) if isinstance(value, Array) else np.asarray(value, dtype)

    def where(self, condition: Array, a: Array, b: Array) -> Array:
        return jnp.where(condition, a, b)

    def multiply(self, a: Array, b: Array) -> Array:
        return lax.mul(a, b)  # NumPy would warn about the constant 0 * inf.

    def quotient(self, a: Array, b: Array) -> Array:
        return gpu.divide(a, b)

    def sqrt(self, x: Array) -> Array:
        return _sqrt(x)

    def cast(self, x: Array, dtype: str) -> Array:
        return lax.convert_element_type(x, dtype)

    def bitcast(self, x: Array, dtype: str) -> Array:
        return lax.bitcast_convert_type(x, dtype)

    def flush(self, x: Array, dtype: str, inclusive: bool) -> Array:
        if np.ndim(x) == 0:
            return self.rounded_from(super().flush(x, dtype, inclusive), x)
        # Compile time grows with the number of instructions, so all flushes share two broadcasts.
        key = jax.typeof(x)
        if key not in self._flush_constants:
            self._flush_constants[key] = lax.full_like(x, FORMATS[dtype].tiny), lax.full_like(x, 0)
        tiny, zero = self._flush_constants[key]
        below = lax.le if inclusive else lax.lt
        return self.rounded_from(lax.select(below(lax.abs(x), tiny), zero, x), x)

    def sign(self, x: Array, dtype: str) -> Array:
        return lax.sign(x)

    def fold_bits(self, count: Array, start: Array, body: Callable[[Array, Array], Array]) -> Array:
        return gpu.for_each_bit(lambda place, x: body(x, self.bit(count, place)), start)

    def broadcast(self, x: Array, shape: tuple[int, ...]) -> Array:
        return jnp.broadcast_to(x, shape)

    def iota(self, shape: tuple[int, ...]) -> Array:
        return jnp.arange(math.prod(shape), dtype=jnp.int32).reshape(shape)

    concatenate: Any = staticmethod(jnp.concatenate)

    def short_product(self, x: Array, y: Array, dtype: str) -> Array:
        return self.cast(gpu.short_product(x, y), dtype)

    def long_product(self, x: Array, y: Array, dtype: str, depth: int) -> Array:
        def form(on_gpu: bool, x: Array, y: Array) -> Array:
            ops = JaxOps()
            ops.multiplies_float64 = not on_gpu
            return Ops.long_product(ops, x, y, dtype, depth)

        return gpu.by_platform(form, x, y)

    def by_block(self, x: Array, function: Callable[[Any, int], Any]) -> Array:
        """On a mesh with explicit axes, XLA is left to place what lies between the reshapes."""
        run, sharding = partial(super().by_block, function=function), jax.typeof(x).sharding
        if not any(sharding.spec):
            return run(x)
        with jax.sharding.use_abstract_mesh(sharding.mesh):
            explicit = sharding.mesh.explicit_axes
            return jax.sharding.auto_axes(run, axes=explicit, out_sharding=sharding.spec)(x)

    def rounded_from(self, x: Array, source: Array) -> Array:
        return _rounded_from(x, source)

    def total_of(self, total: Array, kind: str, terms: Sequence[tuple[Any, Any]]) -> Array:
        values = [{name: given[name] for name in function.inputs} for function, given in terms]
        return _total_of(kind, tuple(function for function, _ in terms), total, values)

    def norm_of(self, norm: Array, *tensors: Array) -> Array:
        return _norm_of(norm, tensors)

    def mean_of(self, mean: Array, x: Array) -> Array:
        return _rounded_from(mean, jnp.sum(x) / float(max(x.size, 1)))

    def norm_along(self, norm: Array, x: Array, axes: tuple[int, ...]) -> Array:
        slope = lax.stop_gradient(_quotient_or_zero(x, norm))
        return _rounded_from(norm, jnp.sum(slope * x, axes, keepdims=True))

    def mean_along(self, mean: Array, x: Array, axes: tuple[int, ...]) -> Array:
        return _rounded_from(mean, jnp.mean(x, axes, keepdims=True))

    def exp_of(self, exp: Array, x: Array) -> Array:
        return _rounded_from(exp, lax.exp(x))

    def log_of(self, log: Array, x: Array) -> Array:
        return _rounded_from(log, lax.log(jnp.where(x == 0, 1, x)))  # Slope 0 at 0, as for roots.

    def call(self, function: Function, values: Mapping[str, Any]) -> dict[str, Any]:
        operands = {name: values[name] for name in function.inputs}
        config: Any = jax.config
        if config.jax_disable_jit and (config.jax_debug_nans or config.jax_debug_infs):
            with jax.disable_jit(False):  # Or they would report constants, such as a limit of inf.
                return _compiled(function)(operands)
        return _compiled(function)(operands)

    # The primitives that `arranged` adds.

    def reduce_together(self, *args: Any) -> tuple[Array, ...]:
        """Reductions in one loop. The arguments are the tensors, then a tuple of their kinds."""
        *tensors, kinds = args
        if kinds == ("reduce_max",):  # Only a reduction of several tensors is fused with its input.
            return (lax.max(*self.reduce_together(*tensors, *tensors, kinds * 2)),)
        pairs = zip(tensors, kinds, strict=True)
        operands = tuple(self.cast(x, "int64") if kind == "reduce_sum" else x for x, kind in pairs)
        zeros = tuple(self.constant(0, x.dtype.name) for x in operands)
        return lax.reduce(operands, zeros, _combiner(kinds), range(operands[0].ndim))

    def pick(self, totals: tuple[Array, ...], index: int) -> Array:
        return totals[index]

    def inlined(self, x: Array, variant: int = 0) -> Array:
        """`x`, through a unary operation that does nothing but is not optimised away."""
        layout = jnp.finfo("float64" if variant else x.dtype)
        return lax.reduce_precision(x, layout.nexp, layout.nmant + variant)


JAX = JaxOps()


@cache
def _compiled(function: Function) -> Callable[[dict[str, Any]], dict[str, Any]]:
    """Shared by all optimizers, so a formula is traced and compiled once for each shape."""
    code = arranged(function)
    multiplies = any(step.op == "matmul" for step in function.code)

    def run(values: dict[str, Any]) -> dict[str, Any]:
        return code(JaxOps(), values)

    return jax.jit(partial(_sharded_by_xla, run, function) if multiplies else run)


def _sharded_by_xla(run: Callable[..., Any], function: Function, values: dict[str, Any]) -> Any:
    """Explicit sharding cannot say where a matrix product goes. Results lie as the operands do."""
    like = values.get("param", values.get("grad"))
    if like is None or AxisType.Explicit not in jax.typeof(like).sharding.mesh.axis_types:
        return run(values)
    results = {name: jax.typeof(values.get(name, like)).sharding for name in function.outputs}
    return auto_axes(run, out_sharding=results)(values)


@cache
def _combiner(kinds: tuple[str, ...]) -> Callable[[Any, Any], tuple[Array, ...]]:
    combine = [lax.add if kind == "reduce_sum" else lax.max for kind in kinds]
    return lambda a, b: tuple(f(x, y) for f, x, y in zip(combine, a, b, strict=True))


@jax.custom_jvp
def _rounded_from(x: Array, source: Array) -> Array:
    return x


@_rounded_from.defjvp
def _rounded_from_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _rounded_from(*primals), tangents[1]


@jax.custom_jvp
def _sqrt(x: Array) -> Array:
    return gpu.sqrt(x)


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


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _total_of(kind: str, functions: tuple[Function, ...], total: Array, values: Any) -> Array:
    return total


@_total_of.defjvp
def _total_of_jvp(kind: str, functions: Any, primals: Any, tangents: Any) -> tuple[Array, Array]:
    total = _total_of(kind, functions, *primals)

    def plain(values: Any) -> Array:
        terms = tuple(JAX.call(*term)["term"] for term in zip(functions, values, strict=True))
        if kind == "norm":
            return _norm_of(total, terms)
        reduce = jnp.sum if kind == "sum" else partial(jnp.max, initial=-jnp.inf)
        return reduce(jnp.stack([reduce(x) for x in terms]))

    with jax.enable_x64(True):
        return total, jax.jvp(plain, primals[1:], tangents[1:])[1]


def _quotient_or_zero(a: Array | float, b: Array) -> Array:
    """Roots and norms have no slope at 0. Calling it 0 keeps NaN out of the other derivatives."""
    return jnp.where(b == 0, 0, a / jnp.where(b == 0, 1, b))
