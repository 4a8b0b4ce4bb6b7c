"""The primitives as LLVM instructions on SIMD vectors, for Numba to compile.

Spelling out the vectors does not depend on the auto-vectoriser, and skips type inference. No
instruction carries a fast-math flag, so nothing is fused or reordered.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from .._dtypes import FORMATS
from .._ops import Ops

#: The 16-bit floats are held as their bits.
TYPES = {
    "bool": ir.IntType(1),
    "int16": ir.IntType(16),
    "int32": ir.IntType(32),
    "int64": ir.IntType(64),
    "bfloat16": ir.IntType(16),
    "float16": ir.IntType(16),
    "float32": ir.FloatType(),
    "float64": ir.DoubleType(),
}


class Vector(NamedTuple):
    value: Any
    dtype: str


class VectorOps(Ops):
    """Appends instructions to a builder. With one lane they are scalar."""

    def __init__(self, builder: Any, lanes: int) -> None:
        self.builder, self.lanes = builder, lanes

    def type_of(self, dtype: str) -> Any:
        return self._widened(TYPES[dtype])

    def spread(self, scalar: Vector) -> Vector:
        """A scalar in every lane."""
        if self.lanes == 1:
            return scalar
        empty = ir.Constant(self.type_of(scalar.dtype), ir.Undefined)
        first = self.builder.insert_element(empty, scalar.value, TYPES["int32"](0))
        lane_zero = ir.Constant(self.type_of("int32"), None)
        return Vector(self.builder.shuffle_vector(first, empty, lane_zero), scalar.dtype)

    def across_lanes(self, kind: str, x: Vector) -> Vector:
        """The "largest" or the "total" of a vector's integers."""
        if self.lanes == 1:
            return x
        name = "vector.reduce.smax" if kind == "largest" else "vector.reduce.add"
        return self._intrinsic(name, x, TYPES[x.dtype])

    def constant(self, value: Any, dtype: str) -> Vector:
        return self.spread(Vector(TYPES[dtype](value), dtype))

    def add(self, a: Vector, b: Vector) -> Vector:
        return self._binary(self.builder.fadd if a.dtype in FORMATS else self.builder.add, a, b)

    def subtract(self, a: Vector, b: Vector) -> Vector:
        return self._binary(self.builder.fsub if a.dtype in FORMATS else self.builder.sub, a, b)

    def multiply(self, a: Vector, b: Vector) -> Vector:
        return self._binary(self.builder.fmul, a, b)

    def divide(self, a: Vector, b: Vector) -> Vector:
        return self._binary(self.builder.fdiv, a, b)

    def bitwise_and(self, a: Vector, b: Vector) -> Vector:
        return self._binary(self.builder.and_, a, b)

    def shift_right(self, a: Vector, b: Vector) -> Vector:
        return self._binary(self.builder.ashr, a, b)

    def negative(self, x: Vector) -> Vector:
        return Vector(self.builder.fneg(x.value), x.dtype)

    def absolute(self, x: Vector) -> Vector:
        return self._intrinsic("fabs", x, x.value.type)

    def sqrt(self, x: Vector) -> Vector:
        return self._intrinsic("sqrt", x, x.value.type)

    def less(self, a: Vector, b: Vector) -> Vector:
        return self._compare("<", a, b)

    def less_equal(self, a: Vector, b: Vector) -> Vector:
        return self._compare("<=", a, b)

    def equal(self, a: Vector, b: Vector) -> Vector:
        return self._compare("==", a, b)

    def where(self, condition: Vector, a: Vector, b: Vector) -> Vector:
        return Vector(self.builder.select(condition.value, a.value, b.value), a.dtype)

    def bitcast(self, x: Vector, dtype: str) -> Vector:
        return Vector(self.builder.bitcast(x.value, self.type_of(dtype)), dtype)

    def cast(self, x: Vector, dtype: str) -> Vector:
        if x.dtype == dtype:
            return x
        if "bfloat16" in (x.dtype, dtype):
            return self._cast_bfloat16(x, dtype)
        build, half, target = self.builder, self._widened(ir.HalfType()), self.type_of(dtype)
        if x.dtype == "float16":
            return Vector(build.fpext(build.bitcast(x.value, half), target), dtype)
        if dtype == "float16":
            return Vector(build.bitcast(build.fptrunc(x.value, half), target), dtype)
        if x.dtype in FORMATS:
            convert = {"float32": build.fptrunc, "float64": build.fpext}.get(dtype, build.fptosi)
        elif dtype in FORMATS:
            convert = build.sitofp
        elif x.dtype == "bool":
            convert = build.zext
        else:
            convert = build.sext if TYPES[dtype].width > TYPES[x.dtype].width else build.trunc
        return Vector(convert(x.value, target), dtype)

    def _cast_bfloat16(self, x: Vector, dtype: str) -> Vector:
        """To or from the upper half of a float32. Programs round before they narrow."""
        shift = self.constant(16, "int32")
        if dtype == "bfloat16":
            upper = self.shift_right(self.bitcast(x, "int32"), shift)
            return self.bitcast(self.cast(upper, "int16"), dtype)
        bits = self.cast(self.bitcast(x, "int16"), "int32")
        return self.bitcast(self._binary(self.builder.shl, bits, shift), dtype)

    def _widened(self, scalar_type: Any) -> Any:
        return scalar_type if self.lanes == 1 else ir.VectorType(scalar_type, self.lanes)

    def _binary(self, build: Any, a: Vector, b: Vector) -> Vector:
        return Vector(build(a.value, b.value), a.dtype)

    def _compare(self, relation: str, a: Vector, b: Vector) -> Vector:
        build = self.builder.fcmp_ordered if a.dtype in FORMATS else self.builder.icmp_signed
        return Vector(build(relation, a.value, b.value), "bool")

    def _intrinsic(self, name: str, x: Vector, result_type: Any) -> Vector:
        suffix = ("" if self.lanes == 1 else f"v{self.lanes}") + TYPES[x.dtype].intrinsic_name
        signature = ir.FunctionType(result_type, [x.value.type])
        function = cgutils.get_or_insert_function(
            self.builder.module, signature, f"llvm.{name}.{suffix}"
        )
        return Vector(self.builder.call(function, [x.value]), x.dtype)
