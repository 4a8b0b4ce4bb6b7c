"""Norms, sums and maxima that do not depend on the order in which a tensor's elements are visited.

Terms are scaled by the largest magnitude, cut into fixed-point limbs and summed as integers.
`axes` is None in a graph without shapes. Otherwise the result keeps those axes, with length 1.
A reduction that `is_vast` may have more than 2**33 elements, as a model may.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from .._util.dtypes import FORMATS
from .value import Value, clamp_max, clamp_min, constant, either, larger, primitive, sqrt, where

Axes = tuple[int, ...] | None

_LIMBS = {"float32": 2, "float64": 3}
# A limb lies below 2**30. A scaled element is below 4, and its square below 16.
_SQUARE_BITS = 26, 30
_SIGNED_BITS = 27, 29
_SIGNED_OFFSET = 2**29
# An int64 holds 2**33 limbs, and a model may have more. It also sums them without so many bits.
_SPARED_BITS = 8
# A sum's unit is rounded up to every so many powers of two, so that the last step's mostly holds.
_OCTAVES_OF_A_SUM = 8


def norm(x: Value, axes: Axes = None, is_vast: bool = False) -> Value:
    """The Euclidean norm."""
    top, unit, y = scaled(x, axes)
    finite = sqrt(_fixed_sum(y * y, _SQUARE_BITS, partial(_sum, axes=axes), is_vast)) * unit
    result = where(top < FORMATS[x.dtype].exponent_mask, finite, top.bitcast(x.dtype))
    return _marked("norm", result, x, axes)


def rms(x: Value, axes: Axes = None) -> Value:
    """The root mean square, or 0 of no element."""
    return norm(x, axes) / sqrt(_size(x, axes))


def mean(x: Value, axes: Axes = None) -> Value:
    """NaN if an element is not finite, and 0 of no element."""
    return _marked("mean", _signed_sum(x, axes, _size(x, axes)), x, axes)


def total(x: Value, axes: Axes = None, is_vast: bool = False) -> Value:
    """The sum, and NaN if an element is not finite."""
    result = _signed_sum(x, axes, None, _OCTAVES_OF_A_SUM, is_vast)
    return _marked("mean", result, x * _size(x, axes), axes)


def largest(x: Value, axes: Axes = None, is_vast: bool = False) -> Value:
    """NaN if an element is NaN, and -inf of no element. Each sign has a maximum of integers."""
    layout = FORMATS[x.dtype]
    infinity, bits = layout.exponent_mask, x.bitcast(layout.integer) & layout.magnitude_mask
    above = _reduced(
        "max", layout.integer, where(x < 0, 0, clamp_max(bits, infinity + 1) + 1), axes
    )
    below = _reduced("max", layout.integer, where(x < 0, infinity - bits, 0), axes)
    result = where(above > 0, (above - 1).bitcast(x.dtype), -(infinity - below).bitcast(x.dtype))
    result = where(above > infinity + 1, math.nan, result)
    weighted = where(x == result, x, 0) / share(x == result, x.dtype, axes)
    return _marked("mean", result, weighted, axes)


class Kind(NamedTuple):
    """A reduction that can run over the whole model, and how two of its results become one."""

    reduce: Callable[..., Value]
    join: Callable[[Value, Value], Value]


KINDS = {
    "sum": Kind(total, lambda a, b: a + b),
    "norm": Kind(norm, lambda a, b: sqrt(a * a + b * b)),
    "max": Kind(largest, larger),
}


def share(condition: Value, dtype: str, axes: Axes = None) -> Value:
    """The fraction of the elements for which the condition holds."""
    holds = condition.cast("int32")
    yes, no = (_sum(n, axes).cast(dtype) for n in (holds, 1 - holds))
    return yes / clamp_min(yes + no, 1)


def scaled(
    x: Value, axes: Axes, bound: Value | None = None, octaves: int = 1
) -> tuple[Value, Value, Value]:
    """The bits of the largest magnitude or a `bound`, the power of two below, and `x` over that.

    That power's exponent is raised to a multiple of `octaves`, which divides 128.
    """
    layout = FORMATS[x.dtype]
    top = (x if bound is None else bound).bitcast(layout.integer) & layout.magnitude_mask
    if bound is None:
        top = _reduced("max", layout.integer, top, axes)
    raised = (octaves - 1) << layout.fraction_bits
    unit = top & (layout.exponent_mask - raised)
    unit = unit + raised if raised else clamp_min(unit, layout.power_of_two(1 - layout.bias))
    unit = clamp_max(unit, layout.power_of_two(layout.bias - 1))
    y = x.raw("multiply", (2 * layout.power_of_two(0) - unit).bitcast(x.dtype))
    return top, unit.bitcast(x.dtype), y


def _signed_sum(
    x: Value, axes: Axes, divisor: Value | None, octaves: int = 1, is_vast: bool = False
) -> Value:
    def added(limb: Value) -> Value:
        """Where the offsets overflow, they do so on both sides."""
        return _sum(limb + _SIGNED_OFFSET, axes) - _offsets(y, axes)

    top, unit, y = scaled(x, axes, octaves=octaves)
    finite = _fixed_sum(y, _SIGNED_BITS, added, is_vast)
    finite = finite if divisor is None else finite / divisor
    return where(top < FORMATS[x.dtype].exponent_mask, finite * unit, math.nan)


def _fixed_sum(
    term: Value, bits: tuple[int, int], added: Callable[[Value], Value], is_vast: bool
) -> Value:
    """Limbs of so many first and later `bits` are `added` apart, and then joined."""
    dtype, (first_bits, later_bits) = term.dtype, bits
    rest, sums = term.raw("multiply", 2.0**first_bits), list[Value]()
    for _ in range(_LIMBS[dtype]):
        limb = rest.cast("int32")
        own = added(limb).cast(dtype)
        if is_vast and sums:
            coarse = added(rest.raw("multiply", 2.0**-_SPARED_BITS).cast("int32")).cast(dtype)
            own = where(abs(coarse) < 2.0 ** (62 - _SPARED_BITS), own, coarse * 2**_SPARED_BITS)
        sums.append(own)
        rest = rest.raw("subtract", limb.cast(dtype)).raw("multiply", 2.0**later_bits)
    result = sums.pop()
    for higher in reversed(sums):
        result = higher + result * 2.0**-later_bits
    return result * 2.0**-first_bits


def _sum(integers: Value, axes: Axes) -> Value:
    return _reduced("sum", "int64", integers, axes)


def _reduced(kind: str, dtype: str, integers: Value, axes: Axes) -> Value:
    if axes is None:
        return primitive(f"reduce_{kind}", dtype, integers)
    return primitive(f"{kind}_along", dtype, integers, attrs=(axes,))


def _marked(kind: str, result: Value, x: Value, axes: Axes) -> Value:
    """Says what the bit fiddling means, for derivatives and error bounds."""
    if axes is None:
        return either(result, primitive(f"{kind}_of", x.dtype, result, x))
    return either(result, primitive(f"{kind}_along", x.dtype, result, x, attrs=(axes,)))


def _size(x: Value, axes: Axes) -> Value:
    """The number of elements, but at least 1."""
    return clamp_min(_offsets(scaled(x, axes)[2], axes).cast(x.dtype) / _SIGNED_OFFSET, 1)


def _offsets(y: Value, axes: Axes) -> Value:
    """The offset, summed over the scaled elements."""
    if axes is not None:
        return constant(_SIGNED_OFFSET * math.prod(y.shape[axis] for axis in axes), "int64")
    # It waits for the scale, to be summed in the limbs' pass.
    zeros = (y.bitcast(FORMATS[y.dtype].integer) & 0).cast("int32")
    return _sum(zeros + _SIGNED_OFFSET, None)
