"""Named NumPy arrays, and the form in which they are compared."""

import math

import numpy as np

from lion_core._util.tiles import tiles

Tensors = dict[str, np.ndarray]
#: By "param" or a slot's name, and then the tensor's name.
Values = dict[tuple[str, str], np.ndarray]


def wide(array: np.ndarray) -> np.ndarray:
    """Flat float64 reals, which hold every supported dtype exactly."""
    if array.dtype.kind == "c":
        return array.astype(np.complex128, order="C").reshape(-1).view(np.float64)
    return array.astype(np.float64, order="C").reshape(-1)


def norm(array: np.ndarray) -> float:
    """In float64, and with little memory."""
    parts = (wide(array[tile]) for tile in tiles(array.shape, square=False))
    return math.hypot(*map(flat_norm, parts))


def flat_norm(x: np.ndarray) -> float:
    """Of flat float64 numbers, whose squares may overflow or underflow."""
    with np.errstate(all="ignore"):
        squares = float(x @ x)
        is_safe = 1e-200 < squares < np.inf or not x.any()
        return math.sqrt(squares) if is_safe else float(np.hypot.reduce(x, initial=0.0))


def same(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Where two arrays of reals are identical: `==`, with any NaN equal to any NaN."""
    return (a == b) | (np.isnan(a) & np.isnan(b))
