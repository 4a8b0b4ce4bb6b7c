"""Running a compiled pass over many tensors, on several threads."""

import _thread
import contextlib
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from queue import SimpleQueue
from typing import Any

import numpy as np

from ..._compile.layout import Layout, chunks
from ..._compile.passes import Pass
from ..._ir.dtypes import FORMATS
from . import loop
from .compiler import Kernel, compiled

#: By operand, where each tensor's first element is.
Addresses = Mapping[str, np.ndarray]
#: By name, with an int64 for each tensor.
Totals = dict[str, np.ndarray]

_SHORT_CHUNK, _LONG_CHUNK, _ENOUGH_CHUNKS = 2**16, 2**18, 128
LEAST_PER_THREAD = 2**17  # Below this, waking a thread costs more than it saves.


def kernel_for(sweep: Pass) -> Kernel:
    return compiled(loop.emit, sweep)


def chunks_of(sizes: Sequence[int]) -> np.ndarray:
    """Memory streams faster in long ones, but threads need enough of them to end together."""
    is_large = sum(sizes) >= _ENOUGH_CHUNKS * _LONG_CHUNK
    return chunks(sizes, _LONG_CHUNK if is_large else _SHORT_CHUNK)


class Launcher:
    """Runs passes over contiguous tensors of the given sizes."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self._tensors = len(sizes)
        self._useful_threads = sum(sizes) // LEAST_PER_THREAD
        self._chunks = chunks_of(sizes)

    def run(
        self,
        sweep: Pass,
        addresses: Addresses,
        inputs: Mapping[str, Any],
        threads: int,
        only: np.ndarray | None = None,
    ) -> Totals:
        """Run one pass over all tensors, or `only` those of a mask.

        `inputs` holds the scalars, and for each tensor the earlier totals and scalar slots.
        """
        kernel, layout = kernel_for(sweep), Layout.of(sweep)
        table = np.zeros((self._tensors, len(layout.columns)), np.int64)
        for column, name in enumerate(layout.operands + layout.earlier):
            cells = addresses[name] if name in layout.operands else inputs[name]
            is_float = sweep.setup.inputs.get(name) in FORMATS
            table[:, column] = np.asarray(cells, np.float64).view(np.int64) if is_float else cells
        scalars = np.array([inputs[name] for name in layout.scalars], np.float64)
        rows = self._chunks if only is None else self._chunks[only[self._chunks[:, 0]]]
        queue = np.concatenate([np.array([0, len(rows)], np.int64), rows.ravel()])

        def work() -> None:
            arrays = (table, scalars, queue, np.empty(loop.scratch_bytes(sweep), np.uint8))
            kernel(*(array.ctypes.data for array in arrays))

        in_parallel(work, min(threads, self._useful_threads))
        return {name: table[:, layout.columns.index(name)] for name in layout.totals}


def in_parallel(work: Callable[[], None], threads: int) -> None:
    """With threads of our own, as OpenMP's would not survive a fork. None works after the end."""
    locks = [threading.RLock() for _ in range(threads - 1)]

    def assist(lock: Any) -> None:
        if lock.acquire(blocking=False):
            try:
                work()
            finally:
                lock.release()

    def end() -> None:
        for lock in locks:
            lock.acquire()  # For good, so a thread that comes late does nothing.

    try:
        if locks:
            _pool(os.getpid()).start([partial(assist, lock) for lock in locks])
        work()
        end()
    except BaseException:
        while True:  # The caller may free the tensors next, so no interrupt cuts this short.
            with contextlib.suppress(BaseException):
                end()
                break
        raise


class _Pool:
    """Threads that wait for jobs.

    An interrupt can leave the locks of `ThreadPoolExecutor` and `Thread.start` held, since Python
    code takes them. Here, starting a thread and handing it a job are single calls into C.
    """

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._threads = 0

    def start(self, jobs: Sequence[Callable[[], None]]) -> None:
        """Start as many of the jobs as there can be threads."""
        with contextlib.suppress(RuntimeError):  # No new threads, as at exit.
            while self._threads < len(jobs):
                _thread.start_new_thread(self._serve, ())
                self._threads += 1
        for job in jobs[: self._threads]:
            self._jobs.put(job)

    def _serve(self) -> None:
        while True:
            with contextlib.suppress(MemoryError):  # The other threads take this one's share.
                self._jobs.get()()


@cache
def _pool(process: int) -> _Pool:
    """A forked child has none of its parent's threads, so each process has its own pool."""
    return _Pool()
