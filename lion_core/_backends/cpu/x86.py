"""On x86, the processor's own flushing of subnormals does nearly all of the spec's flushes."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from llvmlite import ir

from ..._util.dtypes import FORMATS
from .building import BYTE_POINTER, element, intrinsic, variable
from .compiler import compiled
from .vector_ops import TYPES, Vector, VectorOps

# Bits of the register MXCSR.
_FLUSH_RESULTS_AND_INPUTS = 0x8040
_UNDERFLOW = 0x10
_WORD = ir.IntType(32)


@cache
def is_usable() -> bool:
    """Whether this is an x86 on which the code below works. In an emulator it may not."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return False
    tiny = FORMATS["float32"].tiny
    numbers = (ctypes.c_float * 2)(tiny, tiny / 2)
    compiled(_emit_trial, 16).call(ctypes.addressof(numbers))
    return numbers[0] == 1 and bytes(numbers)[4:] == bytes(4)


@contextmanager
def flushing(builder: Any) -> Iterator[None]:
    """Code emitted in this block takes subnormals as zero. The thread's mode is then restored."""
    saved = _read_mode(builder)
    _write_mode(builder, builder.or_(saved, _WORD(_FLUSH_RESULTS_AND_INPUTS)))
    forget_underflow(builder)
    yield
    _write_mode(builder, saved)


def has_underflowed(builder: Any) -> Any:
    """Whether a result has been flushed since `forget_underflow`."""
    return builder.icmp_unsigned(
        "!=", builder.and_(_read_mode(builder), _WORD(_UNDERFLOW)), _WORD(0)
    )


def forget_underflow(builder: Any) -> None:
    _write_mode(builder, builder.and_(_read_mode(builder), _WORD(~_UNDERFLOW)))


class FlushingOps(VectorOps):
    """For code within `flushing`.

    There, adding 0 turns a subnormal or -0 into +0, which is the exclusive flush. Arithmetic needs
    not even that of its operands: at most its zero gets another sign, and it is flushed too. Only a
    divisor's sign matters.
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

    def divide(self, a: Vector, b: Vector) -> Vector:
        return super().divide(self._unflushed(a), b)

    def sqrt(self, x: Vector) -> Vector:
        return super().sqrt(self._unflushed(x))

    def where(self, condition: Vector, a: Vector, b: Vector) -> Vector:
        chosen = super().where(condition, a, b)
        plain = super().where(condition, self._unflushed(a), self._unflushed(b))
        self._before_flush[id(chosen.value)] = plain  # LLVM drops whichever is not read.
        return chosen

    def _unflushed(self, x: Vector) -> Vector:
        return self._before_flush.get(id(x.value), x)


class SpeculativeOps(FlushingOps):
    """Its results are right unless `has_underflowed` afterwards.

    The two flushes differ only in the smallest normal number. A select for it after each product
    would take 40% of Adam's time. Halving the product, and dropping the half, underflows there.
    """

    def flush(self, x: Vector, dtype: str, inclusive: bool) -> Vector:
        if inclusive:  # LLVM keeps a "strict" operation for the sake of its flags.
            modes = ("round.dynamic", "fpexcept.strict")
            arguments = [ir.MetaDataString(self.builder.module, mode) for mode in modes]
            half = self.constant(0.5, dtype).value
            self.intrinsic("experimental.constrained.fmul", x, x.value.type, half, *arguments)
        return super().flush(x, dtype, inclusive=False)


def _emit_trial(builder: Any, lanes: int, numbers: Any) -> None:
    """Replaces the first number with whether `SpeculativeOps` report it, and flushes the second."""
    ops, one_lane = SpeculativeOps(builder, lanes), FlushingOps(builder, 1)
    first, second = (element(builder, numbers, at, TYPES["float32"]) for at in range(2))
    with flushing(builder):
        ops.flush(ops.spread(Vector(builder.load(first), "float32")), "float32", inclusive=True)
        builder.store(builder.uitofp(has_underflowed(builder), TYPES["float32"]), first)
        flushed = one_lane.flush(Vector(builder.load(second), "float32"), "float32", False)
        builder.store(flushed.value, second)


def _read_mode(builder: Any) -> Any:
    place = variable(builder, _WORD(0))
    intrinsic(builder, "x86.sse.stmxcsr", ir.VoidType(), builder.bitcast(place, BYTE_POINTER))
    return builder.load(place)


def _write_mode(builder: Any, mode: Any) -> None:
    place = builder.bitcast(variable(builder, mode), BYTE_POINTER)
    intrinsic(builder, "x86.sse.ldmxcsr", ir.VoidType(), place)
