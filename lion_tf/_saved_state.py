"""Refusing saved state that does not fit, which Keras and TensorFlow would load by position."""

import json
import zlib
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from lion_core import Rule
from lion_core._dtypes import name_of
from lion_core._mismatch import check_rule_id

_FOREIGN = "the state was not saved by a built lion_tf optimizer"


class Stamp(keras.Variable):
    """An optimizer's first variable: its rule's number, and a checksum of its layout.

    It takes no other value. So code that loads variables one by one, as `LossScaleOptimizer` does
    for the optimizer inside it, stops here before it has changed any.
    """

    def __init__(self, rule: Rule, layout: Sequence[str]) -> None:
        self._rule = rule
        self._numbers = np.array([rule._id, zlib.crc32("\n".join(layout).encode())], np.int64)
        super().__init__(
            self._numbers, dtype="int64", trainable=False, aggregation="none", name="stamp"
        )

    def check_rule(self, value: Any) -> None:
        if np.shape(value) != (2,) or name_of(np.asarray(value).dtype) != "int64":
            raise ValueError(_FOREIGN)
        check_rule_id(self._rule, int(np.asarray(value)[0]))

    def assign(self, value: Any) -> Any:
        known = tf.get_static_value(tf.convert_to_tensor(value))
        if known is not None:
            self.check_rule(known)
            if known[1] != self._numbers[1]:
                raise ValueError(
                    f"the state has other slots, shapes or dtypes than this {self._rule._name}"
                )
        return value


def load(variables: Sequence[Any], values: Sequence[Any]) -> None:
    """Assign to all of an optimizer's variables, or to none."""
    values = [np.asarray(value) for value in values]
    if values and isinstance(variables[0], Stamp):
        variables[0].check_rule(values[0])
    if len(values) != len(variables):
        raise ValueError(
            f"the state has {len(values)} variables, but this optimizer has {len(variables)}"
        )
    for variable, value in zip(variables, values, strict=True):
        if value.shape != tuple(variable.shape):
            raise ValueError(
                f"the state for {variable.path!r} has shape {value.shape}, "
                f"but must have {tuple(variable.shape)}"
            )
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


class CheckpointGuard(tf.train.experimental.PythonState):
    """The rule and layout in a `tf.train.Checkpoint`, which restores this before any tensor.

    A layout has one line for each variable that `build` makes, such as "exp_avg float32(3, 4)".
    """

    def __init__(self, rule: Rule, has_stepped: Callable[[], bool]) -> None:
        self._rule = rule
        self._has_stepped = has_stepped
        self._layout: list[str] | None = None
        self._paths: list[str] = []
        self._awaited: list[str] | None = None  # From a checkpoint that came before the build.

    def build(self, layout: list[str], paths: list[str]) -> None:
        """Take the layout of the variables about to be made, and their parameters' paths."""
        if self._awaited is not None:
            _compare(self._awaited, layout, paths)
        self._layout, self._paths = layout, paths

    def serialize(self) -> str:
        return json.dumps({"rule_id": self._rule._id, "layout": self._layout})

    def deserialize(self, string_value: Any) -> None:
        if not isinstance(string_value, bytes | str):
            raise ValueError(_FOREIGN)
        saved = json.loads(string_value)
        check_rule_id(self._rule, saved["rule_id"])
        if self._layout is None:
            self._awaited = saved["layout"]
        elif saved["layout"] is not None:
            _compare(saved["layout"], self._layout, self._paths)
        elif self._has_stepped():
            raise ValueError(_FOREIGN)


def _compare(saved: list[str], layout: list[str], paths: list[str]) -> None:
    for found, expected, path in zip_longest(saved, layout, paths):
        if found != expected:
            need = f"{path!r} needs {expected}" if expected else "this optimizer needs no more"
            raise ValueError(f"the state has {found or 'nothing'} where {need}")
