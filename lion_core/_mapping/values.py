"""Comparing weights that may have been cast on their way from one model to another."""

from typing import NamedTuple

import numpy as np

from .._dtypes import HALF, cast, to_numpy

_SAMPLE = 256


class Summary(NamedTuple):
    """What is kept of a tensor while the others are read.

    Attributes:
        precision: The narrowest dtype that holds its values.
        ends: Its first and last element, which no layout moves.
        constant: Whether all elements are equal, so that they show no layout.
    """

    shape: tuple[int, ...]
    size: int
    precision: str
    ends: tuple[complex, complex]
    constant: bool

    @property
    def end_values(self) -> np.ndarray:
        values = np.array(self.ends)
        return values if self.precision.startswith("complex") else values.real


def summarise(array: np.ndarray) -> Summary:
    if not array.size:
        return Summary(array.shape, 0, array.dtype.name, (0, 0), True)
    first, last = array.flat[0], array.flat[-1]
    constant = bool(first == last and (array == first).all())
    precision = array.dtype.name if constant else _precision(array)
    return Summary(array.shape, array.size, precision, (complex(first), complex(last)), constant)


def casts_between(a: Summary, b: Summary) -> tuple[str, ...]:
    """The dtypes to round both tensors to before comparing them. Agreeing in one is enough."""
    if a.precision.startswith("complex") != b.precision.startswith("complex"):
        return ()
    sizes = {name: to_numpy(name).itemsize for name in (a.precision, b.precision)}
    return tuple(name for name, size in sizes.items() if size == min(sizes.values()))


def equal_in(dtype: str, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Which elements are equal once rounded to the dtype, with NaN equal to NaN."""
    a, b = cast(a, dtype), cast(b, dtype)
    with np.errstate(invalid="ignore"):
        return (a == b) | ((a != a) & (b != b))


def ends_agree(ends: np.ndarray, other: tuple[complex, complex]) -> np.ndarray:
    """Which rows of `ends` a cast could have made of the `other`, or the reverse."""
    with np.errstate(invalid="ignore"):
        close = np.isclose(ends, other, rtol=2.0**-7, atol=2.0**-24, equal_nan=True)
    return close[:, 0] & close[:, 1]


def _precision(array: np.ndarray) -> str:
    own = array.dtype.name
    narrower = {"float64": (*HALF, "float32"), "float32": HALF, "complex128": ("complex64",)}
    sample = array.flat[:: max(1, array.size // _SAMPLE)]
    for dtype in narrower.get(own, ()):
        if all(equal_in(own, cast(part, dtype), part).all() for part in (sample, array)):
            return dtype
    return own
