"""The Newton-Schulz iteration, on the matrices of a tensor.

Within it, values have three axes: a batch, rows and columns.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from .._util.dtypes import FORMATS
from . import reductions
from .graph import Extent, Extents, Function, Level, ordered, sized
from .products import MATRIX, Integers, long_integers, product, short_integers
from .shapes import current_form, iota, permute, reshape
from .value import Value, clamp_min, either, primitive, where


class Iteration(NamedTuple):
    """See `ex.orthogonalize`."""

    steps: Sequence[Sequence[Value]]
    eps: Value
    eps_in_max: bool
    is_short: bool

    def of(self, x: Value, tall_if_square: bool) -> Value:
        _, height, width = sized(x.shape, current_form().shape)
        tall = height > width or (height == width and tall_if_square)
        norm = reductions.norm(x, MATRIX)
        start = x = x / (clamp_min(norm, self.eps) if self.eps_in_max else norm + self.eps)
        for a, b, c in self.steps:
            x = self._step(x, a, b, c, tall)
        return _marked(x, start)

    def _step(self, x: Value, a: Value, b: Value, c: Value, tall: bool) -> Value:
        """`a*X + (b*A + c*A@A) @ X` with `A = X @ X.T`, or the transpose of that for a tall X.

        Diagonals are multiplied apart. They dwarf the other elements, which would keep few bits.
        """
        batch, size = x.shape[0], x.shape[2 if tall else 1]
        column, row = (batch, size, 1), (batch, 1, size)
        on_diagonal = iota((1, size, 1)) == iota((1, 1, size))

        def off_diagonal(matrix: Value, bound: Value) -> Integers:
            rest = where(on_diagonal, 0, matrix)
            return short_integers(rest, (2,), bound) if self.is_short else long_integers(rest)

        def diagonal(square: Value, root: Integers, axis: int) -> Value:
            """A short product keeps too few of its bits, but its operand has been measured."""
            if self.is_short:
                return reshape(root.squares[axis], column)
            layout = FORMATS[square.dtype]
            bits = where(on_diagonal, square.bitcast(layout.integer) & layout.magnitude_mask, 0)
            return primitive("max_along", bits.dtype, bits, attrs=((2,),)).bitcast(square.dtype)

        whole = short_integers(x, MATRIX) if self.is_short else long_integers(x)
        gram = product(whole, whole, tall, not tall)
        own, reach = diagonal(gram, whole, 1 if tall else 2), whole.reach
        rest = off_diagonal(gram, reach)
        square = product(rest, rest)
        factor = a + (b * own + c * (own * own + diagonal(square, rest, 2)))
        mixed = b * gram + c * (gram * (own + reshape(own, row)) + square)
        rest = off_diagonal(mixed, abs(b) * reach + abs(c) * (2 * reach * reach + rest.reach))
        if tall:
            return reshape(factor, row) * x + product(whole, rest)
        return factor * x + product(rest, whole)


def orthogonalized(
    x: Value,
    rows: tuple[int, ...],
    columns: tuple[int, ...],
    iteration: Iteration,
    shares: Sequence[int] = (),
    scales: Sequence[Value] = (),
) -> Value:
    """Each matrix of a tensor. The axes that are neither rows nor columns count matrices.

    With `shares`, the rows are cut in those proportions. Each part is a matrix, times its scale.
    """
    batch = tuple(axis for axis in range(len(x.shape)) if axis not in rows + columns)
    first, second = sorted([rows, columns])  # A product takes either transpose, at no cost.
    order = batch + first + second
    sizes: Extents = tuple(
        math.prod(x.shape[axis] for axis in axes) for axes in (batch, first, second)
    )
    moved = permute(x, order)
    matrices, along = reshape(moved, sizes), 1 if first == rows else 2

    if shares:
        one, parts = Extent(sizes[along].axes, 1, sum(shares)), []
        for start, share, scale in zip(accumulate([0, *shares]), shares, scales, strict=False):
            part = primitive("slice", x.dtype, matrices, attrs=(along, one * start, one * share))
            parts.append(scale * iteration.of(part, along == 2))
        result = primitive("join", x.dtype, *parts, attrs=(along, sizes[along]))
    else:
        result = iteration.of(matrices, along == 2)
    back = tuple(order.index(axis) for axis in range(len(order)))
    result = permute(reshape(result, moved.shape), back)
    return either(result, primitive("matrices_of", x.dtype, result, x, attrs=(batch,)))


def _marked(result: Value, start: Value) -> Value:
    """Hands the iteration over as a function, since no bound on its errors can be added up."""
    graph = ordered([result.node], {start.node})
    read = [start.node, *(x for x in graph if Level.CONSTANT < x.level <= Level.TENSOR)]
    given = [x for x in ordered([result.node], set(read)) if x in read]
    given.sort(key=lambda x: x is not start.node)
    function = Function.cut({"y": result.node}, {x: f"x{at}" for at, x in enumerate(given)})
    marker = primitive("iterated", result.dtype, result, *map(Value, given), attrs=(function,))
    return either(result, marker)
