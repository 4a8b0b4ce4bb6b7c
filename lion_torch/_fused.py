"""Running a pass with the fused CPU kernel."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lion_core._cpu.compiler import kernel_for
from lion_core._cpu.launch import Launcher
from lion_core._layout import Layout
from lion_core._program import Pass

from ._ops import compute
from ._runner import Operands


class FusedRunner:
    """Takes CPU operands that are dense in memory, and all in the same order."""

    compute = staticmethod(compute)

    def __init__(self, sizes: Sequence[int]) -> None:
        self._launcher = Launcher(sizes)

    def prepare(self, sweep: Pass) -> None:
        kernel_for(sweep)

    def run(self, sweep: Pass, operands: Operands, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        layout = Layout.of(sweep)
        # Addresses are read anew each time: a load, a move or a new gradient changes them.
        values: dict[str, Any] = {
            **{name: list(map(Tensor.data_ptr, operands[name])) for name in layout.operands},
            **{name: inputs[name].numpy() for name in layout.earlier},
            **{name: float(inputs[name]) for name in layout.scalars},
        }
        totals = self._launcher.run(sweep, values, torch.get_num_threads())
        return {name: torch.from_numpy(total) for name, total in totals.items()}
