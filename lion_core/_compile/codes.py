"""Converting a slot's array to 8-bit codes and back, outside a step."""

from typing import Any

import numpy as np

from .._backends.numpy_ops import NUMPY
from .._ir.dtypes import cast
from .._ir.graph import Shape, call_on_scalars
from .._ir.ops import BLOCK, HEAD
from .blocks import CODES, PHASE, VALUES, conversions
from .layout import chunks
from .passes import Pass

_CHUNK = 2**15  # The temporaries stay in the cache.


def converted(slot: np.ndarray, dtype: str, phase: Any = None) -> np.ndarray:
    """The slot in that dtype, copied only if it has another. Codes stand for their values.

    New codes are the nearest, unless a step's `phase` dithers them.
    """
    decoding, encoding = conversions(dithered=phase is not None)
    if slot.dtype == np.int8 and dtype != "int8":
        slot = _swept(decoding, CODES, slot, "float32", None)
    elif slot.dtype != np.int8 and dtype == "int8":
        slot = _swept(encoding, VALUES, slot, dtype, phase)
    return cast(slot, dtype)


def constant_codes(shape: Shape, value: float) -> np.ndarray:
    """What `converted` gives for a tensor that holds one value."""
    block = converted(np.full(BLOCK, value), "int8")
    codes = np.full(shape, block[-1])
    codes.reshape(-1)[: codes.size - codes.size % BLOCK].reshape(-1, BLOCK)[:, :HEAD] = block[:HEAD]
    return codes


def _swept(sweep: Pass, operand: str, array: np.ndarray, dtype: str, phase: Any) -> np.ndarray:
    if array.size < BLOCK:
        raise ValueError(f"an int8 slot has at least {BLOCK} elements, got {array.size}")
    flat, result = array.reshape(-1), np.empty(array.size, dtype)
    shared = call_on_scalars(NUMPY, sweep.setup, {PHASE: phase})
    for _, start, stop in chunks([array.size], _CHUNK).tolist():
        part = cast(flat[start:stop], sweep.operands[operand])
        (result[start:stop],) = NUMPY.call(sweep.body, {**shared, operand: part}).values()
    return result.reshape(array.shape)
