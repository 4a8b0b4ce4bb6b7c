"""Calling a worker on several threads at once: those of a framework's OpenMP, or our own."""

import _thread
import contextlib
import os
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from queue import SimpleQueue
from typing import Any, NamedTuple

from .compiler import Compiled

LEAST_PER_THREAD = 2**17  # Below this, waking a thread costs more than it saves.


class Threads(NamedTuple):
    """How many there may be, and whose they are.

    Attributes:
        openmp: `GOMP_parallel`. After each of a framework's operations its OpenMP threads spin
            for milliseconds, and ours would have to share the cores with them.
    """

    most: int
    openmp: Callable[[int, int, int, int], None] | None = None

    def run(self, worker: Compiled, argument: int, elements: int) -> None:
        """Each thread calls the worker, which must claim its tasks: some may not come."""
        useful = min(self.most, elements // LEAST_PER_THREAD)
        if useful < 2:
            worker.call(argument)
        elif self.openmp:  # All of them, since libgomp ends those that a smaller team leaves out.
            self.openmp(worker.address, argument, self.most, 0)
        else:
            in_parallel(partial(worker.call, argument), useful)


def in_parallel(work: Callable[[], None], threads: int) -> None:
    """With threads of our own, which a forked process can have too. None works after the end."""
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
