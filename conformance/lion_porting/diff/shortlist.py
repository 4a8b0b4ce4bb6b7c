"""The few tensors that may resemble a given one, so that not every pair is compared in full."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, TypeVar

import numpy as np

T = TypeVar("T")

_SAMPLE = 64
_LENGTH = 8


class Shortlist(Generic[T]):
    """Candidates, each known by a `sample` of its elements."""

    def __init__(self, candidates: Sequence[T], samples: Iterable[np.ndarray]) -> None:
        self._candidates, self._samples = candidates, np.array(list(samples))
        self._squares = np.square(self._samples).sum(axis=-1)

    def nearest(self, wanted: np.ndarray) -> Iterator[T]:
        """Those whose samples are nearest to this one."""
        if self._candidates:
            distances = self._squares - 2 * (self._samples @ wanted)
            places = np.argpartition(distances, min(_LENGTH, len(distances)) - 1)[:_LENGTH]
            yield from (self._candidates[at] for at in places)


def sample(*arrays: np.ndarray) -> np.ndarray:
    """Evenly spaced elements of each array. What is not finite counts as 0."""
    rows = np.zeros((len(arrays), _SAMPLE))
    for row, array in zip(rows, arrays, strict=True):
        if array.size:
            row[:] = array.flat[np.arange(_SAMPLE) * array.size // _SAMPLE].real
    return np.where(np.isfinite(rows), rows.clip(-1e100, 1e100), 0).reshape(-1)
