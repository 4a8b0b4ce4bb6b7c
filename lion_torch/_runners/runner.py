"""What the execution modes have in common."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from lion_core._backend import BLOCK, Function, Pass

from .addresses import Addresses, Operands

Mode = Literal["per tensor", "foreach", "fused", "triton"]


class Runner(Protocol):
    """Runs passes over tensors of fixed sizes, counted in reals."""

    def prepare(self, sweep: Pass) -> None:
        """Do all that can fail, before any tensor changes."""

    def compute(self, function: Function, values: Mapping[str, Any]) -> dict[str, Any]:
        """Run a function of scalars, each a number or a tensor of one element."""

    def locate(self, operands: Operands, addresses: Addresses | None = None) -> Any:
        """The operands of one step as `run` takes them. Their addresses may be known already."""

    def run(self, sweep: Pass, operands: Any, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        """Run a pass, and return each of its totals as an int64 tensor with one entry per tensor.

        `inputs` holds the step's scalars, the "grad_norm", scalar slots and earlier passes' totals.
        """


def runner_for(
    mode: Mode, sizes: Sequence[int], device: torch.device, coded: bool = False
) -> Runner:
    """`coded` is for 8-bit slots. LLVM and Triton are imported only where they are used."""
    if mode == "triton":
        from .triton import TritonRunner

        return TritonRunner(sizes, device)
    if mode == "fused":
        from .fused import FusedRunner

        return FusedRunner(sizes)
    from .plain import PlainRunner

    return PlainRunner(sizes, device, mode == "foreach", BLOCK if coded else 1)
