"""Between a slot's values and its 8-bit codes, outside a step."""

from functools import cache

import torch
from torch import Tensor

from lion_core._backend import BLOCK, Layout, Shard
from lion_core._frontend import conversion, conversion_schedule

from . import sharding
from .runners.addresses import check_storage, has_memory
from .runners.choice import runner_for


def is_recoded(slot: Tensor, dtype: torch.dtype) -> bool:
    """Whether it goes from floats to codes, or back."""
    has_floats = slot.dtype.is_floating_point or dtype.is_floating_point
    return torch.int8 in (slot.dtype, dtype) and has_floats and slot.numel() >= BLOCK


def recoded(slot: Tensor, dtype: torch.dtype) -> Tensor:
    """The nearest codes, or their values, which bfloat16 holds exactly.

    Where shards split a block, every rank must ask.
    """
    check_storage("a slot", slot)
    result = torch.empty_like(slot, dtype=dtype, requires_grad=False)
    with torch.no_grad():
        if sharding.local(slot) is slot or sharding.holds_whole_blocks(slot):
            sharding.local(result).copy_(_swept(sharding.local(slot)))
            return result
        return sharding.placed_like(_swept(sharding.gathered(slot)).to(dtype), slot)


def are_cast_codes(slot: Tensor) -> bool:
    """Whether a loader has copied codes into a sharded float tensor. Every rank must ask."""
    if sharding.local(slot) is slot or not is_recoded(slot, torch.int8):
        return False
    if sharding.full_tensor((slot != slot.to(torch.int8)).sum()):
        return False
    codes = sharding.gathered(slot).to(torch.int8)
    return bool((_swept(_swept(codes)) == codes).float().mean() > 0.5)  # Other integers change.


def _swept(slot: Tensor) -> Tensor:
    is_coded = slot.dtype == torch.int8
    source = (slot if is_coded else slot.float()).contiguous().view(-1)
    result = torch.empty_like(source, dtype=torch.float32 if is_coded else torch.int8)
    if source.numel() and not source.is_meta:
        is_fused = source.is_cpu and has_memory(source) and _compiles(not is_coded)
        layout = Layout(conversion_schedule(not is_coded), [Shard.whole(source.shape)])
        runner = runner_for("fused" if is_fused else "per tensor", layout, slot.device)
        codes, values = (source, result) if is_coded else (result, source)
        list(runner.run({"codes": [codes], "values": [values]}, {}))
    return result.view(slot.shape)


@cache
def _compiles(encode: bool) -> bool:
    try:
        from lion_core._backends.cpu import obstacle
    except (ImportError, OSError):
        return False
    return not obstacle([conversion(encode)])
