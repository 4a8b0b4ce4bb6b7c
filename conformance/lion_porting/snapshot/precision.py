"""Storing an array in another dtype."""

import numpy as np

from lion_core._util.dtypes import COMPLEX, SUPPORTED, cast, to_numpy
from lion_core._util.tiles import tiles

_ALIGNMENT = 64


def loses_precision(old: str, new: str) -> bool:
    return old != new and to_numpy(new).itemsize <= to_numpy(old).itemsize


def check_range(what: str, array: np.ndarray, dtype: str) -> bool:
    """Refuse values that the dtype cannot hold. Returns whether it makes any of them 0."""
    if (array.dtype.name in COMPLEX) != (dtype in COMPLEX):
        raise TypeError(f"{what} has dtype {array.dtype.name}, which cannot become {dtype}")
    if dtype == "int8":  # It has the range of float32, and keeps a second moment from 0.
        dtype = "float32"
    rounded = cast(array, dtype)
    with np.errstate(invalid="ignore"):
        if (np.isinf(rounded) & np.isfinite(array)).any():
            raise ValueError(f"{what} has values beyond the range of {dtype}")
        return bool(((rounded == 0) & (array != 0)).any())


def check_values(what: str, array: np.ndarray, dtype: str) -> None:
    """As `check_range`, for a model's tensor of any dtype. Whole numbers must stay as they are."""
    if array.dtype.name == dtype:
        return
    if dtype in SUPPORTED:
        check_range(what, array, dtype)
    elif not np.array_equal(cast(cast(array, dtype), array.dtype.name), array):
        raise ValueError(f"{what} has values of {array.dtype.name} that {dtype} cannot hold")


def own_copy(array: np.ndarray, dtype: str) -> np.ndarray:
    """In C order. A framework may adopt its memory and write to it, which XLA needs aligned for."""
    size = array.size * to_numpy(dtype).itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    copy = memory[start : start + size].view(to_numpy(dtype)).reshape(array.shape)
    if array.flags.c_contiguous and array.dtype == copy.dtype:
        copy[...] = array
        return copy
    for tile in tiles(array.shape, square=not array.flags.c_contiguous):
        copy[tile] = cast(array[tile], dtype)
    return copy
