"""Matrix products that do not depend on the order of their sums.

Both operands are rounded to whole numbers, so that every partial sum is exact. A short product is
one product of bfloat16 numbers whose sums float32 holds. A long one has 14 bits in each limb.
Values here have three axes: a batch, rows and columns.
"""

import math
import operator
from functools import reduce
from typing import NamedTuple

from .._util.dtypes import FORMATS
from . import half, reductions
from .graph import Node, node, rewritten
from .powers import nearest_integer
from .value import Value, clamp_min, constant, primitive, sqrt, where

MATRIX = (1, 2)

_BITS, _LIMBS = 14, {"float32": 1, "float64": 3}
#: Rows and columns whose norms are at most 2**12 have partial sums of at most 2**24. Rounding to
#: bfloat16 adds up to 2**-8 of a norm. Rounding to whole numbers adds up to 1/2 to each element,
#: and at most doubles it.
_NORM, _LEAST_NORM, _LARGEST_SUM = 4064, 2000, 2.0**24
_SQUARE_BITS = 26


class Integers(NamedTuple):
    """A matrix as `unit * (limbs[0] + limbs[1] / 2**14 + ...)`.

    Attributes:
        squares: Of a short operand, the matrix's sums of squares along each axis that was measured.
    """

    limbs: list[Value]
    unit: Value
    squares: dict[int, Value]

    @property
    def reach(self) -> Value:
        """No element of a short operand's product with its transpose is larger."""
        return _LARGEST_SUM * (self.unit * self.unit)


class Formats(NamedTuple):
    """How a backend takes its products. The values are the same in each.

    Attributes:
        short: The dtype of a short product's operands. Those of int16 are for the CPU kernels.
        sums: Of its result. A bfloat16 must be the exact sum, rounded once.
        long: Of a long product's operands, by default the working precision.
    """

    short: str = "float32"
    sums: str = "float32"
    long: str | None = None


def short_integers(x: Value, axes: tuple[int, ...], bound: Value | None = None) -> Integers:
    """For products that sum along those axes. A `bound` on the elements saves finding one."""
    top, unit, y = reductions.scaled(x, MATRIX, bound)
    terms = (y * y).raw("multiply", 2.0**_SQUARE_BITS).cast("int32") + 1
    sums = {axis: primitive("sum_along", "int64", terms, attrs=((axis,),)) for axis in axes}
    most = (primitive("max_along", "int64", own, attrs=(MATRIX,)) for own in sums.values())
    lengths = (constant(x.shape[axis], "int64") for axis in axes)
    longest = sqrt(reduce(clamp_min, most).cast(x.dtype) * 2.0**-_SQUARE_BITS)
    room = clamp_min(_NORM - 0.5 * sqrt(reduce(clamp_min, lengths).cast(x.dtype)), _LEAST_NORM)
    limb = half.nearest(nearest_integer(y * (room / longest)), "bfloat16")
    squares = {k: own.cast(x.dtype) * 2.0**-_SQUARE_BITS * (unit * unit) for k, own in sums.items()}
    return Integers([limb], _or_nan(longest / room * unit, top), squares)


def long_integers(x: Value) -> Integers:
    largest = 2.0 ** (_BITS - 1)
    top, unit, y = reductions.scaled(x, MATRIX)
    size = clamp_min(top.bitcast(x.dtype) / unit, 1)
    rest, limbs = y * (largest / size), []
    for _ in range(_LIMBS[x.dtype]):
        limbs.append(nearest_integer(rest))
        rest = (rest - limbs[-1]).raw("multiply", 2.0**_BITS)
    return Integers(limbs, _or_nan(size / largest * unit, top), {})


def product(
    a: Integers, b: Integers, transpose_a: bool = False, transpose_b: bool = False
) -> Value:
    """If `a` is `b`, the product must be symmetric."""
    is_short, dtype = bool(a.squares), a.unit.dtype
    rows, depth = a.limbs[0].shape[1:][:: -1 if transpose_a else 1]

    def term(i: int, j: int) -> Value:
        attrs = transpose_a, transpose_b, rows, depth, a is b and i == j, is_short, dtype
        exact = primitive("matmul", dtype, a.limbs[i], b.limbs[j], attrs=attrs)
        return half.nearest(exact, "bfloat16") if is_short else exact

    total = constant(0, dtype)
    for weight in reversed(range(len(a.limbs))):
        exact = reduce(operator.add, (term(i, weight - i) for i in range(weight + 1)))
        total = exact if total.known == 0 else exact + total * 2.0**-_BITS
    return total * (a.unit * b.unit)


def in_formats(outputs: dict[str, Node], formats: Formats) -> dict[str, Node]:
    """The same values, from products that read and write those dtypes."""

    rounded: dict[Node, Node] = {}  # Where the product has rounded already.

    def lowered(x: Node) -> Node:
        if x.op != "matmul":
            return rounded.get(x, x)
        *how, is_short, _ = x.attrs
        operands, sums = formats[:2] if is_short else (formats.long or x.dtype, x.dtype)
        args = tuple(Value(arg).cast(operands).node for arg in x.args)
        result = Value(node(x.op, sums, args, (*how, is_short, sums))).cast(x.dtype)
        if sums == "bfloat16":
            rounded[rewritten({"y": half.nearest(result, sums).node})["y"]] = result.node
        return result.node

    return rewritten(outputs, lowered)


def _or_nan(unit: Value, top: Value) -> Value:
    return where(top < FORMATS[unit.dtype].exponent_mask, unit, math.nan)
