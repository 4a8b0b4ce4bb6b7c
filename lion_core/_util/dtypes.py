"""The dtypes that parameters may have, by name, and the precision that each is computed in."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

HALF = ("bfloat16", "float16")
COMPLEX = {"complex64": "float32", "complex128": "float64"}
SUPPORTED = (*HALF, "float32", "float64", *COMPLEX)


class Format(NamedTuple):
    """The bit layout of a working precision."""

    integer: str
    fraction_bits: int
    bias: int

    @property
    def tiny(self) -> float:
        """The smallest normal number."""
        return 2.0 ** (1 - self.bias)

    @property
    def exponent_mask(self) -> int:
        """The exponent's bits, which are also the bits of infinity."""
        return (2 * self.bias + 1) << self.fraction_bits

    @property
    def magnitude_mask(self) -> int:
        """Every bit but the sign."""
        return self.exponent_mask | ((1 << self.fraction_bits) - 1)

    def power_of_two(self, exponent: int) -> int:
        """The bits of `2**exponent`."""
        return (exponent + self.bias) << self.fraction_bits


FORMATS = {"float32": Format("int32", 23, 127), "float64": Format("int64", 52, 1023)}


def real(dtype: str) -> str:
    """The dtype of the reals that an element consists of."""
    return COMPLEX.get(dtype, dtype)


def working(dtype: str) -> str:
    """The precision in which a parameter of this dtype is updated."""
    return "float64" if real(dtype) == "float64" else "float32"


def name_of(dtype: Any) -> str:
    """The name of a NumPy, JAX, TensorFlow or torch dtype."""
    if isinstance(dtype, type):
        return np.dtype(dtype).name
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")


def to_numpy(dtype: str) -> np.dtype:
    """The NumPy dtype of that name."""
    return np.dtype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)


def cast(array: np.ndarray, dtype: str) -> np.ndarray:
    """The array in that dtype, copied only if it has another. Overflow gives infinity."""
    with np.errstate(all="ignore"):
        if dtype in HALF and array.dtype.name in HALF and array.dtype.name != dtype:
            array = array.astype(np.float32)
        return array.astype(to_numpy(dtype), copy=False)


def check_parameter(path: str, dtype: str) -> None:
    """Refuse a parameter that no rule can update."""
    if dtype not in SUPPORTED:
        raise TypeError(
            f"parameter {path!r} has dtype {dtype}; it must be one of {', '.join(SUPPORTED)}"
        )


def check_gradient(path: str, dtype: str, parameter_dtype: str) -> None:
    """Refuse a gradient that cannot belong to its parameter. Its precision may differ."""
    if dtype not in SUPPORTED or (dtype in COMPLEX) != (parameter_dtype in COMPLEX):
        raise TypeError(
            f"the gradient of {path!r} has dtype {dtype}, but the parameter has {parameter_dtype}"
        )
