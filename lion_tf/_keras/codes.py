"""A slot of 8-bit codes, which no loader or script can take for numbers."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import keras
import numpy as np

from lion_core._backend import Function, Level, load, symbol
from lion_core._frontend import converted
from lion_core._util.dtypes import name_of

from .._backends import BACKEND
from .variables import is_variable


class Codes(BACKEND.Variable):  # type: ignore[name-defined]
    """In NumPy it gives and takes the numbers that it stands for, so any optimizer can load them.

    A tensor that is assigned may have been computed from the codes. So the only ones that pass are
    zeros, and what a stateless step returns.

    Attributes:
        raw: The step's own way to the codes.
        read_as: "array" or "tensor", if a script may hold its numbers, and cast them to its dtype.
    """

    read_as = ""

    def __init__(self, codes: np.ndarray, negated: bool, padded: bool, **options: Any) -> None:
        """The numbers may be `negated`. If `padded`, it has a last axis that no other slot has."""
        self._negated, self._own_shape = negated, codes.shape
        start = codes[..., None] if padded else codes
        super().__init__(lambda shape, dtype: start, start.shape, "int8", **options)
        self.raw = _Raw(self, codes.shape)

    @property
    def value(self) -> Any:
        return BACKEND.read_only(super().value)

    def numpy(self) -> np.ndarray:
        self.read_as = "array"
        return numbers(self.raw.numpy(), self._negated)

    def __array__(self, dtype: Any = None, **_: Any) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def __tf_tensor__(self, dtype: Any = None, name: Any = None) -> Any:
        self.read_as = "tensor"
        found = BACKEND.elementwise(_decoding(), "float32", {"codes": BACKEND.read(self.raw)})
        return -found if self._negated else found

    def assign(self, value: Any) -> Any:
        if is_variable(value):
            value = value.numpy()
        if keras.ops.is_tensor(value):
            return self.raw.store(self._checked(value))
        array = np.asarray(value)
        self._refuse_cast(array, "array")
        if array.shape not in (self._own_shape, tuple(self.shape)):
            raise ValueError(f"{self.path!r} has shape {self._own_shape}, got {array.shape}")
        if array.dtype != np.int8:  # Those are codes from a file.
            array = array.astype(np.promote_types(array.dtype, np.float32), copy=False)
            array = converted(-array if self._negated else array, "int8")
        return self.raw.assign(array)

    def restored(self, codes: Any) -> Any:
        """Under a strategy, a `tf.train.Checkpoint` goes through `assign`."""
        return codes if (known := BACKEND.known(codes)) is None else known

    def _checked(self, tensor: Any) -> Any:
        if BACKEND.has_stateless_steps and name_of(tensor.dtype) == "int8":
            if not self._is_masked(tensor):
                return tensor
        elif (known := BACKEND.known(tensor)) is not None and not np.any(known):
            self._refuse_cast(known, "tensor")
            return np.zeros(self.shape, np.int8)
        raise TypeError(
            f"{self.path!r} holds int8 codes, which cannot be computed with: "
            "change the numbers of its numpy(), and assign that array"
        )

    def _refuse_cast(self, array: np.ndarray, given_as: str) -> None:
        read_as, self.read_as = self.read_as, ""
        if array.dtype == np.int8 and read_as == given_as:
            raise TypeError(
                f"{self.path!r} holds int8 codes, but its numbers are floats: assign them as such"
            )

    def _is_masked(self, codes: Any) -> bool:
        """Whether it differs from the present codes only by zeros, and is not all zeros."""
        if not BACKEND.holds_value(self) or tuple(codes.shape) != tuple(self.shape):
            return False
        changed, kept = codes != self.value, codes != 0
        return bool(BACKEND.known(changed.any() & kept.any() & ~(changed & kept).any()))


class _Raw:
    """As much of a variable as a step needs, for the codes in their parameter's shape."""

    dtype = "int8"

    def __init__(self, variable: Codes, shape: tuple[int, ...]) -> None:
        self._variable, self.shape, self.store = variable, shape, BACKEND.protect(variable)

    @property
    def value(self) -> Any:
        value = super(Codes, self._variable).value
        return value[..., 0] if len(value.shape) > len(self.shape) else value

    _value = value  # As Keras calls a variable's own tensor.

    def numpy(self) -> np.ndarray:
        return np.array(BACKEND.known(BACKEND.read(self)))

    def assign(self, codes: Any) -> Any:
        return self.store(codes[..., None] if len(codes.shape) < self._variable.ndim else codes)


def forget_reads(variables: Iterable[Any]) -> None:
    """After those of a file that is saved, and before one is loaded."""
    for variable in variables:
        if isinstance(variable, Codes):
            variable.read_as = ""


def raw(slot: Any) -> Any:
    return slot.raw if isinstance(slot, Codes) else slot


def numbers(codes: np.ndarray, negated: bool) -> np.ndarray:
    values = converted(codes, "float32")
    return -values if negated else values


@cache
def _decoding() -> Function:
    values = load(symbol("codes", "int8", Level.ELEMENT), "float32")
    return Function.cut({"result": values.node}, guarded=BACKEND.ops.guarded)
