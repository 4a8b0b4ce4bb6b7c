"""Running a compiled pass over many tensors, on several threads."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..._compile.layout import Layout, chunks
from ..._compile.passes import Pass
from ..._ir.dtypes import FORMATS
from . import loop
from .compiler import Kernel, compiled
from .threads import Threads

#: By operand, where each tensor's first element is.
Addresses = Mapping[str, np.ndarray]
#: By name, with an int64 for each tensor.
Totals = dict[str, np.ndarray]

_SHORT_CHUNK, _LONG_CHUNK, _ENOUGH_CHUNKS = 2**16, 2**18, 128


def kernel_for(sweep: Pass) -> Kernel:
    return compiled(loop.emit, sweep)


def chunks_of(sizes: Sequence[int]) -> np.ndarray:
    """Memory streams faster in long ones, but threads need enough of them to end together."""
    is_large = sum(sizes) >= _ENOUGH_CHUNKS * _LONG_CHUNK
    return chunks(sizes, _LONG_CHUNK if is_large else _SHORT_CHUNK)


class Launcher:
    """Runs passes over contiguous tensors of the given sizes."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self._tensors = len(sizes)
        self._elements = sum(sizes)
        self._chunks = chunks_of(sizes)

    def run(
        self,
        sweep: Pass,
        addresses: Addresses,
        inputs: Mapping[str, Any],
        threads: Threads,
        only: np.ndarray | None = None,
    ) -> Totals:
        """Run one pass over all tensors, or `only` those of a mask.

        `inputs` holds the scalars, and for each tensor the earlier totals and scalar slots.
        """
        kernel, layout = kernel_for(sweep), Layout.of(sweep)
        table = np.zeros((self._tensors, len(layout.columns)), np.int64)
        for column, name in enumerate(layout.operands + layout.earlier):
            cells = addresses[name] if name in layout.operands else inputs[name]
            is_float = sweep.setup.inputs.get(name) in FORMATS
            table[:, column] = np.asarray(cells, np.float64).view(np.int64) if is_float else cells
        scalars = np.array([inputs[name] for name in layout.scalars], np.float64)
        rows = self._chunks if only is None else self._chunks[only[self._chunks[:, 0]]]
        queue = np.concatenate([np.array([0, len(rows)], np.int64), rows.ravel()])
        useful = threads.useful_for(self._elements)
        scratch = np.empty((useful, loop.scratch_bytes(sweep)), np.uint8)
        shared = [array.ctypes.data for array in (table, scalars, queue)]
        threads.run(kernel, [(*shared, own.ctypes.data) for own in scratch])
        return {name: table[:, layout.columns.index(name)] for name in layout.totals}
