"""Powers, `exp` and `log`, built from primitives because each framework rounds its own apart."""

import math
from collections.abc import Callable, Sequence
from functools import cache

from .._util.dtypes import FORMATS
from .graph import Function, Level
from .value import Value, clamp_max, clamp_min, either, primitive, sqrt, symbol, where

# ln(2) in two parts. The first has so few bits that its product with any exponent is exact.
_LN2_HIGH, _LN2_LOW = 355 / 512, -2.1219444005469057e-4
_LOG2_E = 1.4426950408889634
# The terms of each series that exhaust the precision.
_EXP_TERMS = {"float32": 6, "float64": 12}
_LOG_TERMS = {"float32": 4, "float64": 10}
_ROOT_HALF_BITS = {"float32": 0x3F3504F3, "float64": 0x3FE6A09E667F3BCD}


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """By Horner's rule. The constant term comes first."""
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = coefficient + result * x
    return result


def exp(x: Value) -> Value:
    """`2**k * exp(r)`, where k is the integer nearest to `x / ln(2)`."""
    layout = FORMATS[x.dtype]
    limit = (layout.bias + 2) / _LOG2_E
    bounded = where(x == x, clamp_max(clamp_min(x, -limit), limit), 0)
    k = nearest_integer(bounded * _LOG2_E)
    r = (bounded - k * _LN2_HIGH) - k * _LN2_LOW
    series = [1 / math.factorial(n + 2) for n in range(_EXP_TERMS[x.dtype])]
    result = 1 + (r + r * r * polynomial(r, series))
    half = nearest_integer(k * 0.5)
    for part in (half, k - half):  # 2**k itself may be out of range.
        bits = (part + layout.bias) * 2.0**layout.fraction_bits
        result = result * bits.cast(layout.integer).bitcast(x.dtype)
    result = where(x == x, result, x)
    return either(result, primitive("exp_of", x.dtype, result, x))


def log(x: Value) -> Value:
    """`k * ln(2) + log(1 + f)`, where `1 + f` is within a factor of `sqrt(2)` of 1."""
    layout = FORMATS[x.dtype]
    bits = where(x > 0, x, 1).bitcast(layout.integer)
    shifted = bits - _ROOT_HALF_BITS[x.dtype]
    k = (shifted >> layout.fraction_bits).cast(x.dtype)
    f = (bits - (shifted & -(2**layout.fraction_bits))).bitcast(x.dtype) - 1
    s = f / (2 + f)  # log(1 + f) is 2 * atanh(s), and 2 * s is f - s * f.
    series = [2 / (2 * n + 3) for n in range(_LOG_TERMS[x.dtype])]
    near_one = f - s * (f - s * s * polynomial(s * s, series))
    result = k * _LN2_HIGH + (near_one + k * _LN2_LOW)
    result = where(
        x > 0, where(x < math.inf, result, x), where(x == 0, x.like(-math.inf), math.nan)
    )
    return either(result, primitive("log_of", x.dtype, result, x))


def power(base: Value, exponent: Value) -> Value:
    """A constant exponent that is whole, or a half, needs no logarithm."""
    known = exponent.known
    if known is None or not (known % 1 == 0 or abs(known) == 0.5):
        return where(exponent == 0, 1, exp(exponent * log(base)))
    if known == 0:
        return base.like(1)
    result = sqrt(base) if abs(known) == 0.5 else base
    for digit in f"{int(abs(known)):b}"[1:]:
        result = result * result * base if digit == "1" else result * result
    return result if known > 0 else 1 / result


def counted_power(base: Value, count: Value) -> Value:
    """`base**count` for an int32 count, by squaring and multiplying."""
    body = _one_bit(base.dtype, Value.__mul__)
    return primitive("fold_bits", base.dtype, count, base.like(1), base, attrs=(body,))


def one_minus_power(base: Value, count: Value) -> Value:
    """`1 - base**count` for an int32 count, accurate also for a base near 1."""
    body = _one_bit(base.dtype, _multiply_complements)
    return primitive("fold_bits", base.dtype, count, base.like(0), 1 - base, attrs=(body,))


def _multiply_complements(x: Value, y: Value) -> Value:
    """`1 - (1 - x) * (1 - y)`."""
    return x + y * (1 - x)


@cache
def _one_bit(dtype: str, multiply: Callable[[Value, Value], Value]) -> Function:
    x, operand = symbol("x", dtype, Level.STEP), symbol("operand", dtype, Level.STEP)
    squared = multiply(x, x)
    result = where(symbol("bit", "bool", Level.STEP), multiply(squared, operand), squared)
    return Function.cut({"x": result.node})


def nearest_integer(x: Value) -> Value:
    rounder = 1.5 * 2.0 ** FORMATS[x.dtype].fraction_bits
    return (x + rounder) - rounder
