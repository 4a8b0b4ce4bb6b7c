"""A function of scalars as machine code. NumPy takes half a millisecond for Adam's."""

from array import array
from collections.abc import Mapping, Sequence
from typing import Any

from ..._ir.graph import Function
from ..._util.dtypes import to_numpy
from .building import INDEX, counting
from .compiler import compiled
from .elements import load, store
from .vector_ops import VectorOps


class Scalars:
    """Computes a function for several rows of inputs, which go in as float64."""

    def __init__(self, function: Function) -> None:
        self.function, self._names = function, tuple(function.inputs)
        self._call = compiled(_emit, function).call
        self._row = array("B", bytes(_row_bytes(function)))

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> array:
        """The memory that holds each row's outputs in turn, in their dtype."""
        inputs = array("d", [row[name] for row in rows for name in self._names])
        outputs = self._row * len(rows)
        self._call(inputs.buffer_info()[0], outputs.buffer_info()[0], len(rows))
        return outputs


def _row_bytes(function: Function) -> int:
    return sum(to_numpy(dtype).itemsize for dtype in function.outputs.values())


def _emit(build: Any, function: Function, inputs: Any, outputs: Any, rows: Any) -> None:
    ops = VectorOps(build, 1)
    with counting(build, INDEX(0), rows, 1) as row:
        source = build.add(inputs, build.mul(row, INDEX(8 * len(function.inputs))))
        target = build.add(outputs, build.mul(row, INDEX(_row_bytes(function))))
        values = {
            name: ops.cast(load(ops, source, at, "float64"), dtype)
            for at, (name, dtype) in enumerate(function.inputs.items())
        }
        for at, result in enumerate(function(ops, values).values()):
            store(ops, target, at, result)
