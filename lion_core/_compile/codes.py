"""Converting a slot's array to 8-bit codes and back, outside a step."""

from functools import cache
from typing import Any

import numpy as np

from .._backends.numpy_ops import NUMPY
from .._ir import int8
from .._ir.graph import Function, Level, Shape
from .._ir.int8 import HEADER_BITS
from .._ir.ops import BLOCK, HEAD
from .._ir.value import symbol
from .._util.dtypes import cast
from .kernel import KernelSchedule
from .layout import chunks
from .scheduler import Options, schedule

_CHUNK = 2**15  # The temporaries stay in the cache.
_DECODED = int8.decode(symbol("codes", "int8", Level.ELEMENT)).node
_VALUES = symbol("values", "float32", Level.ELEMENT).flushed()


@cache
def conversion(encode: bool, dithered: bool = False) -> Function:
    """From "codes" to "values", or back. A "phase" dithers them; otherwise they are the nearest."""
    phase = symbol("phase", "float32", Level.STEP) if dithered else None
    return Function.cut(
        {"codes": int8.encode(_VALUES, phase).node} if encode else {"values": _DECODED}
    )


@cache
def conversion_schedule(encode: bool) -> KernelSchedule:
    output = ("codes", int8.encode(_VALUES, None).node) if encode else ("values", _DECODED)
    return schedule(((output,),), Options())


def converted(slot: np.ndarray, dtype: str, phase: Any = None) -> np.ndarray:
    """The slot in that dtype, copied only if it has another. Codes stand for their values.

    New codes are the nearest, unless a step's `phase` dithers them.
    """
    if slot.dtype == np.int8 and dtype != "int8":
        slot = _swept(conversion(False), "codes", slot, "float32", None)
    elif slot.dtype != np.int8 and dtype == "int8":
        slot = _swept(conversion(True, phase is not None), "values", slot, dtype, phase)
    return cast(slot, dtype)


def constant_codes(shape: Shape, value: float) -> np.ndarray:
    """What `converted` gives for a tensor that holds one value."""
    block = converted(np.full(BLOCK, value), "int8")
    codes = np.full(shape, block[-1])
    codes.reshape(-1)[: codes.size - codes.size % BLOCK].reshape(-1, BLOCK)[:, :HEAD] = block[:HEAD]
    return codes


def are_codes(array: np.ndarray) -> bool:
    """Whether the numbers could be a step's codes, in whatever dtype they are now held.

    Codes reach the top octave of their block's range, unless the block is blank or NaN.
    """
    flat = array.reshape(-1)[: min(array.size - array.size % BLOCK, _CHUNK)]
    with np.errstate(invalid="ignore"):
        codes = flat.astype("int8")
    if np.any(codes != flat):
        return False
    exponents = np.packbits(codes.reshape(-1, BLOCK)[:, 1:HEADER_BITS] & 1, axis=1)[:, 0]
    largest = np.abs(converted(codes, "float32")).reshape(-1, BLOCK).max(1)
    full = largest >= np.exp2(exponents - 128.0)
    if array.dtype != np.int8:  # Small whole numbers often make a blank or a NaN block.
        return bool(full.any() and not codes.reshape(-1, BLOCK)[~full, HEADER_BITS:].any())
    return not codes.reshape(-1, BLOCK)[~full, HEADER_BITS:].any()


def _swept(
    function: Function, operand: str, array: np.ndarray, dtype: str, phase: Any
) -> np.ndarray:
    if array.size < BLOCK:
        raise ValueError(f"an int8 slot has at least {BLOCK} elements, got {array.size}")
    flat, result = array.reshape(-1), np.empty(array.size, dtype)
    shared = {} if phase is None else {"phase": np.float32(phase)}
    for _, start, stop in chunks([array.size], _CHUNK).tolist():
        part = cast(flat[start:stop], function.inputs[operand])
        (result[start:stop],) = NUMPY.call(function, {**shared, operand: part}).values()
    return result.reshape(array.shape)
