"""Running a compiled pass over many tensors, on several threads."""

import contextlib
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np

from .._layout import Layout, chunks
from .._passes import Pass
from . import loop
from .compiler import Kernel, compiled

#: By operand, where each tensor's first element is.
Addresses = Mapping[str, np.ndarray]
#: By name, with an int64 for each tensor.
Totals = dict[str, np.ndarray]

_CHUNK = 2**16
_LEAST_PER_THREAD = 2**17  # Below this, waking a thread costs more than it saves.


def kernel_for(sweep: Pass) -> Kernel:
    return compiled(loop.emit, sweep)


class Launcher:
    """Runs passes over contiguous tensors of the given sizes."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self._tensors = len(sizes)
        self._useful_threads = sum(sizes) // _LEAST_PER_THREAD
        self._chunks = chunks(sizes, _CHUNK)

    def run(
        self,
        sweep: Pass,
        addresses: Addresses,
        inputs: Mapping[str, Any],
        threads: int,
        only: np.ndarray | None = None,
    ) -> Totals:
        """Run one pass over all tensors, or `only` those of a mask.

        `inputs` holds the scalars and the earlier totals.
        """
        kernel, layout = kernel_for(sweep), Layout.of(sweep)
        table = np.zeros((self._tensors, len(layout.columns)), np.int64)
        for column, name in enumerate(layout.operands + layout.earlier):
            table[:, column] = addresses[name] if name in layout.operands else inputs[name]
        scalars = np.array([inputs[name] for name in layout.scalars], np.float64)
        rows = self._chunks if only is None else self._chunks[only[self._chunks[:, 0]]]
        queue = np.concatenate([np.array([0, len(rows)], np.int64), rows.ravel()])

        def work() -> None:
            arrays = (table, scalars, queue, np.empty(loop.scratch_bytes(sweep), np.uint8))
            kernel(*(array.ctypes.data for array in arrays))

        _in_parallel(work, min(threads, self._useful_threads))
        return {name: table[:, layout.columns.index(name)] for name in layout.totals}


def _in_parallel(work: Callable[[], None], threads: int) -> None:
    """With threads of our own, as OpenMP's would not survive a fork. None works after the end."""
    ended = False

    def assist(lock: Any) -> None:
        with lock:
            if not ended:
                work()

    locks = [threading.Lock() for _ in range(threads - 1)]
    try:
        with contextlib.suppress(RuntimeError):  # No new threads, as at exit: work alone.
            for lock in locks:
                _pool(os.getpid()).submit(assist, lock)
        work()
    finally:
        ended = True
        for lock in locks:
            with lock:
                pass


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """A forked child has none of its parent's threads, so each process has its own pool."""
    return ThreadPoolExecutor(max_workers=os.cpu_count(), thread_name_prefix="lion-suite")
