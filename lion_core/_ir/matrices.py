"""A matrix product that does not depend on the order of its sums, and Newton-Schulz on top of it.

Both operands are rounded to integers of 14 bits, so every partial sum is exact.
Values here have three axes: a batch, rows and columns.
"""

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from . import reductions
from .dtypes import FORMATS
from .graph import Function, Level, Node, Shape, ordered, rewritten, sized
from .powers import nearest_integer
from .shapes import current_form, iota, permute, reshape
from .value import Value, clamp_min, constant, either, primitive, where

#: An integer of a product lies in [-2**13, 2**13], and one of its two digits in [-64, 64]. With
#: whole bytes, the int8 products of AVX2 would saturate.
_BITS, _DIGIT = 14, 128
_LIMBS = {"float32": 1, "float64": 3}
_TERMS_IN_INT32 = 2**31 // (_DIGIT // 2) ** 2
_MATRIX = (1, 2)


class _Integers(NamedTuple):
    """A matrix as `unit * (limbs[0] + limbs[1] / 2**14 + ...)`."""

    limbs: list[Value]
    unit: Value


def orthogonalized(
    x: Value,
    rows: tuple[int, ...],
    columns: tuple[int, ...],
    steps: Sequence[Sequence[Value]],
    eps: Value,
    eps_in_max: bool,
) -> Value:
    """Each matrix of a tensor. The axes that are neither rows nor columns count matrices."""
    batch = tuple(axis for axis in range(len(x.shape)) if axis not in rows + columns)
    first, second = sorted([rows, columns])  # A product takes either transpose, at no cost.
    order = batch + first + second
    sizes = tuple(math.prod(x.shape[axis] for axis in axes) for axes in (batch, first, second))
    moved = permute(x, order)
    _, height, width = sized(sizes, current_form().shape)
    tall = height > width or (height == width and first == columns)

    start = reshape(moved, sizes)
    norm = reductions.norm(start, _MATRIX)
    start = result = start / (clamp_min(norm, eps) if eps_in_max else norm + eps)
    for a, b, c in steps:
        result = _newton_schulz(result, a, b, c, tall)
    back = tuple(order.index(axis) for axis in range(len(order)))
    return permute(reshape(_marked(result, start), moved.shape), back)


def in_digits(outputs: dict[str, Node], wide: str, shape: Shape) -> dict[str, Node]:
    """The same values, from products of int8 that are joined in `wide`: float64 or int64."""

    def digits(x: Node) -> list[Value]:
        high = nearest_integer(Value(x).raw("multiply", 1 / _DIGIT))
        return [d.cast("int8") for d in (high, Value(x) - high.raw("multiply", _DIGIT))]

    def lowered(current: Node) -> Node:
        if current.op != "matmul":
            return current
        terms = sized(current.args[0].shape[1 if current.attrs[0] else 2], shape)
        dtype = "int32" if terms < _TERMS_IN_INT32 else "int64"
        (ah, al), (bh, bl) = map(digits, current.args)
        high, one, other, low = (
            primitive("digit_matmul", dtype, a, b, attrs=(*current.attrs, dtype))
            for a, b in ((ah, bh), (ah, bl), (al, bh), (al, bl))
        )
        if current.args[0] is current.args[1] and current.attrs[0] != current.attrs[1]:
            other = permute(one, (0, 2, 1))
        total = high.cast(wide).raw("multiply", _DIGIT).raw("add", one.cast(wide))
        total = total.raw("add", other.cast(wide)).raw("multiply", _DIGIT)
        return total.raw("add", low.cast(wide)).cast(current.dtype).node

    return rewritten(outputs, lowered)


def _newton_schulz(x: Value, a: Value, b: Value, c: Value, tall: bool) -> Value:
    """`a*X + (b*A + c*A@A) @ X` with `A = X @ X.T`, or the transpose of that for a tall X.

    Diagonals are multiplied apart. They dwarf the other elements, which would keep few bits.
    """
    whole = _integers(x)
    gram = _product(whole, whole, tall, not tall)
    batch, size, _ = gram.shape
    on_diagonal = iota((1, size, 1)) == iota((1, 1, size))

    def split(matrix: Value) -> tuple[Value, Value, _Integers]:
        column = primitive("diagonal", matrix.dtype, matrix)
        return column, reshape(column, (batch, 1, size)), _integers(where(on_diagonal, 0, matrix))

    column, row, rest = split(gram)
    square = gram * where(on_diagonal, gram, column + row) + _product(rest, rest, False, True)
    column, row, rest = split(b * gram + c * square)
    if tall:
        return (a + row) * x + _product(whole, rest, False, False)
    return (a + column) * x + _product(rest, whole, False, False)


def _integers(x: Value) -> _Integers:
    layout, largest = FORMATS[x.dtype], 2.0 ** (_BITS - 1)
    top, unit, y = reductions.scaled(x, _MATRIX)
    size = clamp_min(top.bitcast(x.dtype) / unit, 1)
    rest, limbs = y * (largest / size), []
    for _ in range(_LIMBS[x.dtype]):
        limbs.append(nearest_integer(rest))
        rest = (rest - limbs[-1]).raw("multiply", 2.0**_BITS)
    return _Integers(limbs, where(top < layout.exponent_mask, size / largest * unit, math.nan))


def _product(a: _Integers, b: _Integers, transpose_a: bool, transpose_b: bool) -> Value:
    def term(i: int, j: int) -> Value:
        x, y = a.limbs[i], b.limbs[j]
        return primitive("matmul", x.dtype, x, y, attrs=(transpose_a, transpose_b))

    total = constant(0, a.unit.dtype)
    for weight in reversed(range(len(a.limbs))):
        exact = reduce(operator.add, (term(i, weight - i) for i in range(weight + 1)))
        total = exact if total.known == 0 else exact + total * 2.0**-_BITS
    return total * (a.unit * b.unit)


def _marked(result: Value, start: Value) -> Value:
    """Hands the iteration over as a function, since no bound on its errors can be added up."""
    graph = ordered([result.node], {start.node})
    read = [start.node, *(x for x in graph if Level.CONSTANT < x.level <= Level.TENSOR)]
    given = [x for x in ordered([result.node], set(read)) if x in read]
    function = Function.cut({"y": result.node}, {x: f"x{at}" for at, x in enumerate(given)})
    marker = primitive("iterated", result.dtype, result, *map(Value, given), attrs=(function,))
    return either(result, marker)
