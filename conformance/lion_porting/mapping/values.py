"""Comparing weights that may have been cast on their way from one model to another."""

import hashlib
from collections import Counter
from collections.abc import Callable, Mapping
from itertools import chain
from typing import NamedTuple

import numpy as np

from lion_core._util.dtypes import HALF, SUPPORTED, cast, to_numpy
from lion_core._util.progress import progress
from lion_core._util.tiles import tiles

_SAMPLE = 256
_CHUNK = 2**16
_ODD = np.uint64(0x9E3779B97F4A7C15)


class Summary(NamedTuple):
    """What is kept of a tensor while the others are read.

    Attributes:
        precision: The narrowest dtype that holds its values.
        landmarks: Its first and last element, which only a flip moves. For a convolution's kernel
            also its corners, which flips and whole axes only exchange.
        constant: Whether all elements are equal, so that they show no layout.
        digest: Within one model, equal just for tensors with the same shape, dtype and values.
    """

    shape: tuple[int, ...]
    size: int
    precision: str
    landmarks: tuple[np.ndarray, ...]
    constant: bool
    digest: bytes


def summaries(weights: Mapping[str, np.ndarray]) -> dict[str, Summary]:
    """Only tensors that a sample does not tell apart are read whole."""
    found = {name: summarise(weights[name]) for name in progress(weights, "reading weights")}
    counts = Counter(about.digest for about in found.values())
    for name, about in found.items():
        if counts[about.digest] > 1 and not about.constant:
            found[name] = about._replace(digest=_digest(weights[name], about.digest))
    return found


def summarise(array: np.ndarray) -> Summary:
    sample = array.flat[:: max(1, array.size // _SAMPLE)]
    landmarks = [array.flat[[0, -1]] if array.size else sample]
    if array.size and may_flip(array.shape):
        landmarks.append(
            array[tuple(slice(None, None, max(1, n - 1)) for n in array.shape)].flatten()
        )
    constant = not array.size or _everywhere(sample, array, lambda x: x == sample[0])
    precision = array.dtype.name if constant else _precision(sample, array)
    digest = _digest(sample, repr((array.shape, array.dtype, constant)).encode())
    return Summary(array.shape, array.size, precision, tuple(landmarks), constant, digest)


def may_flip(shape: tuple[int, ...]) -> bool:
    """Whether it could be a convolution's kernel."""
    return 2 < len(shape) <= 5


def _digest(array: np.ndarray, start: bytes) -> bytes:
    digest = hashlib.sha256(start)
    for tile in tiles(array.shape, square=False):
        with np.errstate(invalid="ignore"):  # Adding 0 turns -0 into 0.
            digest.update((array[tile].reshape(-1) + array.dtype.type(0)).view(np.uint8).data)
    return digest.digest()


def _everywhere(sample: np.ndarray, array: np.ndarray, holds: Callable[..., np.ndarray]) -> bool:
    parts = (array[tile] for tile in tiles(array.shape, square=False))
    return bool(holds(sample).all()) and all(holds(part).all() for part in parts)


def casts_between(a: str, b: str) -> tuple[str, ...]:
    """The dtypes in which to compare tensors of these precisions. Agreeing in one is enough."""
    if a.startswith("complex") != b.startswith("complex"):
        return ()
    if a not in SUPPORTED or b not in SUPPORTED:
        return (a if a == b else "float64",)
    sizes = {name: to_numpy(name).itemsize for name in (a, b)}
    return tuple(name for name, size in sizes.items() if size == min(sizes.values()))


def equal_in(dtype: str, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Which elements are equal once rounded to the dtype, with NaN equal to NaN."""
    a, b = cast(a, dtype), cast(b, dtype)
    with np.errstate(invalid="ignore"):
        return (a == b) | ((a != a) & (b != b))


def all_equal(dtype: str, a: np.ndarray, b: np.ndarray) -> bool:
    """Of arrays of one shape. A sample comes first, since most comparisons fail."""
    sparse = tuple(slice(None, None, max(1, n // 8)) for n in a.shape)
    parts = chain([sparse], tiles(a.shape, square=a.strides != b.strides))
    with np.errstate(invalid="ignore"):
        return all(
            (a.dtype == b.dtype and (a[x] == b[x]).all()) or equal_in(dtype, a[x], b[x]).all()
            for x in parts
        )


def fingerprint(array: np.ndarray, dtype: str) -> int:
    """A hash of the elements in any order. Tensors that are `equal_in` the dtype share it."""
    flat, total = array.reshape(-1), 0
    for start in range(0, flat.size, _CHUNK):
        with np.errstate(invalid="ignore"):
            part = cast(flat[start : start + _CHUNK], dtype)
            wide = (
                part.astype(np.complex128 if part.dtype.kind == "c" else np.float64) + 0
            )  # No -0.
        wide[np.isnan(wide)] = np.nan
        bits = wide.view(np.uint64)
        for _ in range(2):  # Unmixed, all tensors with one sum would collide.
            bits ^= bits >> np.uint64(32)
            bits *= _ODD
        total += int(bits.sum())
    return total % 2**64


def _precision(sample: np.ndarray, array: np.ndarray) -> str:
    own = array.dtype.name
    narrower = {"float64": (*HALF, "float32"), "float32": HALF, "complex128": ("complex64",)}
    for dtype in narrower.get(own, ()):
        if _everywhere(sample, array, lambda x, to=dtype: equal_in(own, cast(x, to), x)):
            return dtype
    return own
