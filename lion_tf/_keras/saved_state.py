"""Recognising saved state that does not fit, which Keras and TensorFlow would load by position."""

import json
import warnings
import zlib
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from lion_core._backend import Rule, check_rule_id, name_of

from .._tf_private import drop, release

_FOREIGN = "the state was not saved by a built lion_tf optimizer"


class OtherVariablesError(ValueError):
    """The state has another number of slots, or other shapes, as after freezing a layer."""


def warn_of_skipping(reason: object) -> None:
    """As in Keras, state that cannot be used does not keep a model's weights from loading."""
    warnings.warn(f"Skipping the state of the optimizer: {reason}.", stacklevel=3)


class Stamp(keras.Variable):
    """An optimizer's first variable: its rule's number, and a checksum of its layout.

    It takes no other value. So code that loads variables one by one, as `LossScaleOptimizer` does
    for the optimizer inside it, stops here before it has changed any. Zeros pass, and change
    nothing: they come from resetting every variable.
    """

    def __init__(self, rule: Rule, layout: Sequence[str]) -> None:
        self._rule = rule
        self._numbers = np.array([rule._id, zlib.crc32("\n".join(layout).encode())], np.int64)
        super().__init__(
            self._numbers, dtype="int64", trainable=False, aggregation="none", name="stamp"
        )

    def check_rule(self, value: Any) -> None:
        value = np.asarray(value)
        if value.shape != (2,) or (value.any() and name_of(value.dtype) != "int64"):
            raise ValueError(_FOREIGN)
        check_rule_id(self._rule, int(value[0]))

    def assign(self, value: Any) -> Any:
        known = tf.get_static_value(tf.convert_to_tensor(value))
        if known is not None and np.any(known):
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


class CheckpointGuard(tf.train.experimental.PythonState):
    """The rule and layout in a `tf.train.Checkpoint`, which restores this before any tensor.

    The optimizer's other children are held back until this has checked them. Where they are not,
    state for other variables is refused and not skipped.
    A layout has one line for each variable that `build` makes, such as "exp_avg float32(3, 4)".

    Attributes:
        state: Lists the variables that `build` has `made`, and those that a subclass has `added`.
            A checkpoint that came early restores each as it joins its list.
    """

    def __init__(self, rule: Rule, optimizer: Any) -> None:
        self._rule, self._optimizer = rule, optimizer
        self._layout: list[str] | None = None
        self._paths: list[str] = []
        self._awaited: list[str] | None = None  # From a checkpoint that came before the build.
        self.state = tf.Module()
        self.state.made, self.state.added = [], []

    def guarded(self) -> dict[str, Any]:
        """The optimizer's other children."""
        children = {"count": self._optimizer._iterations}
        if isinstance(self._optimizer._learning_rate, keras.Variable):
            children["learning_rate"] = self._optimizer._learning_rate
        return {**children, "state": self.state}

    def build(self, layout: list[str], paths: list[str]) -> None:
        """Take the layout of the variables about to be made, and their parameters' paths."""
        try:
            if self._awaited is not None:
                _compare(self._awaited, layout, paths)
        except OtherVariablesError as error:
            if self._awaited and drop(self.state.made) is None:
                raise
            drop(self.state.added)
            warn_of_skipping(error)
            self._optimizer._iterations.assign(0)  # It came at once, and belongs to those slots.
        self._layout, self._paths = layout, paths

    def serialize(self) -> str:
        return json.dumps({"rule_id": self._rule._id, "layout": self._layout})

    def deserialize(self, string_value: Any) -> None:
        try:
            self._check(string_value)
            release(self._optimizer, self.guarded())
        except OtherVariablesError as error:
            if (restored := drop(self._optimizer)) is None:
                raise
            self._refuse_in_a_wrapper(restored, error)
            warn_of_skipping(error)
        finally:
            drop(self._optimizer)

    def _check(self, text: Any) -> None:
        if not isinstance(text, bytes | str):
            raise ValueError(_FOREIGN)
        saved = json.loads(text)
        check_rule_id(self._rule, saved["rule_id"])
        if self._layout is None:
            self._awaited = saved["layout"]
        elif saved["layout"] is not None:
            _compare(saved["layout"], self._layout, self._paths)
        elif self._optimizer._iterations.numpy():
            raise ValueError(_FOREIGN)

    def _refuse_in_a_wrapper(self, restored: Iterable[Any], error: ValueError) -> None:
        wrappers = (x for x in restored if isinstance(x, keras.optimizers.LossScaleOptimizer))
        if any(wrapper.inner_optimizer is self._optimizer for wrapper in wrappers):
            raise ValueError(
                f"{error}, and a built LossScaleOptimizer would then give the model's weights to "
                "the wrong variables: restore the checkpoint before the optimizer is built"
            ) from None


def _compare(saved: list[str], layout: list[str], paths: list[str]) -> None:
    for found, expected, path in zip_longest(saved, layout, paths):
        if found != expected:
            need = f"{path!r} needs {expected}" if expected else "this optimizer needs no more"
            kind = ValueError if _shapes(saved) == _shapes(layout) else OtherVariablesError
            raise kind(f"the state has {found or 'nothing'} where {need}")


def _shapes(layout: list[str]) -> list[str]:
    return [line.partition("(")[2] for line in layout]
