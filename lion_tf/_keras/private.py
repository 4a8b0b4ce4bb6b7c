"""All that we use of Keras's private modules.

Without them, `model.save` and `model.save_weights` still save the weights to evaluate. The
functions of `keras.saving` then save the model in the mode that it is in.
"""

from importlib import import_module
from typing import Any

import keras

_SAVERS = {
    "save_model": "keras.src.saving.saving_lib",
    "save_weights_only": "keras.src.saving.saving_lib",
    "save_model_to_hdf5": "keras.src.legacy.saving.legacy_h5_format",
}


def savers() -> list[tuple[Any, str]]:
    """The owner and name of each function that writes a model, which is its first argument."""
    try:
        found: list[tuple[Any, str]] = [
            (import_module(module), name) for name, module in _SAVERS.items()
        ]
    except ImportError:
        found = []
    if found and all(hasattr(module, name) for module, name in found):
        return found
    return [(keras.Model, "save"), (keras.Model, "save_weights")]
