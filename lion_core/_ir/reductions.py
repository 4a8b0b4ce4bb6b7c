"""Norms, shares and powers, built from primitives so that every backend gets the same bits."""

from functools import cache

from .dtypes import FORMATS
from .graph import Function, Level
from .value import Value, clamp_max, clamp_min, constant, either, primitive, sqrt, symbol, where

# A scaled square is below 16, so its first limb, like the others, is below 2**30.
_FIRST_LIMB_BITS = 26
_LIMB_BITS = 30
_LIMBS = {"float32": 2, "float64": 3}


def norm(x: Value) -> Value:
    """The Euclidean norm of a tensor, whatever the order in which its elements are visited.

    Squares are scaled by the largest magnitude, cut into fixed-point limbs and summed as integers.
    """
    layout = FORMATS[x.dtype]
    top = primitive("reduce_max", layout.integer, x.bitcast(layout.integer) & layout.magnitude_mask)
    unit = clamp_min(top & layout.exponent_mask, layout.power_of_two(1 - layout.bias))
    unit = clamp_max(unit, layout.power_of_two(layout.bias - 1))
    scaled = x.raw("multiply", (2 * layout.power_of_two(0) - unit).bitcast(x.dtype))

    rest = (scaled * scaled).raw("multiply", 2.0**_FIRST_LIMB_BITS)
    sums = []
    for _ in range(_LIMBS[x.dtype]):
        limb = rest.cast("int32")
        sums.append(primitive("reduce_sum", "int64", limb).cast(x.dtype))
        rest = rest.raw("subtract", limb.cast(x.dtype)).raw("multiply", 2.0**_LIMB_BITS)
    squares = sums.pop()
    for higher in reversed(sums):
        squares = higher + squares * 2.0**-_LIMB_BITS

    finite = sqrt(squares * 2.0**-_FIRST_LIMB_BITS) * unit.bitcast(x.dtype)
    result = where(top < layout.exponent_mask, finite, top.bitcast(x.dtype))
    return either(result, primitive("norm_of", x.dtype, result, x))


def share(condition: Value, dtype: str) -> Value:
    """The fraction of a tensor's elements for which the condition holds."""
    holds = condition.cast("int32")
    yes, no = (primitive("reduce_sum", "int64", n).cast(dtype) for n in (holds, 1 - holds))
    return yes / clamp_min(yes + no, 1)


def one_minus_power(base: Value, exponent: Value) -> Value:
    """`1 - base**exponent` for an int32 exponent, accurate also for a base near 1."""
    start = constant(0, base.dtype)
    body = _square_and_multiply(base.dtype)
    return primitive("fold_bits", base.dtype, exponent, start, 1 - base, attrs=(body,))


@cache
def _square_and_multiply(dtype: str) -> Function:
    """One bit of exponentiation, on complements: `x` stands for `1 - x`."""
    x, operand = symbol("x", dtype, Level.STEP), symbol("operand", dtype, Level.STEP)
    squared = x + x * (1 - x)
    result = where(symbol("bit", "bool", Level.STEP), squared + operand * (1 - squared), squared)
    return Function.cut({"x": result.node})
