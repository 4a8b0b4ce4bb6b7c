"""A run of loops as one list of tasks, which threads claim in order without any Python."""

import ctypes
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np

from ..._compile.kernel import Call, Kernel, Loop
from ..._compile.layout import SUMS, WORKSPACE, Layout, chunks
from ..._ir.graph import Function, Level, input_node
from . import product, x86
from .building import INDEX, call, element, variable, word
from .compiler import Compiled, compiled
from .loop import emit

#: The words of a frame. From the last on, it has the addresses of buffers and tensors.
NEXT, DONE, COUNT, TASKS, CODE, ADDRESSES = range(6)
#: The words at the address `CODE`, each that of a function. From the last on, they are kernels.
WORKER, YIELD, KERNELS = range(3)
#: A buffer of zeros, for the tasks that would share a sum for each row or column.
COPIES = "_copies"

_SHORT_TASK, _LONG_TASK, _ENOUGH_TASKS = 2**16, 2**18, 128


class TaskList:
    """It compiles when it is made. To run it, hand one new frame to the `worker` on each thread.

    Attributes:
        inputs: The buffers and operands that it reads.
        created: Those that it only writes.
        overwritten: The inputs that it writes.
        copies: The bytes of `COPIES`.
        elements: Those of its largest loop.
        table: For each task, how many must be done before it, and where its words begin. Those
            follow: the place of its kernel in `code`, and what `loop.emit` reads.
        head: The start of a frame. The addresses of the `inputs` follow, and then those of the
            `created`: one for a buffer, and one for each tensor of an operand.
    """

    def __init__(self, layout: Layout, loops: Sequence[Loop | Call], threads: int) -> None:
        self._layout, self._threads = layout, threads
        self._stages: list[np.ndarray] = []
        self.kernels: dict[Any, Compiled] = {}
        self.worker, self.copies, self.elements = compiled(_emit_worker), 0, 0
        self._sort_buffers(loops)
        for loop in loops:
            self._add(loop) if isinstance(loop, Loop) else self._add_product(loop)
        counts, widths = np.array([rows.shape for rows in self._stages]).T
        needed, lengths = np.repeat(np.cumsum(counts) - counts, counts), np.repeat(widths, counts)
        index = np.column_stack([needed, 2 * len(needed) + np.cumsum(lengths) - lengths])
        self.table = np.concatenate([x.ravel() for x in (index, *self._stages)], dtype=np.int64)
        kernels = (kernel.address for kernel in self.kernels.values())
        self.code = np.array([self.worker.address, _yield(), *kernels], np.int64)
        self.head = np.array([0, 0, len(needed), self.table.ctypes.data, self.code.ctypes.data])

    def _sort_buffers(self, loops: Sequence[Loop | Call]) -> None:
        layout, read, written = self._layout, dict[str, None](), dict[str, None]()
        for loop in loops:
            if isinstance(loop, Call):
                *args, result = map(layout.buffer, loop.arrays)
                read |= {
                    x: None for x in (*args, result) if x not in written and x in (*args, WORKSPACE)
                }
                written[result] = None
                continue
            kernel, buffers = loop.kernel, {k: layout.buffer(x) for k, x in loop.names.items()}
            old = [buffers[x] for x in (*kernel.setup.inputs, *kernel.reads, *dict(kernel.sums))]
            read |= {x: None for x in old if x not in written}
            read |= {x: None for x in (SUMS, WORKSPACE) if x in buffers.values()}
            written |= {buffers[name]: None for name in kernel.body.outputs}
            if any(any(dict(kernel.spans)[name]) for name, _ in kernel.sums):
                read[COPIES] = written[COPIES] = None
        self.inputs, self.created = list(read), [name for name in written if name not in read]
        self.overwritten = [name for name in read if name in written]
        names = self.inputs + self.created
        words = [layout.count if name in layout.schedule.operands else 1 for name in names]
        self._places = dict(zip(names, accumulate(words, initial=ADDRESSES), strict=False))

    def _add(self, loop: Loop) -> None:
        """Cut each tensor along one axis. Memory streams faster in long tasks."""
        layout, kernel, sizes = self._layout, loop.kernel, self._layout.loop_sizes(loop)
        spans, volumes = dict(kernel.spans), sizes.prod(1)
        self.elements = max(self.elements, total := int(volumes.sum()))
        limit: Any = _LONG_TASK if total >= _ENOUGH_TASKS * _LONG_TASK else _SHORT_TASK
        parts = np.maximum(volumes // limit, 1)
        enough = np.minimum(parts, self._threads)
        axes = np.minimum(sizes, enough[:, None]).argmax(1)
        lengths = sizes[np.arange(layout.count), axes] * (volumes > 0)
        contended = {x: ~np.array(spans[x])[axes] for x, _ in kernel.sums if any(spans[x])}
        if kernel.rank > 1:
            parts = np.where(np.any([*contended.values()], 0), enough, parts)
            limit = np.maximum(lengths // parts, 1)
        owners, starts, stops = chunks(lengths, limit).T
        boxes, folds = sizes[owners], []
        boxes[np.arange(len(owners)), axes[owners]] = stops - starts
        columns = [starts == 0, boxes]
        for (own, name), (offsets, strides) in zip(
            loop.names.items(), layout.arguments(loop), strict=True
        ):
            places = self._places[layout.buffer(name)] + owners * (name in layout.schedule.operands)
            offsets = offsets[owners] + starts * strides[owners, axes[owners]]
            if own in contended and (is_copy := contended[own][owners] & (starts > 0)).any():
                shifts, fold = self._copies(name, dict(kernel.sums)[own], owners[is_copy])
                places[is_copy], offsets[is_copy] = self._places[COPIES], offsets[is_copy] + shifts
                folds.append(fold)
            columns += [places, offsets, strides[owners, :-1][:, np.array(spans[own][:-1], bool)]]
        for code, words in [(kernel, columns), *folds]:
            self._add_stage(emit, code, words)

    def _add_product(self, call: Call) -> None:
        places = [self._places[self._layout.buffer(name)] for name in call.arrays]
        code, words = product.tiles(self._layout, call, places)
        self.elements = max(self.elements, len(words[0]) * product.TILE_COST)
        self._add_stage(product.emit, code, words)

    def _add_stage(self, emitter: Any, code: Any, words: Sequence[np.ndarray]) -> None:
        self.kernels[code] = compiled(emitter, code)
        place = np.full(len(words[0]), KERNELS + list(self.kernels).index(code))
        self._stages.append(np.column_stack([place, *words]))

    def _copies(self, name: str, kind: str, owners: np.ndarray) -> tuple[np.ndarray, Any]:
        """The way from a sum to a copy for each of some tasks, and the tasks that add those up."""
        layout, dtype = self._layout, self._layout.schedule.arrays[name].dtype
        lengths, sums = layout.lengths(name)[owners], layout.offsets(name)[owners]
        sizes = lengths * np.dtype(dtype).itemsize
        copies = self.copies + np.cumsum(sizes) - sizes
        self.copies += 8 * int(lengths.sum())
        _, first, counts = np.unique(owners, return_index=True, return_counts=True)
        source, target = (np.full(len(first), self._places[x]) for x in (COPIES, SUMS))
        parts, total = [source, copies[first], sizes[first]], [target, sums[first]]
        words = [np.zeros_like(first), counts, lengths[first], *parts, *total]
        return copies - sums, (_folding(kind, dtype), words)


def _emit_worker(build: Any, _: None, frame: Any) -> None:
    """A thread tells how many tasks it has done only when it must wait for others, or leaves."""
    tasks, code = word(build, frame, TASKS), word(build, frame, CODE)
    done, known = variable(build, INDEX(0)), variable(build, INDEX(0))
    claim, work, wait, rest, run, leave = (build.append_basic_block() for _ in range(6))

    def tell() -> None:
        build.atomic_rmw("add", element(build, frame, DONE), build.load(done), "release")
        build.store(INDEX(0), done)

    with x86.flushing(build) if x86.is_usable() else nullcontext():
        build.branch(claim)
        build.position_at_end(claim)
        number = build.atomic_rmw("add", element(build, frame, NEXT), INDEX(1), "monotonic")
        build.cbranch(build.icmp_signed("<", number, word(build, frame, COUNT)), work, leave)

        build.position_at_end(work)
        row = build.add(tasks, build.mul(number, INDEX(16)))
        needed = word(build, row, 0)
        task = build.add(tasks, build.mul(word(build, row, 1), INDEX(8)))
        build.cbranch(build.icmp_signed("<", build.load(known), needed), wait, run)
        build.position_at_end(wait)
        tell()
        build.store(build.load_atomic(element(build, frame, DONE), "acquire", 8), known)
        build.cbranch(build.icmp_signed("<", build.load(known), needed), rest, run)
        build.position_at_end(rest)
        call(build, word(build, code, YIELD))
        build.branch(wait)

        build.position_at_end(run)
        call(build, word(build, code, word(build, task, 0)), frame, build.add(task, INDEX(8)))
        build.store(build.add(build.load(done), INDEX(1)), done)
        build.branch(claim)
        build.position_at_end(leave)
        tell()


@cache
def _folding(kind: str, dtype: str) -> Kernel:
    body = Function.cut({"_sum": input_node("_part", dtype, Level.ELEMENT)})
    spans = ("_part", (True, True)), ("_sum", (False, True))
    return Kernel(Function.cut({}), body, (("_sum", kind),), spans)


@cache
def _yield() -> Any:
    """The system's call that lets another thread run."""
    if sys.platform == "win32":
        return ctypes.cast(ctypes.windll.kernel32.SwitchToThread, ctypes.c_void_p).value
    return ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value
