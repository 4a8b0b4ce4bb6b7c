"""Running a pass with the fused CPU kernel."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lion_core._cpu import scalars
from lion_core._cpu.launch import Launcher, kernel_for
from lion_core._graph import Function
from lion_core._layout import Layout
from lion_core._program import Pass

from ._ops import compute
from ._runner import Operands


class FusedRunner:
    """Takes CPU operands that are dense in memory, and all in the same order."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self._launcher = Launcher(sizes)

    def prepare(self, sweep: Pass) -> None:
        kernel_for(sweep)

    def compute(self, function: Function, values: Mapping[str, Any]) -> dict[str, Any]:
        if "int64" in function.inputs.values():  # A norm's totals, which float64 cannot hold.
            return compute(function, values)
        return scalars.compute(function, values)

    def run(self, sweep: Pass, operands: Operands, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        layout = Layout.of(sweep)
        values: dict[str, Any] = {
            **{name: _addresses(operands[name]) for name in layout.operands},
            **{name: inputs[name].numpy() for name in layout.earlier},
            **{name: float(inputs[name]) for name in layout.scalars},
        }
        totals = self._launcher.run(sweep, values, torch.get_num_threads())
        return {name: torch.from_numpy(total) for name, total in totals.items()}


def _addresses(tensors: list[Tensor]) -> np.ndarray:
    """Read anew each time: a load, a move or a new gradient changes them."""
    return np.fromiter(map(Tensor.data_ptr, tensors), np.int64, len(tensors))
