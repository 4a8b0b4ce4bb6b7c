"""Named NumPy arrays, and the form in which they are compared."""

import numpy as np

Tensors = dict[str, np.ndarray]
#: By "param" or a slot's name, and then the tensor's name.
Values = dict[tuple[str, str], np.ndarray]


def wide(array: np.ndarray) -> np.ndarray:
    """Flat float64 reals, which hold every supported dtype exactly."""
    if array.dtype.kind == "c":
        return array.astype(np.complex128, order="C").reshape(-1).view(np.float64)
    return array.astype(np.float64, order="C").reshape(-1)


def same(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Where two arrays of reals are identical: `==`, with any NaN equal to any NaN."""
    return (a == b) | (np.isnan(a) & np.isnan(b))
