"""The execution modes. LLVM and Triton are imported only where they are used."""

from typing import Literal

import torch

from lion_core._backend import Formats, Layout, Target

from .plain import PlainRunner
from .plain_loops import PlainLoops
from .products import formats_on
from .runner import Runner

Mode = Literal["per tensor", "foreach", "fused", "triton"]


def target_of(mode: Mode, device: torch.device, multiplies: bool) -> Target:
    """Only a program that `multiplies` matrices pays for a trial of their products."""
    is_fused = mode in ("fused", "triton")
    products = formats_on(device, mode == "fused") if is_fused and multiplies else Formats()
    return Target(speculate=mode == "fused", flat_blocks=is_fused, products=products)


def runner_for(mode: Mode, layout: Layout, device: torch.device) -> Runner:
    if mode == "triton":
        from .triton import TritonRunner

        return TritonRunner(layout, device)
    if mode == "fused":
        from .fused import FusedRunner

        return FusedRunner(layout, device)
    if layout.schedule.rank:
        return PlainLoops(layout, device)
    return PlainRunner(layout, device, mode == "foreach")
