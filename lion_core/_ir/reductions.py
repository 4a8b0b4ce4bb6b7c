"""Norms and means that do not depend on the order in which a tensor's elements are visited.

Terms are scaled by the largest magnitude, cut into fixed-point limbs and summed as integers.
"""

import math

from .dtypes import FORMATS
from .value import Value, clamp_max, clamp_min, either, primitive, sqrt, where

_LIMBS = {"float32": 2, "float64": 3}
# A limb lies below 2**30. A scaled element is below 4, and its square below 16.
_SQUARE_BITS = 26, 30
_SIGNED_BITS = 27, 29
_SIGNED_OFFSET = 2**29


def norm(x: Value) -> Value:
    """The Euclidean norm."""
    top, unit, scaled = _scaled(x)
    sums = [_sum(limb) for limb in _limbs(scaled * scaled, *_SQUARE_BITS)]
    finite = sqrt(_joined(sums, x.dtype, *_SQUARE_BITS)) * unit
    result = where(top < FORMATS[x.dtype].exponent_mask, finite, top.bitcast(x.dtype))
    return either(result, primitive("norm_of", x.dtype, result, x))


def rms(x: Value) -> Value:
    """The root mean square, or 0 of no element."""
    return norm(x) / sqrt(_size(x))


def mean(x: Value) -> Value:
    """NaN if an element is not finite, and 0 of no element."""
    top, unit, scaled = _scaled(x)
    offsets = _sum(_for_each(x, _SIGNED_OFFSET))
    sums = [_sum(limb + _SIGNED_OFFSET) - offsets for limb in _limbs(scaled, *_SIGNED_BITS)]
    finite = _joined(sums, x.dtype, *_SIGNED_BITS) / _size(x) * unit
    result = where(top < FORMATS[x.dtype].exponent_mask, finite, math.nan)
    return either(result, primitive("mean_of", x.dtype, result, x))


def share(condition: Value, dtype: str) -> Value:
    """The fraction of a tensor's elements for which the condition holds."""
    holds = condition.cast("int32")
    yes, no = (_sum(n).cast(dtype) for n in (holds, 1 - holds))
    return yes / clamp_min(yes + no, 1)


def _scaled(x: Value) -> tuple[Value, Value, Value]:
    """The bits of the largest magnitude, the power of two below it, and `x` in that unit."""
    layout = FORMATS[x.dtype]
    top = primitive("reduce_max", layout.integer, x.bitcast(layout.integer) & layout.magnitude_mask)
    unit = clamp_min(top & layout.exponent_mask, layout.power_of_two(1 - layout.bias))
    unit = clamp_max(unit, layout.power_of_two(layout.bias - 1))
    scaled = x.raw("multiply", (2 * layout.power_of_two(0) - unit).bitcast(x.dtype))
    return top, unit.bitcast(x.dtype), scaled


def _limbs(term: Value, first_bits: int, later_bits: int) -> list[Value]:
    rest, limbs = term.raw("multiply", 2.0**first_bits), []
    for _ in range(_LIMBS[term.dtype]):
        limbs.append(rest.cast("int32"))
        rest = rest.raw("subtract", limbs[-1].cast(term.dtype)).raw("multiply", 2.0**later_bits)
    return limbs


def _joined(sums: list[Value], dtype: str, first_bits: int, later_bits: int) -> Value:
    result = sums[-1].cast(dtype)
    for higher in reversed(sums[:-1]):
        result = higher.cast(dtype) + result * 2.0**-later_bits
    return result * 2.0**-first_bits


def _sum(integers: Value) -> Value:
    return primitive("reduce_sum", "int64", integers)


def _size(x: Value) -> Value:
    """The number of elements, but at least 1."""
    return clamp_min(_sum(_for_each(x, _SIGNED_OFFSET)).cast(x.dtype) / _SIGNED_OFFSET, 1)


def _for_each(x: Value, number: int) -> Value:
    """An int32 for each element. It waits for the scale, to be summed in the limbs' pass."""
    return (_scaled(x)[2].bitcast(FORMATS[x.dtype].integer) & 0).cast("int32") + number
