"""A schedule for given tensors: which go together, the sizes of its loops, and where arrays lie."""

import heapq
from bisect import insort
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._ir.graph import Extent, Shape, sized
from .._ir.ops import BLOCK
from .._util.dtypes import to_numpy
from .kernel import SCALAR, Call, KernelSchedule, Loop

#: The buffers that several arrays share. `SUMS` starts as zeros, and `SCALARS` holds the outputs of
#: `Program.scalars` in their order.
SUMS, WORKSPACE, SCALARS, EXTENTS = "_sums", "_workspace", "_scalars", "_extents"

_ALIGNMENT = 64
_SUMS_PER_WAVE, _SUMS_PER_ELEMENT = 2**23, 8
#: Off a CPU, products take tensors with so many more elements at once, to save launches.
_LONGER_WAVES = 32


class Shard(NamedTuple):
    """What a rank holds of a parameter of that `shape`: so many elements from these starts."""

    shape: Shape
    sizes: Shape
    starts: Shape

    @classmethod
    def whole(cls, shape: Shape) -> "Shard":
        return cls(shape, shape, (0,) * len(shape))


class Layout:
    """The arrays of a schedule that runs on these tensors at once. It has a row for each.

    Attributes:
        sizes: The bytes of each buffer that a backend must make.
        extents: What the buffer `EXTENTS` holds.
    """

    def __init__(
        self,
        schedule: KernelSchedule,
        shards: Sequence[Shard],
        apart: Container[str] = (),
        scalars: Sequence[int] = (),
    ) -> None:
        """The arrays that are `apart` get a buffer of their own name.

        Where tensors differ in their `scalars`, that has the byte at which each one's begin.
        """
        self._scalars = np.array(scalars or 0)
        self.schedule, self.shards, self.count = schedule, shards, len(shards)
        self._whole, self._local, self._starts = np.array(shards, np.int64).transpose(1, 0, 2)
        self.sizes = {SUMS: 0, WORKSPACE: 0}
        self._homes: dict[str, tuple[str, int]] = {}
        self._place(apart)
        self.extents = np.array([self.lengths(name) for name in schedule.extents], np.int64)

    def lengths(self, name: str) -> np.ndarray:
        array = self.schedule.arrays[name]
        return self._product(array.length, array.is_local)

    def buffer(self, name: str) -> str:
        """Where an array lies. Of an operand, each tensor has its own."""
        return self._homes.get(name, (name, 0))[0]

    def offsets(self, name: str) -> np.ndarray:
        """The byte of its buffer at which each tensor's array begins."""
        array, (_, start) = self.schedule.arrays[name], self._homes.get(name, (name, 0))
        if self.buffer(name) == SCALARS:
            return np.full(self.count, start) + self._scalars
        if array.role == "operand" or array.is_shared:
            return np.full(self.count, start)
        lengths = np.ones(self.count, np.int64) if array.role == "extent" else self.lengths(name)
        return start + (np.cumsum(lengths) - lengths) * to_numpy(array.dtype).itemsize

    def span(self, name: str) -> slice:
        """The bytes of its buffer that have an array for all tensors."""
        start = self._homes[name][1]
        return slice(start, start + self._bytes(name))

    def loop_sizes(self, loop: Loop, whole: bool = False) -> np.ndarray:
        return np.stack([self._product(n, loop.is_local and not whole) for n in loop.sizes], 1)

    def box(self, loop: Loop) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each axis's whole length, that of this rank's part, and where the part begins."""
        starts = np.zeros((self.count, len(loop.sizes)), np.int64)
        for at, size in enumerate(loop.sizes if loop.is_local else ()):
            for axis in size.axes:
                starts[:, at] = starts[:, at] * self._whole[:, axis] + self._starts[:, axis]
        return self.loop_sizes(loop, whole=True), self.loop_sizes(loop), starts

    def arguments(self, loop: Loop) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each array and tensor, the byte at which the loop starts, and each axis's stride."""
        whole, local, starts = self.box(loop)
        for (_, spans), name in zip(loop.kernel.spans, loop.arrays, strict=True):
            array = self.schedule.arrays[name]
            sizes = np.where(spans, local if array.is_local else whole, 1)
            strides = np.ones_like(sizes)
            strides[:, :-1] = np.cumprod(sizes[:, :0:-1], 1)[:, ::-1]
            strides *= spans
            offsets = (starts * strides).sum(1) * (not array.is_local)
            width = to_numpy(array.dtype).itemsize
            yield self.offsets(name) + offsets * width, strides * width

    def _product(self, extent: Extent, is_local: bool) -> np.ndarray:
        sizes = self._local if is_local else self._whole
        return extent.factor * sizes[:, list(extent.axes)].prod(1) // extent.divisor

    def _bytes(self, name: str) -> int:
        array = self.schedule.arrays[name]
        length = 1 if array.is_shared else int(self.lengths(name).sum())
        return length * to_numpy(array.dtype).itemsize

    def _place(self, apart: Container[str]) -> None:
        """Temporaries, the largest first, go to the lowest gap that is free while they live."""
        steps, arrays = self.schedule.steps, self.schedule.arrays
        for at, name in enumerate(self.schedule.extents):
            self._homes[name] = EXTENTS, 8 * self.count * at
        last = {name: at for at, step in enumerate(steps) for name in step.arrays}
        first: dict[str, int] = {}
        for at, name in ((at, name) for at, step in enumerate(steps) for name in step.arrays):
            role = arrays[name].role
            if role == "scalar" and name.startswith(SCALAR):
                self._homes[name] = SCALARS, int(name.removeprefix(SCALAR)) * self._bytes(name)
            if name in self._homes or role not in ("sum", "temporary"):
                continue
            if name in apart:
                buffer, start = name, 0
            elif role == "sum" or not arrays[name].length.axes:
                buffer, start = SUMS, self.sizes[SUMS]
            else:
                first.setdefault(name, at)
                continue
            self._take(name, buffer, start)
        taken: list[tuple[int, int, str]] = []
        for name in sorted(first, key=self._bytes, reverse=True):
            start, size = 0, self._bytes(name)
            for begin, end, other in taken:
                if (
                    first[other] <= last[name]
                    and first[name] <= last[other]
                    and begin < start + size
                ):
                    start = max(start, end)
            insort(taken, (start, self._take(name, WORKSPACE, start), name))

    def _take(self, name: str, buffer: str, start: int) -> int:
        """Returns where the next array may begin."""
        end = start + (size := self._bytes(name)) + -size % _ALIGNMENT
        self._homes[name], self.sizes[buffer] = (buffer, start), max(self.sizes.get(buffer, 0), end)
        return end


def waves(schedule: KernelSchedule, shapes: Sequence[Shape], by_elements: bool) -> list[slice]:
    """Runs of tensors to take at once, so that their temporaries stay small.

    If `by_elements`, the tensors are to stay in a cache too, or must be copied. A library takes
    tensors of one shape. Ranks get the same waves, whatever their `Target`.
    """
    arrays = schedule.arrays.values()
    has_calls = any(isinstance(step, Call) for step in schedule.steps)
    has_codes = schedule.rank and any(x.dtype == "int8" for x in arrays)
    held = [x.length for x in arrays if x.role == "sum" and x.length.axes]
    if by_elements or has_calls or has_codes:
        held.append(Extent(tuple(range(schedule.rank or 1)), _SUMS_PER_ELEMENT))
    limit = _SUMS_PER_WAVE * (_LONGER_WAVES if has_calls and not by_elements else 1)
    starts, total = [], 0
    for at, shape in enumerate(shapes):
        size = sum(sized(length, shape) for length in held)
        total += size
        if not at or total > limit or (has_calls and shape != shapes[at - 1]):
            starts.append(at)
            total = size
    return [slice(*pair) for pair in zip(starts, [*starts[1:], len(shapes)], strict=True)]


def owners(costs: Sequence[int], ranks: int) -> list[int]:
    """A rank for each piece of work: the costliest first, each to the rank that has least."""
    loads, chosen = [(0, rank) for rank in range(ranks)], [0] * len(costs)
    for at in sorted(range(len(costs)), key=lambda at: -costs[at]):
        load, chosen[at] = loads[0]
        heapq.heapreplace(loads, (load + costs[at], chosen[at]))
    return chosen


def chunks(sizes: Any, limit: Any) -> np.ndarray:
    """Rows of (tensor, start, stop) that cover each element once, with `limit` in a row.

    What is left over gets a row of its own unless it is shorter than a block. So a limit of whole
    blocks splits none. Each tensor may have its own limit.
    """
    lengths = np.array(sizes, np.int64)
    limit = np.broadcast_to(limit, lengths.shape)
    counts = np.maximum((lengths + np.maximum(limit - BLOCK, 0)) // limit, lengths > 0)
    tensor = np.repeat(np.arange(len(lengths), dtype=np.int64), counts)
    number = np.arange(len(tensor)) - (np.cumsum(counts) - counts)[tensor]
    start, is_last = number * limit[tensor], number == counts[tensor] - 1
    return np.stack([tensor, start, np.where(is_last, lengths[tensor], start + limit[tensor])], 1)
