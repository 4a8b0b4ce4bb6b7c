"""On x86, the processor's own flushing of subnormals does half of the spec's flushes for free."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from .vector_ops import Vector, VectorOps

IS_X86 = platform.machine().lower() in ("x86_64", "amd64")

_FLUSH_RESULTS_AND_INPUTS = 0x8040  # The bits FTZ and DAZ of the register MXCSR.


@contextmanager
def flushing(builder: Any) -> Iterator[None]:
    """Code emitted in this block takes subnormals as zero. The thread's mode is then restored."""
    word, byte_pointer = ir.IntType(32), ir.IntType(8).as_pointer()
    signature = ir.FunctionType(ir.VoidType(), [byte_pointer])

    def move(instruction: str, place: Any) -> None:
        name = f"llvm.x86.sse.{instruction}"
        function = cgutils.get_or_insert_function(builder.module, signature, name)
        builder.call(function, [builder.bitcast(place, byte_pointer)])

    saved = cgutils.alloca_once(builder, word)
    move("stmxcsr", saved)
    mode = builder.or_(builder.load(saved), word(_FLUSH_RESULTS_AND_INPUTS))
    move("ldmxcsr", cgutils.alloca_once_value(builder, mode))
    yield
    move("ldmxcsr", saved)


class FlushingOps(VectorOps):
    """For code within `flushing`.

    There, adding 0 turns a subnormal or -0 into +0, which is the exclusive flush. A sum or product
    needs not even that of its operands: at most its zero gets another sign, and it is flushed too.
    """

    def __init__(self, builder: Any, lanes: int) -> None:
        super().__init__(builder, lanes)
        self._before_flush: dict[int, Vector] = {}

    def flush(self, x: Vector, dtype: str, inclusive: bool) -> Vector:
        if inclusive:
            return super().flush(x, dtype, inclusive)
        flushed = super().add(x, self.constant(0.0, dtype))
        self._before_flush[id(flushed.value)] = x
        return flushed

    def add(self, a: Vector, b: Vector) -> Vector:
        return super().add(self._unflushed(a), self._unflushed(b))

    def subtract(self, a: Vector, b: Vector) -> Vector:
        return super().subtract(self._unflushed(a), self._unflushed(b))

    def multiply(self, a: Vector, b: Vector) -> Vector:
        return super().multiply(self._unflushed(a), self._unflushed(b))

    def _unflushed(self, x: Vector) -> Vector:
        return self._before_flush.get(id(x.value), x)
