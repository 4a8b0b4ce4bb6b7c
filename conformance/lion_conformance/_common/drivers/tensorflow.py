"""Our optimizers in TensorFlow: through Keras, and in the functional form."""

import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

import lion_tf
from lion_core import Rule
from lion_core._util.dtypes import HALF

from ..arrays import Tensors, Values
from .base import Driver, check_devices, slot_values
from .keras import Built, Ours

_DEVICES = {"cpu": "CPU", "cuda": "GPU", "mps": "GPU"}


class _OnDevice(Built):
    def __init__(
        self, build: Callable[[], Any], params: Tensors, device: str, jit_compile: bool | None
    ) -> None:
        self._device = device
        with on(device):
            super().__init__(build, params)
        self._update = super()._apply
        if jit_compile is not None:
            self._update = tf.function(self._update, jit_compile=jit_compile, autograph=False)

    def _apply(self, grads: dict[str, Any]) -> None:
        with on(self._device):
            self._update(grads)

    def check_placement(self) -> None:
        _check_devices((variable.value for variable in self._variables.values()), self._device)


class _Keras(_OnDevice, Ours):
    """It shows its slots too."""


class _Functional(Driver):
    framework = "keras"

    def __init__(self, rule: Rule, params: Tensors, device: str) -> None:
        self._device = device
        self._rule, self._optimizer = rule, lion_tf.functional(rule)
        specs = {name: tf.TensorSpec(x.shape, x.dtype) for name, x in params.items()}
        with on(device):
            self._weights = {name: tf.constant(param) for name, param in params.items()}
            self._state = self._optimizer.initialize(specs)

    def step(self, grads: Tensors, lr: float | None) -> None:
        with on(self._device):
            state = self._state
            if lr is not None:
                live = tf.constant(lr, state.hyperparams["lr"].dtype)
                state = state._replace(hyperparams={**state.hyperparams, "lr": live})
            gradients = {name: tf.constant(grad) for name, grad in grads.items()}
            self._state, self._weights = self._optimizer.next(state, self._weights, gradients)

    def params(self) -> Tensors:
        return {name: np.array(weight.numpy()) for name, weight in self._weights.items()}

    def slots(self) -> Values:
        # A nest has no gaps, so a tensor that lacks a slot has an empty int16 one.
        slots = tf.nest.map_structure(lambda x: x.numpy(), self._state.slots)
        found = slot_values(self._rule, self._weights, slots)
        return {
            (slot, name): value
            for (slot, name), value in found.items()
            if value.size
            or value.dtype != np.int16
            or (slot == "carry" and self._weights[name].dtype.name in HALF)
        }

    def check_placement(self) -> None:
        _check_devices(self._weights.values(), self._device)


def _check_devices(tensors: Iterable[Any], device: str) -> None:
    found = (tf.DeviceSpec.from_string(tensor.device).device_type for tensor in tensors)
    check_devices(found, _DEVICES[device])


def on(device: str) -> Any:
    return tf.device(f"/{_DEVICES[device]}:0")


def start(
    rule: Rule,
    params: Tensors,
    device: str,
    jit_compile: bool | None = None,
    functional: bool = False,
) -> Driver:
    """With a `jit_compile`, true or false, the Keras optimizer runs inside `tf.function`."""
    if functional:
        return _Functional(rule, params, device)
    return _Keras(partial(lion_tf.from_rule, rule), params, device, jit_compile)


def start_drop_in(build: Callable[..., Any], params: Tensors, device: str) -> Driver:
    """Inside `tf.function`, as in `fit`."""
    return _OnDevice(build, params, device, jit_compile=False)


def device_name(device: str) -> str | None:
    if device == "cpu":
        return "CPU"
    found = tf.config.list_physical_devices("GPU")
    if not found or (device == "mps") != (sys.platform == "darwin"):
        return None
    return tf.config.experimental.get_device_details(found[0]).get("device_name", "GPU")
