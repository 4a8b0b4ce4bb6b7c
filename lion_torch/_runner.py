"""What the ways of running have in common."""

from collections.abc import Mapping
from typing import Any, Protocol

from torch import Tensor

from lion_core._program import Pass

#: "param", "grad" and the slots, each with one tensor for every parameter of a batch.
Operands = dict[str, list[Tensor]]


class Runner(Protocol):
    """Runs passes over tensors of fixed sizes, counted in reals."""

    def prepare(self, sweep: Pass) -> None:
        """Do all that can fail, before any tensor changes."""

    def run(self, sweep: Pass, operands: Operands, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        """Run a pass, and return each of its totals as an int64 tensor with one entry per tensor.

        `inputs` holds the step's scalars, the "grad_norm", and the totals of earlier passes.
        """
