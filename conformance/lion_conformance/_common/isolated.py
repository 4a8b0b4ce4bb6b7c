"""A process of its own, for frameworks that clash in one, and for code that may end it."""

import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any


@contextmanager
def isolated(timeout: float | None = None) -> Iterator[Callable[..., Any]]:
    """Yields `call(function, *args)`, which raises ChildProcessError if the process is lost."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pid = pool.submit(_follow_parent).result()
        (process,) = (child for child in multiprocessing.active_children() if child.pid == pid)

        def call(function: Callable[..., Any], *args: Any) -> Any:
            try:
                return pool.submit(function, *args).result(timeout)
            except TimeoutError:
                event = f"gave no result for {timeout:g} s, and was stopped"
            except SystemExit as error:
                event = f"ended with exit status {error.code}"
            except BrokenExecutor:
                pool.shutdown()
                event = f"ended with exit status {process.exitcode}"
            raise ChildProcessError(event)

        try:
            yield call
        finally:
            process.kill()  # It may hang, and what it would run at exit is not wanted.


def _follow_parent() -> int:
    """A pool's process would wait for ever for a parent that was killed."""

    def end() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=end, daemon=True).start()
    return os.getpid()
