"""A function of scalars as machine code. NumPy takes half a millisecond for Adam's."""

import ctypes
from collections.abc import Mapping
from typing import Any

from ..._ir.graph import Function
from .compiler import compiled
from .elements import load, store
from .vector_ops import VectorOps


def compute_scalars(function: Function, values: Mapping[str, Any]) -> ctypes.Array:
    """The memory that holds the outputs, in their dtype. Numbers go in as float64."""
    inputs = (ctypes.c_double * len(function.inputs))(*map(values.__getitem__, function.inputs))
    outputs = (ctypes.c_double * len(function.outputs))()
    compiled(_emit, function).call(ctypes.addressof(inputs), ctypes.addressof(outputs))
    return outputs


def _emit(build: Any, function: Function, inputs: Any, outputs: Any) -> None:
    ops = VectorOps(build, 1)
    values = {
        name: ops.cast(load(ops, inputs, at, "float64"), dtype)
        for at, (name, dtype) in enumerate(function.inputs.items())
    }
    for at, result in enumerate(function(ops, values).values()):
        store(ops, outputs, at, result)
