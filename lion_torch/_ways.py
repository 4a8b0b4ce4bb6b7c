"""Choosing how a tensor's step runs: per tensor, foreach or fused."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal

import torch
from torch import Tensor

from lion_core._extras import require
from lion_core._program import Program
from lion_core._settings import flag, optional

from ._plain import PlainRunner
from ._runner import Runner

Way = Literal["per tensor", "foreach", "fused"]


@dataclass(frozen=True)
class Choice:
    """The user's `foreach` and `fused`. With neither given, fused where that applies."""

    foreach: bool | None = None
    fused: bool | None = None

    def __post_init__(self) -> None:
        optional(flag)("foreach", self.foreach)
        optional(flag)("fused", self.fused)
        if self.foreach and self.fused:
            raise ValueError("foreach and fused cannot both be True")
        if self.fused:
            require("fused=True", "torch", "numba")

    def way(self, path: str, local: Tensor, program: Program) -> Way:
        """The way for a parameter, given its memory on this rank."""
        if self.fused or (self.fused is None and self.foreach is None):
            obstacle = _obstacle(local, program)
            if obstacle is None:
                return "fused"
            if self.fused:
                raise ValueError(f"fused=True cannot update {path!r}: {obstacle}")
        foreach = not local.is_cpu if self.foreach is None else self.foreach
        return "foreach" if foreach else "per tensor"


def runner(way: Way, sizes: Sequence[int], device: torch.device) -> Runner:
    if way == "fused":
        from ._fused import FusedRunner  # Imports Numba.

        return FusedRunner(sizes)
    return PlainRunner(sizes, device, foreach=way == "foreach")


def _obstacle(local: Tensor, program: Program) -> str | None:
    """Why no fused kernel applies, if none does."""
    if type(local).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return f"a {type(local).__name__} has no plain memory"
    if not local.is_cpu:
        return f"there is no kernel for the device {local.device}"
    return _cpu_obstacle(program)


@cache
def _cpu_obstacle(program: Program) -> str | None:
    try:
        from lion_core._cpu.compiler import supports
    except ImportError as error:  # Also a Numba that does not fit the installed NumPy.
        return f"Numba cannot be imported ({error})"
    return None if all(map(supports, program.passes)) else "this processor lacks float16"
