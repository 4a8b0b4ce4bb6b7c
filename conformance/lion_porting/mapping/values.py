"""Comparing weights that may have been cast on their way from one model to another."""

import hashlib
from typing import NamedTuple

import numpy as np

from lion_core._ir.dtypes import HALF, cast, to_numpy

_SAMPLE = 256
_CHUNK = 2**16
_ODD = np.uint64(0x9E3779B97F4A7C15)


class Summary(NamedTuple):
    """What is kept of a tensor while the others are read.

    Attributes:
        precision: The narrowest dtype that holds its values.
        ends: Its first and last element, which no layout moves.
        constant: Whether all elements are equal, so that they show no layout.
        digest: Equal for tensors with the same shape, dtype and values.
    """

    shape: tuple[int, ...]
    size: int
    precision: str
    ends: tuple[complex, complex]
    constant: bool
    digest: bytes

    @property
    def end_values(self) -> np.ndarray:
        values = np.array(self.ends)
        return values if self.precision.startswith("complex") else values.real


def summarise(array: np.ndarray) -> Summary:
    digest = hashlib.sha256(repr((array.shape, array.dtype)).encode())
    with np.errstate(invalid="ignore"):  # Adding 0 turns -0 into 0.
        digest.update((array.reshape(-1) + array.dtype.type(0)).view(np.uint8).data)
    if not array.size:
        return Summary(array.shape, 0, array.dtype.name, (0, 0), True, digest.digest())
    first, last = array.flat[0], array.flat[-1]
    constant = bool(first == last and (array == first).all())
    precision = array.dtype.name if constant else _precision(array)
    ends = complex(first), complex(last)
    return Summary(array.shape, array.size, precision, ends, constant, digest.digest())


def casts_between(a: str, b: str) -> tuple[str, ...]:
    """The dtypes in which to compare tensors of these precisions. Agreeing in one is enough."""
    if a.startswith("complex") != b.startswith("complex"):
        return ()
    sizes = {name: to_numpy(name).itemsize for name in (a, b)}
    return tuple(name for name, size in sizes.items() if size == min(sizes.values()))


def equal_in(dtype: str, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Which elements are equal once rounded to the dtype, with NaN equal to NaN."""
    a, b = cast(a, dtype), cast(b, dtype)
    with np.errstate(invalid="ignore"):
        return (a == b) | ((a != a) & (b != b))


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


def _precision(array: np.ndarray) -> str:
    own = array.dtype.name
    narrower = {"float64": (*HALF, "float32"), "float32": HALF, "complex128": ("complex64",)}
    sample = array.flat[:: max(1, array.size // _SAMPLE)]
    for dtype in narrower.get(own, ()):
        if all(equal_in(own, cast(part, dtype), part).all() for part in (sample, array)):
            return dtype
    return own
