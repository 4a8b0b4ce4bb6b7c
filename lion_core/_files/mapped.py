"""Files that are mapped into memory, and letting go of one that is to be replaced or removed."""

import json
import math
import mmap
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from .._util.dtypes import to_numpy
from .streaming import DTYPES

_DTYPES = {spelled: name for name, spelled in DTYPES.items()}
#: In bytes. A smaller file is as quickly copied.
_LEAST_VIEWED = 2**18
#: Reading one byte may map this many around it.
_MAPPED_AT_ONCE = 2**21


class Mapped:
    """The tensors of a safetensors file, which stay readable whatever `displace` does to it."""

    def __init__(self, path: Path, viewed: bool = False) -> None:
        """Only one that is to be `viewed` keeps a file descriptor."""
        self._identity = path.stat()
        self._file = safe_open(path, framework="numpy")
        self._copies: dict[str, np.ndarray] = {}
        self.names: list[str] = self._file.keys()
        self._pages: mmap.mmap | None = None
        if viewed and self._identity.st_size > _LEAST_VIEWED:
            with path.open("rb") as file:
                if os.path.samestat(os.fstat(file.fileno()), self._identity):
                    self._pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                    self._start = 8 + int.from_bytes(file.read(8), "little")
                    self._entries = json.loads(file.read(self._start - 8))
        _OPEN.add(self)

    def read(self, name: str) -> np.ndarray:
        """A new array each time."""
        return self._copies[name].copy() if name in self._copies else self._file.get_tensor(name)

    def view(self, name: str) -> np.ndarray:
        """Maybe the file's own pages, read-only. They leave this process's memory when it does."""
        entry = self._pages and self._entries[name]
        if not self._pages or not entry or entry["dtype"] not in _DTYPES or 0 in entry["shape"]:
            return self.read(name)
        start, end = (self._start + at for at in entry["data_offsets"])
        dtype = to_numpy(_DTYPES[entry["dtype"]])
        flat = np.frombuffer(self._pages, dtype, math.prod(entry["shape"]), start)
        weakref.finalize(flat, _release, self._pages, start, end).atexit = False
        return flat.reshape(entry["shape"])

    def _let_go(self) -> None:
        self._pages = None
        for name in self.names:
            with suppress(AttributeError, SafetensorError):  # `read` could not return it either.
                self._copies[name] = self._file.get_tensor(name)
        self._file.__exit__(None, None, None)
        _OPEN.discard(self)


def _release(pages: mmap.mmap, start: int, end: int) -> None:
    if hasattr(mmap, "MADV_DONTNEED"):
        start, end = start - start % _MAPPED_AT_ONCE, end + -end % _MAPPED_AT_ONCE
        pages.madvise(mmap.MADV_DONTNEED, start, end - start)


_OPEN: weakref.WeakSet[Mapped] = weakref.WeakSet()


def displace(path: Path, action: Callable[[], object]) -> None:
    """Run an `action` that replaces or removes the file.

    Windows refuses while the file is mapped. Then this process's readers take it into memory.
    """
    try:
        action()
    except PermissionError:
        readers = [x for x in _OPEN if path.exists() and os.path.samestat(x._identity, path.stat())]
        if not readers:
            raise
        for reader in readers:
            reader._let_go()
        action()


def remove(path: Path) -> None:
    displace(path, lambda: path.unlink(missing_ok=True))
