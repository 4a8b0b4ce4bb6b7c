"""Files that are mapped into memory, and letting go of one that is to be replaced or removed."""

import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open


class Mapped:
    """The tensors of a safetensors file, which stay readable whatever `displace` does to it."""

    def __init__(self, path: Path) -> None:
        self._identity = path.stat()
        self._file = safe_open(path, framework="numpy")
        self._copies: dict[str, np.ndarray] = {}
        self.names: list[str] = self._file.keys()
        _OPEN.add(self)

    def read(self, name: str) -> np.ndarray:
        """A new array each time."""
        return self._copies[name].copy() if name in self._copies else self._file.get_tensor(name)

    def _let_go(self) -> None:
        for name in self.names:
            with suppress(AttributeError, SafetensorError):  # `read` could not return it either.
                self._copies[name] = self._file.get_tensor(name)
        self._file.__exit__(None, None, None)
        _OPEN.discard(self)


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
