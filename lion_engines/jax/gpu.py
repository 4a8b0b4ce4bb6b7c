"""The primitives that XLA must be given in another form on a GPU. The values are the same.

There its float32 quotients and roots are approximate, a loop launches kernels at every turn, and
only bfloat16 products are fast.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from lion_core._backend import COUNT_BITS, wide_quotient, wide_root

#: Takes whether it is for a GPU, then arrays.
Form = Callable[..., Array]


def divide(a: Array, b: Array) -> Array:
    return by_platform(_divide, a, b)


def sqrt(x: Array) -> Array:
    return by_platform(_sqrt, x)


def short_product(x: Array, y: Array) -> Array:
    return by_platform(_short_product, x, y)


def for_each_bit(body: Callable[[Array, Array], Array], start: Array) -> Array:
    """Applies `x = body(place, x)` for the places of a count's bits, highest first."""
    traced = jax.make_jaxpr(body)(np.int32(0), start)
    jaxpr = traced.jaxpr  # What `body` closes over has to pass through the primitive.

    def loop(on_gpu: bool, start: Array, *closure: Array) -> Array:
        def turn(at: Any, x: Array) -> Array:
            place = lax.convert_element_type(COUNT_BITS - 1 - at, "int32")
            return jax.core.eval_jaxpr(jaxpr, closure, place, x)[0]

        if not on_gpu:
            return lax.fori_loop(0, COUNT_BITS, turn, start)
        for at in range(COUNT_BITS):
            start = turn(at, start)
        return lax.optimization_barrier(start)  # Or each element might compute it again.

    return by_platform(loop, start, *traced.consts)


def _short_product(on_gpu: bool, x: Array, y: Array) -> Array:
    x, y = (own.astype("bfloat16" if on_gpu else "float32") for own in (x, y))
    return jnp.matmul(x, y, preferred_element_type="float32")


def _divide(on_gpu: bool, a: Array, b: Array) -> Array:
    return wide_quotient(jnp.astype, a, b) if on_gpu and a.dtype == "float32" else a / b


def _sqrt(on_gpu: bool, x: Array) -> Array:
    return wide_root(jnp.astype, lax.sqrt, x) if on_gpu and x.dtype == "float32" else lax.sqrt(x)


# `lax.platform_dependent` would leave a conditional in the CPU's program, for each tensor.
_FORM = Primitive("lion_suite_by_platform")


def by_platform(form: Form, *arrays: Array) -> Array:
    with jax.enable_x64(True):
        (result,) = jax.make_jaxpr(partial(form, False))(*arrays).out_avals
    return _FORM.bind(*arrays, form=form, result=result)


def _run(on_gpu: bool, *arrays: Array, form: Form, result: Any) -> Array:
    with jax.enable_x64(True):
        return form(on_gpu, *arrays)


def _lowered(on_gpu: bool, context: Any, *values: Any, **params: Any) -> Any:
    with jax.enable_x64(True):
        return mlir.lower_fun(partial(_run, on_gpu, **params), False)(context, *values)


def _differentiated(arrays: Any, tangents: Any, **params: Any) -> tuple[Array, Array]:
    _, tangent = jvp(partial(_run, False, **params), arrays, tangents)
    return _FORM.bind(*arrays, **params), tangent


def _batched(arrays: Any, axes: Any, *, form: Form, result: Any) -> tuple[Array, int]:
    def for_each(on_gpu: bool, *arrays: Array) -> Array:
        return jax.vmap(partial(form, on_gpu), tuple(axes))(*arrays)

    return by_platform(for_each, *arrays), 0


def jvp(function: Callable[..., Any], arrays: Any, tangents: Any) -> Any:
    """`jax.jvp` for a primitive's rule, in which some tangents are only known to be zero."""
    moving = {at: x for at, x in enumerate(tangents) if not isinstance(x, ad.Zero)}

    def of(given: dict[int, Array]) -> Any:
        return function(*(given.get(at, x) for at, x in enumerate(arrays)))

    with jax.enable_x64(True):
        return jax.jvp(of, [{at: arrays[at] for at in moving}], [moving])


_FORM.def_impl(lambda *arrays, **params: _run(jax.default_backend() == "gpu", *arrays, **params))
_FORM.def_abstract_eval(lambda *types, form, result: result)
mlir.register_lowering(_FORM, partial(_lowered, False))
for _platform in ("cuda", "rocm"):
    mlir.register_lowering(_FORM, partial(_lowered, True), _platform)
ad.primitive_jvps[_FORM] = _differentiated
batching.primitive_batchers[_FORM] = _batched
