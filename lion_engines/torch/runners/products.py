"""The fastest matrix product that is exact on a device. Each gives the same values."""

import time
from functools import cache

import numpy as np
import torch
from torch import Tensor

from lion_core._backend import Formats
from lion_core._backends import cpu

from .ops import TorchOps

#: With its symmetry, the CPU kernel's product is about so many times as fast as float32's.
_KERNEL_SPEED = 2.5
_TRIAL_SIZE, _TRIAL_RUNS = 384, 3


@cache
def formats_on(device: torch.device, in_kernel: bool) -> Formats:
    """For kernels that are fused: the CPU's if `in_kernel`, else Triton's."""
    if not in_kernel:
        return Formats("bfloat16") if has_tensor_cores(device) else Formats()
    own = "int16" if cpu.has_int16_products() else None
    if _bfloat16_speed() > (_KERNEL_SPEED if own else 1):
        return Formats("bfloat16", "bfloat16", own)
    return Formats(own, "bfloat16", own) if own else Formats()


@cache
def has_tensor_cores(device: torch.device) -> bool:
    """Whether bfloat16 products can give float32 sums. cuBLAS may round others in parts."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    try:
        one = torch.zeros(1, 8, 8, dtype=torch.bfloat16, device=device)
        torch.bmm(one, one, out_dtype=torch.float32)
    except (TypeError, RuntimeError):  # Before torch 2.8, and in some builds for ROCm.
        return False
    return True


def _bfloat16_speed() -> float:
    """On this CPU, over float32's. It is 0 unless each sum is exact until its one rounding."""
    numbers = np.random.default_rng(0).integers(-200, 256, (1, _TRIAL_SIZE, _TRIAL_SIZE))
    x, ops = torch.from_numpy(numbers), TorchOps()

    def timed(dtype: str) -> tuple[float, Tensor]:
        own, times = ops.cast(x, dtype), []
        for _ in range(_TRIAL_RUNS):
            start = time.perf_counter()
            result = ops.short_product(own, own.mT, dtype)
            times.append(time.perf_counter() - start)
        return min(times), result

    (usual, exact), (short, rounded) = timed("float32"), timed("bfloat16")
    return usual / short if torch.equal(exact.bfloat16(), rounded) else 0
