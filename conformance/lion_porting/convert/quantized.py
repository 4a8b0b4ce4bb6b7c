"""The slots of torchao's 8-bit and 4-bit optimizers, as the float32 values that they stand for."""

import math
from functools import partial
from typing import Any

import numpy as np

from lion_core._util.lazy import Stored

#: By its class, how many codes a byte holds.
_CODES = {"OptimState8bit": 1, "OptimState4bit": 2}


def decoded(kind: str, args: Any, attributes: Any) -> Stored | None:
    """From the pickle of a tensor's subclass. None if it is another."""
    package, *_, name = kind.split(".")
    if package != "torchao" or name not in _CODES:
        return None
    shape, parts = tuple(args[2]), [attributes[key] for key in ("codes", "scale", "qmap")]
    if math.prod(parts[0].shape) * _CODES[name] != math.prod(shape):
        raise ValueError(f"an {name} of shape {shape} has codes of shape {parts[0].shape}")
    return Stored(shape, np.dtype("float32"), partial(_values, shape, *parts))


def _values(shape: tuple[int, ...], codes: Stored, scales: Stored, levels: Stored) -> np.ndarray:
    """Each code is the index of a level, and each block of codes has a scale."""
    indices = codes.read().reshape(-1)
    if indices.size < math.prod(shape):
        indices = np.stack([indices >> 4, indices & 15], axis=-1)
    values = levels.read()[indices.reshape(*scales.shape, -1)]
    values *= scales.read()[:, None]
    return values.reshape(shape)
