"""Running a pass with the fused CPU kernel."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lion_core._backend import Function, Pass, SpeculativeLauncher, compute_scalars

from .addresses import Addresses, Operands, addresses_of
from .ops import compute
from .threads import threads


class FusedRunner:
    """Takes CPU operands that are dense in memory, and all in the same order."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self._launcher = SpeculativeLauncher(sizes)

    def prepare(self, sweep: Pass) -> None:
        self._launcher.prepare(sweep)

    def compute(self, function: Function, values: Mapping[str, Any]) -> dict[str, Any]:
        if "int64" in function.inputs.values():  # A norm's totals, which float64 cannot hold.
            return compute(function, values)
        return compute_scalars(function, values)

    def locate(self, operands: Operands, addresses: Addresses | None = None) -> Addresses:
        return addresses or {name: addresses_of(tensors) for name, tensors in operands.items()}

    def run(self, sweep: Pass, operands: Addresses, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        values = {name: x.numpy() if isinstance(x, Tensor) else x for name, x in inputs.items()}
        totals = self._launcher.run(sweep, operands, values, threads())
        return {name: torch.from_numpy(total) for name, total in totals.items()}
