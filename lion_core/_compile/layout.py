"""How a kernel's arguments lie in memory. The launcher and the generated code both follow it."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from .._ir.ops import BLOCK
from .passes import SCALAR, Pass


class Layout(NamedTuple):
    """A pass's arguments: a table of int64 with a row for each tensor, and a list of scalars.

    Attributes:
        operands: The columns that hold the address of a tensor's first element.
        earlier: The columns that hold the totals of earlier passes, and scalar slots as the bits
            of a float64.
        totals: The columns that start at 0 and receive this pass's totals.
        scalars: The floats that all tensors share.
    """

    operands: tuple[str, ...]
    earlier: tuple[str, ...]
    totals: tuple[str, ...]
    scalars: tuple[str, ...]

    @property
    def columns(self) -> tuple[str, ...]:
        return self.operands + self.earlier + self.totals

    @staticmethod
    @cache
    def of(sweep: Pass) -> "Layout":
        written = {k: v for k, v in sweep.body.outputs.items() if k not in dict(sweep.totals)}
        shared = [x for x in sweep.setup.inputs if x == "grad_norm" or x.startswith(SCALAR)]
        return Layout(
            operands=tuple(sweep.operands | written),
            earlier=tuple(name for name in sweep.setup.inputs if name not in shared),
            totals=tuple(name for name, _ in sweep.totals),
            scalars=tuple(shared),
        )


def chunks(sizes: Sequence[int], limit: int) -> np.ndarray:
    """Rows of (tensor, start, stop) that cover each element once, with `limit` in a row.

    What is left over gets a row of its own unless it is shorter than a block. So a limit of whole
    blocks splits none.
    """
    lengths = np.array(sizes, np.int64)
    counts = np.maximum((lengths + max(limit - BLOCK, 0)) // limit, lengths > 0)
    tensor = np.repeat(np.arange(len(lengths), dtype=np.int64), counts)
    start = (np.arange(len(tensor)) - (np.cumsum(counts) - counts)[tensor]) * limit
    is_last = start == (counts[tensor] - 1) * limit
    return np.stack([tensor, start, np.where(is_last, lengths[tensor], start + limit)], axis=1)
