"""The execution modes. LLVM and Triton are imported only where they are used."""

from functools import cache
from typing import Literal

import numpy as np
import torch

from lion_core._backend import Layout, Target

from ..private import int8_product
from .plain import PlainRunner
from .plain_loops import PlainLoops
from .runner import Runner

Mode = Literal["per tensor", "foreach", "fused", "triton"]


def target_of(mode: Mode, device: torch.device) -> Target:
    """Apple's GPUs have no float64, so there a product is made of its digits too."""
    if mode == "fused":
        return Target(speculate=True, digits="float64" if _has_int8_products() else None)
    return Target(flat_blocks=mode == "triton", digits="int64" if device.type == "mps" else None)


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


@cache
def _has_int8_products() -> bool:
    """Whether torch has fast ones, and they are right. float64 gives the same values otherwise."""
    if (product := int8_product()) is None:
        return False
    digits = np.random.default_rng(0).choice([-64, -63, 1, 63, 64], (40, 200))
    x = torch.from_numpy(digits.astype(np.int8))
    return all(torch.equal(product(a, b), a.int() @ b.int()) for a, b in ((x, x.T), (x.T, x)))
