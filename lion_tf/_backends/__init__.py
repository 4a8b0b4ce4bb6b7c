"""What differs between Keras's backends. Only the module of the one in use is imported."""

from importlib import import_module

import keras

from .base import Backend

_NAME = keras.backend.backend()
_KNOWN = ("tensorflow", "jax", "torch")

BACKEND: Backend = import_module(f".{_NAME}", __name__).BACKEND if _NAME in _KNOWN else Backend()


def check_backend() -> None:
    if _NAME not in _KNOWN:
        raise RuntimeError(
            f"lion_tf's optimizers do not run on Keras's {_NAME} backend: "
            f"set KERAS_BACKEND to one of {', '.join(_KNOWN)}"
        )
