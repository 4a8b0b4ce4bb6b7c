"""Recognising saved state that does not fit, which Keras would load by position."""

import zlib
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from lion_core._backend import Rule, check_rule_id, name_of

from .._backends import BACKEND
from .misfit import FOREIGN, OtherVariablesError


class Stamp(keras.Variable):
    """An optimizer's first variable: its rule's number, and a checksum of its layout.

    It takes no other value. So code that loads variables one by one, as `LossScaleOptimizer` does
    for the optimizer inside it, stops here before it has changed any. Zeros pass, and change
    nothing: they come from resetting every variable.
    """

    def __init__(self, rule: Rule, layout: Sequence[str]) -> None:
        self._rule = rule
        dtype = "int64" if BACKEND.storable("int64") == "int64" else "uint32"
        self._numbers = np.array([rule._id, zlib.crc32("\n".join(layout).encode())], dtype)
        super().__init__(
            self._numbers.copy(), dtype=dtype, trainable=False, aggregation="none", name="stamp"
        )

    def check_rule(self, value: Any) -> None:
        value = np.asarray(value)
        if value.shape != (2,) or (value.any() and name_of(value.dtype) not in ("int64", "uint32")):
            raise ValueError(FOREIGN)
        check_rule_id(self._rule, int(value[0]))

    def assign(self, value: Any) -> Any:
        known = BACKEND.known(value)
        if known is not None and np.any(known):
            self.check_rule(known)
            if known[1] != self._numbers[1]:
                raise ValueError(
                    f"the state has other slots, shapes or dtypes than this {self._rule._name}"
                )
        return super().assign(self._numbers)  # On JAX, `fit` has taken the old array away.


def load(variables: Sequence[Any], values: Sequence[Any]) -> None:
    """Assign to all of an optimizer's variables, or to none."""
    values = [np.asarray(value) for value in values]
    if values and isinstance(variables[0], Stamp):
        variables[0].check_rule(values[0])
    if len(values) != len(variables):
        raise OtherVariablesError(
            f"the state has {len(values)} variables, but this optimizer has {len(variables)}"
        )
    for variable, value in zip(variables, values, strict=True):
        if value.shape != tuple(variable.shape):
            raise OtherVariablesError(
                f"the state for {variable.path!r} has shape {value.shape}, "
                f"but must have {tuple(variable.shape)}"
            )
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
