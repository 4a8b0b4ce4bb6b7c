"""Keras on JAX, where a step is traced and its variables only collect new values."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any

import jax
import keras
import numpy as np
from jax import lax
from jax import numpy as jnp

from lion_core._backend import COMPLEX, COUNT_BITS, Function

from .base import Backend, Parameter
from .xla import XlaOps


class JaxOps(XlaOps):
    @cached_property
    def platform(self) -> str:
        return jax.default_backend()

    def constant(self, value: Any, dtype: str) -> Any:
        return value.astype(dtype) if isinstance(value, jax.Array) else np.asarray(value, dtype)

    def multiply(self, a: Any, b: Any) -> Any:
        return lax.mul(a, b)  # NumPy would warn about the constant 0 * inf.

    where: Any = staticmethod(jnp.where)
    root: Any = staticmethod(lax.sqrt)
    cast: Any = staticmethod(lax.convert_element_type)
    bitcast: Any = staticmethod(lax.bitcast_convert_type)

    def loop_over_bits(self, count: Any, start: Any, body: Callable[[Any, Any], Any]) -> Any:
        places = np.arange(COUNT_BITS, dtype=np.int32)[::-1]
        return lax.scan(lambda x, bit: (body(x, bit), None), start, self.bit(count, places))[0]

    def reduce_max(self, x: Any) -> Any:
        return jnp.max(x, initial=0)

    def reduce_sum(self, x: Any) -> Any:
        return jnp.sum(x, dtype=np.int64)

    def broadcast(self, x: Any, shape: tuple[int, ...]) -> Any:
        return jnp.broadcast_to(x, shape)

    def iota(self, shape: tuple[int, ...]) -> Any:
        return jnp.arange(np.prod(shape), dtype=np.int32).reshape(shape)

    concatenate: Any = staticmethod(jnp.concatenate)

    def call(self, function: Function, values: Mapping[str, Any]) -> dict[str, Any]:
        return _compiled(function, self)({name: values[name] for name in function.inputs})


@cache
def _compiled(function: Function, ops: JaxOps) -> Callable[[dict[str, Any]], dict[str, Any]]:
    return jax.jit(lambda values: function(ops, values))


class JaxBackend(Backend):
    ops = JaxOps()

    def storable(self, dtype: str) -> str:
        return jax.dtypes.canonicalize_dtype(dtype).name

    def known(self, value: Any) -> Any:
        value = self.read(value) if isinstance(value, keras.Variable) else value
        return None if isinstance(value, jax.core.Tracer) else super().known(value)

    def holds_value(self, variable: Any) -> bool:
        """`fit` takes the array away, and a loop may have donated it."""
        value = variable._value
        return value is not None and (isinstance(value, jax.core.Tracer) or not value.is_deleted())

    def from_reals(self, tensor: Any, dtype: str) -> Any:
        return lax.complex(*tensor) if dtype in COMPLEX else tensor

    def dense(self, grad: Any, parameter: Parameter) -> Any:
        return super().dense(grad.todense() if hasattr(grad, "todense") else grad, parameter)

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Norms are summed in int64. Run one by one, our selects would trip `jax_debug_nans`."""
        with jax.enable_x64(True), jax.disable_jit(False):
            yield

    def when(self, condition: Any, action: Callable[[], None], variables: Sequence[Any]) -> None:
        """A traced branch cannot assign. So, as in Keras, the action runs and may be undone."""
        if self.known(condition) is not None:
            return super().when(condition, action, variables)
        before = [self.read(variable) for variable in variables]
        action()
        for variable, old in zip(variables, before, strict=True):
            if (new := self.read(variable)) is not old:
                self.write(variable, jnp.where(condition, new, old))
        return None

    def call_python(self, function: Callable[..., None], tensors: Sequence[Any]) -> None:
        if any(isinstance(tensor, jax.core.Tracer) for tensor in tensors):
            jax.debug.callback(lambda *x: function(*map(np.asarray, x)), *tensors, ordered=True)
        else:
            super().call_python(function, tensors)


BACKEND = JaxBackend()
