"""Arrays that stay where they are, in a file or a framework, until they are needed."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .lists import listed


class Lazy(Mapping[str, np.ndarray]):
    """Arrays by name, each read anew when it is asked for, so that few are in memory at once."""

    def __init__(self, readers: Mapping[str, Callable[[], np.ndarray]]) -> None:
        self._readers = readers

    def __getitem__(self, name: str) -> np.ndarray:
        return self._readers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)

    def __repr__(self) -> str:
        return f"<arrays by name: {listed(list(self))}>"


@dataclass(frozen=True, eq=False)
class Stored:
    """One array whose shape and dtype are known without reading it. `np.asarray` reads it."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.read(), dtype)
