"""The matrix product of int16 operands, as tasks of a `TaskList`.

x86 multiplies and adds twice as many int16 as float32, and no framework has that product. A task is
one tile of the result. It copies a run of each operand's inner axis to the stack, as pairs of
neighbours along that axis, and keeps the tile's sums exactly: in int32, or a long one's in float64.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from ..._compile.kernel import Call
from ..._compile.layout import Layout
from ..._ir import half
from ..._ir.graph import Function, Level, sized
from ..._ir.value import symbol
from ..._util.dtypes import to_numpy
from .building import INDEX, counting, element, least, local_memory, prefetch, variable, word
from .compiler import has_feature
from .vector_ops import TYPES, Vector, VectorOps

_SHORT, _INT, _SUM = TYPES["int16"], TYPES["int32"], TYPES["float64"]
#: The side of a tile, the distance between its rows, and the columns that one vector holds.
_TILE, _STRIDE, _LANES = 128, 136, 16
#: The pairs in a run, and those whose long products an int32 holds.
_RUN, _LONG_PAIRS = 120, 15
#: A tile takes at least as long as so many of a loop's elements.
TILE_COST = 2**14
#: The rows ahead that a copy fetches. They lie too far apart for the processor to foresee.
_AHEAD = 8
_TO_BFLOAT16 = Function.cut(
    {"y": half.nearest(symbol("x", "float32", Level.ELEMENT), "bfloat16").cast("bfloat16").node}
)


class Product(NamedTuple):
    """All that decides the code: attributes of a "matmul", and the rows that registers hold."""

    flip_a: bool
    flip_b: bool
    symmetric: bool
    short: bool
    dtype: str
    height: int


def has_int16_products() -> bool:
    """Whether they are the faster here. Windows would have to probe so large a stack frame."""
    return has_feature("avx2") and sys.platform != "win32"


def tiles(layout: Layout, call: Call, places: list[int]) -> tuple[Product, list[np.ndarray]]:
    """The code, and the words that `emit` reads for each tile. Its arrays have those `places`."""
    shape, nodes = layout.shards[0].shape, (*call.node.args, call.node)
    flip_a, flip_b, rows, depth, symmetric, short, dtype = sized(call.node.attrs, shape)
    product = Product(flip_a, flip_b, symmetric, short, dtype, 8 if has_feature("avx512bw") else 4)
    batch, _, columns = sized(call.node.shape, shape)
    grid = np.mgrid[: layout.count * batch, :rows:_TILE, :columns:_TILE].reshape(3, -1)
    matrix, top, left = grid[:, grid[1] <= grid[2]] if product.symmetric else grid
    words, sizes = [], (rows * depth, depth * columns, rows * columns)
    for x, name, place, size in zip(nodes, call.arrays, places, sizes, strict=True):
        words += [place, layout.offsets(name)[0] + matrix * size * to_numpy(x.dtype).itemsize]
    return product, list(np.broadcast_arrays(*words, rows, columns, depth, top, left))


def emit(build: Any, product: Product, frame: Any, task: Any) -> None:
    words = (word(build, task, at) for at in count())
    a, b, out = (build.add(word(build, frame, next(words)), next(words)) for _ in range(3))
    rows, columns, depth, top, left = (next(words) for _ in range(5))
    height, width = (_left(build, *pair, _TILE) for pair in ((rows, top), (columns, left)))
    own_a, own_b = (local_memory(build, 4 * _TILE * _RUN) for _ in range(2))
    kind, add = (_INT, build.add) if product.short else (_SUM, build.fadd)
    sums = local_memory(build, (4 if product.short else 8) * _TILE * _STRIDE)
    is_diagonal = build.and_(build.icmp_signed("==", top, left), TYPES["bool"](product.symmetric))

    with _grid(build, _padded(build, height), 1, width, _LANES) as (i, j):
        _store(build, _vector(kind)(None), sums, _index(build, i, _STRIDE, j))
    with counting(build, INDEX(0), depth, 2 * _RUN) as start:
        length = _left(build, depth, start, 2 * _RUN)
        run = start, length, depth
        _copy(build, a, own_a, (top, height, rows), run, product.flip_a, in_panels=product.flip_a)
        _copy(build, b, own_b, (left, width, columns), run, not product.flip_b, in_panels=True)
        pairs = build.lshr(build.add(length, INDEX(1)), INDEX(1))
        with counting(build, INDEX(0), width, _LANES) as j:
            above = least(build, height, build.add(j, INDEX(_LANES)))
            with counting(
                build, INDEX(0), build.select(is_diagonal, above, height), product.height
            ) as i:
                for at, part in enumerate(_multiply(build, product, own_a, own_b, i, j, pairs)):
                    place = _index(build, build.add(i, INDEX(at)), _STRIDE, j)
                    _store(build, add(_load(build, sums, place, kind), part), sums, place)

    def rounded(x: Any) -> Any:
        ops = VectorOps(build, _LANES)
        exact = Vector(x, "int32" if product.short else "float64")
        if product.dtype != "bfloat16":
            return ops.cast(exact, product.dtype).value
        ops.has_short_nans = True  # It has none.
        return _TO_BFLOAT16(ops, {"x": ops.cast(exact, "float32")})["y"].value

    with _grid(build, height, 1, width, _LANES) as (i, j):
        value = rounded(_load(build, sums, _index(build, i, _STRIDE, j), kind))
        place = _index(build, build.add(top, i), columns, build.add(left, j))
        _store(build, value, out, place, build.sub(width, j))
    if product.symmetric:
        with counting(build, INDEX(0), width, 1) as j:
            above = build.and_(j, INDEX(-_LANES))
            with counting(build, INDEX(0), build.select(is_diagonal, above, height), _LANES) as i:
                value = _vector(kind)(None)
                for at in range(_LANES):
                    place = _index(build, build.add(i, INDEX(at)), _STRIDE, j)
                    one = build.load(element(build, sums, place, kind))
                    value = build.insert_element(value, one, _INT(at))
                place = _index(build, build.add(left, j), columns, build.add(top, i))
                _store(build, rounded(value), out, place)


def _copy(
    build: Any, source: Any, target: Any, side: Any, run: Any, across: bool, in_panels: bool
) -> None:
    """A part of an operand, padded with zeros. If `across`, its inner axis is its first.

    The `side` and the `run` are each a start, a length and the whole length. The copy has each
    row's pairs together, or is `in_panels`, which have each pair of `_LANES` rows together.
    """
    (first, size, whole), (start, length, depth) = side, run
    if across:
        with _grid(build, length, 2, size, _LANES) as (k, i):
            lines = []
            for line in (k, build.add(k, INDEX(1))):
                place = _index(build, build.add(start, line), whole, build.add(first, i))
                held = _left_if(build, size, i, build.icmp_signed("<", line, length))
                prefetch(build, element(build, source, _index(build, whole, _AHEAD, place), _SHORT))
                lines.append(_load(build, source, place, _SHORT, held))
            order = _lanes([at // 2 + at % 2 * _LANES for at in range(2 * _LANES)])
            pairs = build.bitcast(build.shuffle_vector(*lines, order), _vector(_INT))
            _store(build, pairs, target, _place(build, i, build.lshr(k, INDEX(1)), True))
        return
    with _grid(build, _padded(build, size), 1, length, _LANES) as (i, k):
        place = _index(build, build.add(first, i), depth, build.add(start, k))
        held = _left_if(build, length, k, build.icmp_signed("<", i, size))
        prefetch(build, element(build, source, _index(build, depth, _AHEAD, place), _SHORT))
        pairs = build.bitcast(_load(build, source, place, _SHORT, held), _vector(_INT, _LANES // 2))
        place = _place(build, i, build.lshr(k, INDEX(1)), in_panels)
        if not in_panels:
            _store(build, pairs, target, place)
        for at in range(_LANES // 2 if in_panels else 0):
            own = element(build, target, build.add(place, INDEX(at * _LANES)), _INT)
            build.store(build.extract_element(pairs, _INT(at)), own)


def _multiply(build: Any, product: Product, a: Any, b: Any, i: Any, j: Any, pairs: Any) -> Any:
    """The sums over a run, for `product.height` rows and a vector of columns.

    A long product moves the upper half of each sum aside before it can overflow.
    """
    ints, wide = _vector(_INT), _vector(_INT, 2 * _LANES)
    low, high = ([variable(build, ints(None)) for _ in range(product.height)] for _ in range(2))
    first_a, first_b = _place(build, i, INDEX(0), product.flip_a), _place(build, j, INDEX(0), True)
    down, along = (1, _LANES) if product.flip_a else (_RUN, 1)

    def widened(x: Any) -> Any:
        return build.sext(build.bitcast(x, _vector(_SHORT, 2 * _LANES)), wide)

    step = _RUN if product.short else _LONG_PAIRS
    with counting(build, INDEX(0), pairs, step) as start:
        with counting(build, start, least(build, build.add(start, INDEX(step)), pairs), 1) as k:
            columns = widened(_load(build, b, _index(build, k, _LANES, first_b), _INT))
            for at, total in enumerate(low):
                place = _index(build, k, along, build.add(first_a, INDEX(at * down)))
                pair = build.load(element(build, a, place, _INT))
                terms = build.mul(widened(_spread(build, pair)), columns)
                halves = (_lanes(list(range(n, 2 * _LANES, 2))) for n in range(2))
                both = build.add(*(build.shuffle_vector(terms, terms, x) for x in halves))
                build.store(build.add(build.load(total), both), total)
        for total, aside in () if product.short else zip(low, high, strict=True):
            so_far = build.load(total)
            build.store(build.add(build.load(aside), build.ashr(so_far, ints(16))), aside)
            build.store(build.and_(so_far, ints(0xFFFF)), total)
    if product.short:
        return list(map(build.load, low))
    lows, highs = ([build.sitofp(build.load(x), _vector(_SUM)) for x in own] for own in (low, high))
    shifted = (build.fmul(x, _vector(_SUM)(2.0**16)) for x in highs)
    return list(map(build.fadd, lows, shifted))


def _place(build: Any, row: Any, pair: Any, in_panels: bool) -> Any:
    """Of a pair in an operand's copy."""
    if not in_panels:
        return _index(build, row, _RUN, pair)
    panel, lane = build.and_(row, INDEX(-_LANES)), build.and_(row, INDEX(_LANES - 1))
    return _index(build, panel, _RUN, _index(build, pair, _LANES, lane))


def _load(build: Any, address: Any, index: Any, kind: Any, held: Any = None) -> Any:
    """A vector. If only so many of its elements are `held` in memory, the rest are zeros."""
    pointer = build.bitcast(element(build, address, index, kind), _vector(kind).as_pointer())
    if held is None:
        return build.load(pointer, align=2)
    result = variable(build, _vector(kind)(None))
    places = _vector(_SHORT)([*range(_LANES)])  # To insert at a varying place goes through memory.
    with build.if_else(build.icmp_signed(">=", held, INDEX(_LANES)), likely=True) as (whole, part):
        with whole:
            build.store(build.load(pointer, align=2), result)
        with part, counting(build, INDEX(0), held, 1) as at:
            one = build.load(element(build, address, build.add(index, at), kind))
            is_here = build.icmp_signed("==", places, _spread(build, build.trunc(at, _SHORT)))
            build.store(build.select(is_here, _spread(build, one), build.load(result)), result)
    return build.load(result)


def _store(build: Any, x: Any, address: Any, index: Any, room: Any = None) -> None:
    """A vector, or as many of its elements as there is `room` for."""
    kind = x.type.element
    pointer = build.bitcast(element(build, address, index, kind), x.type.as_pointer())
    if room is None:
        build.store(x, pointer, align=2)
        return
    with build.if_else(build.icmp_signed(">=", room, INDEX(_LANES)), likely=True) as (whole, part):
        with whole:
            build.store(x, pointer, align=2)
        with part, counting(build, INDEX(0), room, 1) as at:
            own = element(build, address, build.add(index, at), kind)
            build.store(build.extract_element(x, at), own)


@contextmanager
def _grid(build: Any, rows: Any, down: int, columns: Any, along: int) -> Iterator[tuple[Any, Any]]:
    with counting(build, INDEX(0), rows, down) as i, counting(build, INDEX(0), columns, along) as j:
        yield i, j


def _index(build: Any, row: Any, stride: Any, column: Any) -> Any:
    return build.add(build.mul(row, INDEX(stride) if isinstance(stride, int) else stride), column)


def _left(build: Any, whole: Any, start: Any, most: int) -> Any:
    return least(build, build.sub(whole, start), INDEX(most))


def _left_if(build: Any, whole: Any, start: Any, condition: Any) -> Any:
    return build.select(condition, build.sub(whole, start), INDEX(0))


def _padded(build: Any, size: Any) -> Any:
    return build.and_(build.add(size, INDEX(_LANES - 1)), INDEX(-_LANES))


def _spread(build: Any, x: Any) -> Any:
    first = build.insert_element(_vector(x.type)(ir.Undefined), x, _INT(0))
    return build.shuffle_vector(first, first, _vector(_INT)(None))


def _lanes(numbers: list[int]) -> Any:
    return _vector(_INT, len(numbers))(numbers)


def _vector(kind: Any, lanes: int = _LANES) -> Any:
    return ir.VectorType(kind, lanes)
