"""Optimizers in Keras, on whichever backend it uses."""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import numpy as np

from lion_core import Rule

from ..arrays import Tensors, Values
from .base import Driver, is_wide, slot_values


class Optimizer(Driver):
    """Any `keras.optimizers.Optimizer` that has not been built yet."""

    framework = "keras"

    def __init__(self, optimizer: Any, params: Tensors) -> None:
        self.optimizer = optimizer
        self.takes_lr = not isinstance(optimizer.get_config().get("learning_rate"), dict)
        self._variables = {
            name: keras.Variable(np.array(param), dtype=param.dtype.name, name=name)
            for name, param in params.items()
        }
        optimizer.build(list(self._variables.values()))

    def step(self, grads: Tensors, lr: float | None) -> None:
        if lr is not None:
            self.optimizer.learning_rate = lr
        self._apply({name: tensor(grads[name]) for name in self._variables if name in grads})

    def save(self) -> Any:
        store: dict[str, Any] = {}
        self.optimizer.save_own_variables(store)
        return {name: np.array(value) for name, value in store.items()}

    def load(self, saved: Any) -> None:
        self.optimizer.load_own_variables(saved)

    def skip(self, steps: int) -> bool:
        self.optimizer.iterations.assign_add(steps)
        return True

    def _apply(self, grads: dict[str, Any]) -> None:
        names = [name for name in self._variables if name in grads]
        self.optimizer.apply([grads[n] for n in names], [self._variables[n] for n in names])

    def params(self) -> Tensors:
        return {name: np.array(variable.numpy()) for name, variable in self._variables.items()}


class Built(Optimizer):
    """One that is built here, where Keras gives its learning rate the working precision."""

    def __init__(self, build: Callable[[], Any], params: Tensors) -> None:
        before = keras.config.floatx()
        keras.config.set_floatx("float64" if is_wide(params) else "float32")
        try:
            super().__init__(build(), params)
        finally:
            keras.config.set_floatx(before)


class Ours(Built):
    """One of our own classes, whose slots are the reference's."""

    def slots(self) -> Values:
        shared = {key: x.numpy() for key, x in self.optimizer._own.shared.items()}
        return slot_values(self.optimizer._rule(), self._variables, shared) | {
            (slot, name): np.array(value.numpy())
            for name, variable in self._variables.items()
            for slot, value in self.optimizer._slots_of(variable).items()
        }


def from_rule(rule: Rule) -> Any:
    import lion_tf

    return lion_tf.from_rule(rule)


def tensor(array: np.ndarray) -> Any:
    return keras.ops.convert_to_tensor(array, array.dtype.name)


def start(rule: Rule, params: Tensors, device: str) -> Driver:
    return Ours(partial(from_rule, rule), params)


def device_name(device: str) -> str | None:
    return "CPU" if device == "cpu" else None
