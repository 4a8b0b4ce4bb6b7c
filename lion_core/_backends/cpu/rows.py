"""Running a pass in place over the rows of a sparse gradient, each row as a tensor of its own."""

import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from ..._compile.layout import Layout
from ..._compile.passes import Pass
from ..._ir.dtypes import to_numpy
from . import loop
from .building import BYTE_POINTER, INDEX, counting, element, intrinsic, variable
from .compiler import compiled
from .launch import kernel_for
from .vector_ops import TYPES

_LANES = 8
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64  # Fibonacci hashing's multiplier.
_JOB = ("count", "ids", "values", "mask", "sums", "height", "width")


class _Merge(NamedTuple):
    dtype: str
    columns: tuple[str, ...]


class RowLauncher(threading.local):
    """It keeps the kernels' arguments between steps: for a few rows, making them costs the most.

    Each thread has its own, since threads may share an optimizer, as in Hogwild.

    Args:
        sweep: The only pass of its program.
        shape: The number of rows, and of reals in each.
        dtype: Of the gradient's reals.
        operands: For all but "grad", the address of the first row and the bytes from row to row.
    """

    def __init__(
        self,
        sweep: Pass,
        shape: tuple[int, int],
        dtype: str,
        operands: Mapping[str, tuple[int, int]],
    ) -> None:
        self._layout, self._width, self._dtype = Layout.of(sweep), shape[1], to_numpy(dtype)
        columns = self._layout.columns
        self._step, self._merge = kernel_for(sweep), compiled(_emit_merge, _Merge(dtype, columns))
        places = [x for name in columns for x in operands.get(name, (0, 0))]
        self._job = np.array([0, 0, 0, 0, 0, *shape, *places], np.int64)
        self._scalars = np.zeros(len(self._layout.scalars))
        self._scratch = np.empty(loop.scratch_bytes(sweep), np.uint8)
        self._room = 0

    def merge(self, count: int, ids: int, values: int) -> bool:
        """Take in `count` int64 ids and their rows, by address. False if an id is out of range.

        The rows of a repeated id are summed in their order. The others must stay until `run`.
        """
        room = 1 << count.bit_length()
        if room > self._room:
            self._make_room(room)
        self._job[:5] = count, ids, values, 2 * room - 1, self._sums
        self._merge(*self._merge_arguments)
        return bool(self._queue[1] >= 0)

    def run(self, scalars: Mapping[str, Any]) -> None:
        self._scalars[:] = [scalars[name] for name in self._layout.scalars]
        self._step(*self._step_arguments)

    def _make_room(self, room: int) -> None:
        self._room = 0  # Until all arrays and addresses fit each other again.
        table = np.empty((room, len(self._layout.columns)), np.int64)
        seen, sums = np.empty((2 * room, 2), np.int64), np.empty((room, self._width), self._dtype)
        queue = np.zeros(2 + 3 * room, np.int64)
        queue[2::3], queue[4::3] = np.arange(room), self._width
        self._queue, self._owned, self._sums = queue, (table, seen, sums), sums.ctypes.data
        self._merge_arguments = [x.ctypes.data for x in (self._job, table, queue, seen)]
        self._step_arguments = [x.ctypes.data for x in (table, self._scalars, queue, self._scratch)]
        self._room = room


def _emit_merge(build: Any, merge: _Merge, job: Any, table: Any, queue: Any, seen: Any) -> None:
    """Gives each distinct id a row of the table, and the queue their number, or else -1.

    The job holds `_JOB`, and then a start and a stride for each column. `seen` is a hash table with
    linear probing, of pairs of an id and its row.
    """
    words = [
        build.load(element(build, job, at)) for at in range(len(_JOB) + 2 * len(merge.columns))
    ]
    count, ids, values, mask, sums, height, width = words[: len(_JOB)]
    starts, strides = words[len(_JOB) :: 2], words[len(_JOB) + 1 :: 2]
    row_bytes = build.mul(width, INDEX(to_numpy(merge.dtype).itemsize))
    pair = ir.ArrayType(INDEX, 2)

    def field(place: Any, at: int) -> Any:
        return build.gep(element(build, seen, place, pair), [INDEX(0), INDEX(at)])

    def cell(row: Any, column: int) -> Any:
        first = build.mul(row, INDEX(len(merge.columns)))
        return element(build, table, build.add(first, INDEX(column)))

    with counting(build, INDEX(0), build.add(mask, INDEX(1)), 1) as place:
        build.store(INDEX(-1), field(place, 0))
    build.store(INDEX(0), element(build, queue, 0))
    distinct = variable(build, INDEX(0))
    with counting(build, INDEX(0), count, 1) as at:
        wanted = build.load(element(build, ids, at))
        with build.if_then(build.icmp_unsigned(">=", wanted, height), likely=False):
            build.store(INDEX(-1), element(build, queue, 1))
            build.ret_void()
        next_place = variable(build, build.lshr(build.mul(wanted, INDEX(_GOLDEN)), INDEX(32)))
        probe, found = build.append_basic_block("probe"), build.append_basic_block("found")
        build.branch(probe)
        build.position_at_end(probe)
        place = build.and_(build.load(next_place), mask)
        build.store(build.add(place, INDEX(1)), next_place)
        there = build.load(field(place, 0))
        is_new = build.icmp_signed("<", there, INDEX(0))
        build.cbranch(build.or_(is_new, build.icmp_signed("==", there, wanted)), found, probe)

        build.position_at_end(found)
        given = build.add(values, build.mul(at, row_bytes))
        with build.if_else(is_new) as (first, repeat):
            with first:
                row = build.load(distinct)
                build.store(build.add(row, INDEX(1)), distinct)
                build.store(wanted, field(place, 0))
                build.store(row, field(place, 1))
                for column, name in enumerate(merge.columns):
                    own = build.add(starts[column], build.mul(wanted, strides[column]))
                    build.store(given if name == "grad" else own, cell(row, column))
                    if name != "grad":  # The step waits for each row before it asks for the next.
                        hint = [TYPES["int32"](x) for x in (0, 2, 1)]
                        pointer = build.inttoptr(own, BYTE_POINTER)
                        intrinsic(build, "prefetch.p0", ir.VoidType(), pointer, *hint)
            with repeat:
                row = build.load(field(place, 1))
                grad = cell(row, merge.columns.index("grad"))
                total = build.add(sums, build.mul(row, row_bytes))
                _add_rows(build, merge.dtype, width, (build.load(grad), given, total))
                build.store(total, grad)
    build.store(build.load(distinct), element(build, queue, 1))


def _add_rows(build: Any, dtype: str, width: Any, addresses: tuple[Any, Any, Any]) -> None:
    """The third row becomes the sum of the others, as a framework's own addition rounds it."""
    kind = ir.HalfType() if dtype == "float16" else TYPES[dtype]
    align, middle = to_numpy(dtype).itemsize, build.and_(width, INDEX(-_LANES))
    for lanes, start, stop in ((_LANES, INDEX(0), middle), (1, middle, width)):
        vector = ir.VectorType(kind, lanes).as_pointer()
        with counting(build, start, stop, lanes) as at:
            *terms, total = (build.bitcast(element(build, x, at, kind), vector) for x in addresses)
            a, b = (build.load(term, align=align) for term in terms)
            result = _add_bfloat16(build, a, b) if dtype == "bfloat16" else build.fadd(a, b)
            build.store(result, total, align=align)


def _add_bfloat16(build: Any, a: Any, b: Any) -> Any:
    """In float32, and then to the nearest even. A NaN has no low bits there, so it stays one."""
    words, floats = (ir.VectorType(TYPES[name], a.type.count) for name in ("int32", "float32"))
    wide = (build.bitcast(build.shl(build.zext(x, words), words(16)), floats) for x in (a, b))
    bits = build.bitcast(build.fadd(*wide), words)
    bias = build.add(build.and_(build.lshr(bits, words(16)), words(1)), words(0x7FFF))
    return build.trunc(build.lshr(build.add(bits, bias), words(16)), a.type)
