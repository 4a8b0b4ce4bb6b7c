"""The primitives as LLVM instructions on SIMD vectors.

Spelling out the vectors does not depend on the auto-vectoriser. No instruction carries a fast-math
flag, so nothing is fused or reordered.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir

from ..._ir.ops import COUNT_BITS, Ops
from ..._util.dtypes import FORMATS
from .building import INDEX, counting, intrinsic, variable

#: The 16-bit floats are held as their bits.
TYPES = {
    "bool": ir.IntType(1),
    "int8": ir.IntType(8),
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

    #: Set while every NaN has its low bits clear, so that rounding to 16 bits leaves it a NaN.
    has_short_nans = False

    def __init__(self, builder: Any, lanes: int) -> None:
        self.builder, self.lanes = builder, lanes
        self._scalar_in: dict[int, Any] = {}

    def type_of(self, dtype: str) -> Any:
        return self._widened(TYPES[dtype])

    def spread(self, scalar: Vector) -> Vector:
        """A scalar in every lane."""
        if self.lanes == 1:
            return scalar
        empty = ir.Constant(self.type_of(scalar.dtype), ir.Undefined)
        first = self.builder.insert_element(empty, scalar.value, TYPES["int32"](0))
        lane_zero = ir.Constant(self.type_of("int32"), None)
        vector = self.builder.shuffle_vector(first, empty, lane_zero)
        self._scalar_in[id(vector)] = scalar.value
        return Vector(vector, scalar.dtype)

    def halves(self, vector: Any) -> list[Any]:
        """Its first lanes, and its last."""
        half = self.lanes // 2
        lanes = [ir.VectorType(TYPES["int32"], half)(list(range(n, n + half))) for n in (0, half)]
        return [self.builder.shuffle_vector(vector, vector, chosen) for chosen in lanes]

    def partly_reduced(self, kind: str, x: Vector) -> Vector:
        """A vector with the same maximum or sum, in which a running one can be kept."""
        if kind == "reduce_max":
            return x
        if self.lanes == 1:
            return self.cast(x, "int64")
        # Two terms of a total fit in an int32. Widening within lanes is cheaper than across them.
        build, half = self.builder, self.lanes // 2
        sums = build.add(*self.halves(x.value))
        pairs = build.bitcast(sums, ir.VectorType(TYPES["int64"], half // 2))
        low, high = build.and_(pairs, pairs.type(2**32 - 1)), build.lshr(pairs, pairs.type(32))
        return Vector(build.add(low, high), "int64")

    def reduced(self, kind: str, x: Vector) -> Vector:
        """The "reduce_max" or the "reduce_sum" of a vector's integers, as one int64."""
        if self.lanes > 1:
            name = "vector.reduce.smax" if kind == "reduce_max" else "vector.reduce.add"
            x = self.intrinsic(name, x, TYPES[x.dtype])
        return VectorOps(self.builder, 1).cast(x, "int64")

    def intrinsic(self, name: str, x: Vector, result_type: Any, *more: Any) -> Vector:
        """Call the form of `llvm.NAME` for the type of `x`."""
        lanes = f"v{x.value.type.count}" if self.lanes > 1 else ""
        name = f"{name}.{lanes}{TYPES[x.dtype].intrinsic_name}"
        return Vector(intrinsic(self.builder, name, result_type, x.value, *more), x.dtype)

    def constant(self, value: Any, dtype: str) -> Vector:
        return self.spread(Vector(TYPES[dtype](value), dtype))

    def add(self, a: Vector, b: Vector) -> Vector:
        return self._binary(self.builder.fadd if a.dtype in FORMATS else self.builder.add, a, b)

    def subtract(self, a: Vector, b: Vector) -> Vector:
        return self._binary(self.builder.fsub if a.dtype in FORMATS else self.builder.sub, a, b)

    def multiply(self, a: Vector, b: Vector) -> Vector:
        return self._binary(self.builder.fmul if a.dtype in FORMATS else self.builder.mul, a, b)

    def divide(self, a: Vector, b: Vector) -> Vector:
        return self._binary(self.builder.fdiv, a, b)

    def bitwise_and(self, a: Vector, b: Vector) -> Vector:
        return self._binary(self.builder.and_, a, b)

    def shift_right(self, a: Vector, b: Vector) -> Vector:
        return self._binary(self.builder.ashr, a, b)

    def negative(self, x: Vector) -> Vector:
        return Vector(self.builder.fneg(x.value), x.dtype)

    def absolute(self, x: Vector) -> Vector:
        return self.intrinsic("fabs", x, x.value.type)

    def sqrt(self, x: Vector) -> Vector:
        return self.intrinsic("sqrt", x, x.value.type)

    def less(self, a: Vector, b: Vector) -> Vector:
        return self._compare("<", a, b)

    def less_equal(self, a: Vector, b: Vector) -> Vector:
        return self._compare("<=", a, b)

    def equal(self, a: Vector, b: Vector) -> Vector:
        return self._compare("==", a, b)

    def where(self, condition: Vector, a: Vector, b: Vector) -> Vector:
        # A condition that all lanes share stays a scalar, which needs no blend.
        mask = self._scalar_in.get(id(condition.value), condition.value)
        return Vector(self.builder.select(mask, a.value, b.value), a.dtype)

    def keep_nan(self, rounded: Vector, x: Vector) -> Vector:
        return rounded if self.has_short_nans else super().keep_nan(rounded, x)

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
            convert = build.uitofp if x.dtype == "bool" else build.sitofp
        elif x.dtype == "bool":
            convert = build.zext
        else:
            convert = build.sext if TYPES[dtype].width > TYPES[x.dtype].width else build.trunc
        return Vector(convert(x.value, target), dtype)

    def fold_bits(self, count: Vector, start: Vector, body: Callable[..., Vector]) -> Vector:
        build, word = self.builder, TYPES["int32"]
        x = variable(build, start.value)
        with counting(build, INDEX(0), INDEX(COUNT_BITS), 1) as at:
            place = Vector(build.sub(word(COUNT_BITS - 1), build.trunc(at, word)), "int32")
            bit = self.bit(count, place)
            build.store(body(Vector(build.load(x), start.dtype), bit).value, x)
        return Vector(build.load(x), start.dtype)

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
