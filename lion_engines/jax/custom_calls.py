"""The CPU kernels as custom calls in JAX."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from lion_core._backend import SCALAR, SCALARS, Program
from lion_core._backends import cpu

from ..kernels import Type, Xla
from .ops import JAX

#: From so many elements, times the loops, handing a step to another thread costs little.
_LEAST_IN_BACKGROUND = 2**20


def obstacle(programs: Iterable[Program]) -> str | None:
    """Why the kernels cannot run in this process, if they cannot."""
    try:
        if reason := cpu.obstacle([x.generic.dense(False) for x in programs]):
            return reason
        _register(cpu.handler(None))
    except (ImportError, OSError) as error:
        return f"it needs llvmlite, from lion-suite's 'jax' extra ({error})"
    except jax.errors.JaxRuntimeError as error:
        return f"XLA has refused it ({error})"
    return None


def unpacked(shared: dict[str, Array]) -> dict[str, Array]:
    """With a name for each of those."""
    return shared | {f"{SCALAR}{at}": x for at, x in enumerate(shared.get(SCALARS, ()))}


class _Jax(Xla):
    ops = JAX
    zeros: Any = staticmethod(jnp.zeros)

    def call(
        self, handler: Any, inputs: Sequence[Any], types: Sequence[Type], aliases: Mapping[int, int]
    ) -> Sequence[Array]:
        results, name = [jax.ShapeDtypeStruct(*x) for x in types], _register(handler)
        return jax.ffi.ffi_call(name, results, input_output_aliases=dict(aliases))(*inputs)

    def announced(self, sums: Array, work: int) -> Array:
        """XLA counts no work for a custom call, and blocks the caller under 1,000 operations."""
        if work < _LEAST_IN_BACKGROUND:
            return sums
        return sums + jnp.max(jax.lax.optimization_barrier(jnp.zeros(2048, "uint8")))


XLA = _Jax()


@cache
def _register(handler: Any) -> Any:
    jax.ffi.register_ffi_target(handler.name, jax.ffi.pycapsule(handler.address), platform="cpu")
    return handler.name
