"""Optimizers in NumPy: the reference, and plain functions shaped like its `step`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from lion_core import Rule

from ..arrays import Tensors, Values
from .base import Driver, slot_values


class Function(Driver):
    """`params, state = step(params, grads, state)`, with an `lr=` when that changes."""

    framework = "numpy"

    def __init__(self, step: Callable[..., Any], params: Tensors, takes_lr: bool = True) -> None:
        self.takes_lr = takes_lr
        self._step = step
        self._params = _copies(params)
        self._state: Any = None

    def step(self, grads: Tensors, lr: float | None) -> None:
        given = {} if lr is None else {"lr": lr}
        with np.errstate(all="ignore"):
            result = self._step(self._params, grads, self._state, **given)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], dict)):
            raise TypeError("a NumPy optimizer must return (params, state), with params a dict")
        self._params, self._state = result

    def save(self) -> Any:
        return self._state

    def params(self) -> Tensors:
        return _copies(self._params)


class Reference(Function):
    def __init__(self, rule: Rule, params: Tensors) -> None:
        super().__init__(rule.step, params)
        self._rule, self._state = rule, rule.init(params)

    def slots(self) -> Values:
        return slot_values(self._rule, self._params, self._state.slots)

    def values(self) -> Values:
        return {("param", name): param for name, param in self.params().items()} | self.slots()


def _copies(tensors: Tensors) -> Tensors:
    return {name: np.array(tensor) for name, tensor in tensors.items()}


def start(rule: Rule, params: Tensors, device: str) -> Driver:
    return Reference(rule, params)


def device_name(device: str) -> str | None:
    return "CPU" if device == "cpu" else None
