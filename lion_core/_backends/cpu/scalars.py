"""A function of scalars as machine code. NumPy takes half a millisecond for Adam's."""

import ctypes
from collections.abc import Mapping
from typing import Any

from ..._ir.graph import Function
from .building import element
from .compiler import compiled
from .vector_ops import TYPES, Vector, VectorOps

_DOUBLE = TYPES["float64"]


def compute_scalars(function: Function, values: Mapping[str, Any]) -> dict[str, float]:
    """Numbers go in and out as float64, so integers must be below 2**53."""
    inputs = (ctypes.c_double * len(function.inputs))(*map(values.__getitem__, function.inputs))
    outputs = (ctypes.c_double * len(function.outputs))()
    compiled(_emit, function)(ctypes.addressof(inputs), ctypes.addressof(outputs), 0, 0)
    return dict(zip(function.outputs, outputs[:], strict=True))


def _emit(builder: Any, function: Function, inputs: Any, outputs: Any, *unused: Any) -> None:
    ops = VectorOps(builder, 1)
    values = {
        name: ops.cast(
            Vector(builder.load(element(builder, inputs, at, _DOUBLE)), "float64"), dtype
        )
        for at, (name, dtype) in enumerate(function.inputs.items())
    }
    for at, result in enumerate(function(ops, values).values()):
        builder.store(ops.cast(result, "float64").value, element(builder, outputs, at, _DOUBLE))
