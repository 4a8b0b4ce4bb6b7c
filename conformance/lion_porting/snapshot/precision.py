"""Storing a slot in another dtype."""

import numpy as np

from lion_core._ir.dtypes import COMPLEX, cast, to_numpy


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
