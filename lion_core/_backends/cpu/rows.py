"""An elementwise loop in place, on the rows that a sparse gradient has."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from ..._compile.kernel import Kernel
from ..._compile.layout import Layout
from ..._ir.graph import Function, Level
from ..._ir.half import nearest
from ..._ir.value import symbol
from ..._util.dtypes import HALF, to_numpy, working
from . import x86
from .building import INDEX, call, counting, element, least, local_memory, prefetch, variable, word
from .compiler import compiled
from .loop import emit

_AHEAD, _FETCHED_BYTES, _CACHE_LINE = 8, 512, 64  # So many rows' starts are being fetched.


class Rows:
    """The layout's one tensor is a row. `tables` has each operand's address, but the gradient's."""

    def __init__(self, layout: Layout, height: int, tables: Mapping[str, int]) -> None:
        (loop,), (width,) = layout.schedule.loops, layout.shards[0].shape
        arrays = layout.schedule.arrays
        sizes = {name: width * to_numpy(x.dtype).itemsize for name, x in arrays.items()}
        kernels = [
            compiled(emit, x).address for x in (_addition(arrays["grad"].dtype), loop.kernel)
        ]
        places = [(tables.get(name, layout.offsets(name)[0]), sizes[name]) for name in loop.arrays]
        self._words = np.array([*kernels, width, sizes["grad"], *np.ravel(places)], np.int64)
        self._address, self._height, self._bytes = self._words.ctypes.data, height, sizes["grad"]
        self._pack, self._step = compiled(_emit_keys).call, compiled(_emit_step, loop.arrays).call

    def prepare(self, count: int, ids: int) -> Callable[[int, int], None] | None:
        """For so many int64 ids: None if one is out of range, or else the step.

        That takes the addresses of their rows and of the step's scalars.
        """
        memory, shift = np.empty(1 + count * (self._bytes // 8 + 3), np.int64), count.bit_length()
        least_key = ctypes.c_int64.from_buffer(memory.data)  # NumPy is slow to tell an address.
        self._pack(keys := ctypes.addressof(least_key), count, shift, ids, self._height)
        memory[:count].sort()
        if count and least_key.value < 0:
            return None
        return lambda *given, _=memory: self._step(keys, count, shift, self._address, *given)


def _emit_keys(
    build: Any, _: None, keys: Any, count: Any, shift: Any, ids: Any, height: Any
) -> None:
    """Each is an id above the bits of its place, so that sorting keeps the order of repeats."""
    with counting(build, INDEX(0), count, 1) as at:
        key = build.add(build.shl(row := word(build, ids, at), shift), at)
        is_within = build.icmp_unsigned("<", row, height)
        build.store(build.select(is_within, key, INDEX(-1)), element(build, keys, at))


def _emit_step(
    build: Any,
    names: Sequence[str],
    keys: Any,
    count: Any,
    shift: Any,
    words: Any,
    values: Any,
    scalars: Any,
) -> None:
    """Distinct ids replace the keys. Behind them go their gradients' addresses, and then sums."""
    add, step, width, size, *places = (word(build, words, at) for at in range(4 + 2 * len(names)))
    grads, sums = (build.add(keys, build.mul(count, INDEX(n))) for n in (8, 16))
    last, previous = variable(build, INDEX(-1)), variable(build, INDEX(-1))

    def run(kernel: Any, addresses: Sequence[Any]) -> None:
        task = local_memory(build, 8 * (2 + 2 * len(addresses)))  # Its first word is a frame too.
        pairs = (x for address in addresses for x in (INDEX(0), address))
        for at, x in enumerate([INDEX(0), width, *pairs]):
            build.store(x, element(build, task, at))
        call(build, kernel, task, task)

    def rows(at: Any) -> list[Any]:
        row, found = word(build, keys, at), []
        for name, start, stride in zip(names, places[::2], places[1::2], strict=True):
            offset = scalars if name.startswith("_") else build.mul(row, stride)
            found.append(word(build, grads, at) if name == "grad" else build.add(start, offset))
        return found

    def fetch(addresses: Sequence[Any], offset: Any) -> None:
        for start in (x for name, x in zip(names, addresses, strict=True) if name[0] != "_"):
            prefetch(build, build.inttoptr(build.add(start, offset), INDEX.as_pointer()))

    with counting(build, INDEX(0), count, 1) as at:
        row = build.lshr(key := word(build, keys, at), shift)
        given = build.add(values, build.mul(build.sub(key, build.shl(row, shift)), size))
        with build.if_else(build.icmp_signed("==", row, build.load(previous))) as (repeat, first):
            with repeat:
                total = build.add(sums, build.mul(build.load(last), size))
                run(add, [word(build, grads, build.load(last)), given, total])
                build.store(total, element(build, grads, build.load(last)))
            with first:
                build.store(build.add(build.load(last), INDEX(1)), last)
                build.store(row, element(build, keys, build.load(last)))
                build.store(given, element(build, grads, build.load(last)))
                fetch(rows(build.load(last)), INDEX(0))
        build.store(row, previous)
    stop = build.add(build.load(last), INDEX(1))
    with (
        x86.flushing(build) if x86.is_usable() else nullcontext(),
        counting(build, INDEX(0), stop, 1) as at,
    ):
        coming = rows(least(build, build.add(at, INDEX(_AHEAD)), build.load(last)))
        with counting(build, INDEX(0), least(build, size, INDEX(_FETCHED_BYTES)), _CACHE_LINE) as x:
            fetch(coming, x)
        run(step, rows(at))


def _addition(dtype: str) -> Kernel:
    """Rounded as a framework's own is, and with no flush."""
    a, b = (symbol(name, dtype, Level.ELEMENT).cast(working(dtype)) for name in "ab")
    total = nearest(a.raw("add", b), dtype).cast(dtype) if dtype in HALF else a.raw("add", b)
    spans = tuple((name, (True,)) for name in ("a", "b", "total"))
    return Kernel(Function.cut({}), Function.cut({"total": total.node}), (), spans)
