"""CUDA graphs, which replay a step's kernels without running its Python."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lion_core._util.checks import MAX_COUNT

from .unsupported import Unsupported


class _Uncapturable(Unsupported, RuntimeError):
    pass


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def refuse_capture(need: str) -> None:
    """Refuse a step that every replay would repeat with today's counts and state."""
    if is_capturing():
        raise _Uncapturable(f"a step can be captured in a CUDA graph only {need}")


def on_device(count: int | Tensor, device: torch.device) -> Tensor:
    """A count that a graph can advance. One that is there already stays the same tensor."""
    with torch.inference_mode(False):
        return torch.as_tensor(count, dtype=torch.int64, device=device)


def advance(holders: Sequence[dict], key: str) -> None:
    """Add 1 to a count in each dict, whether it is a number or a tensor."""
    tensors = {}
    for holder in holders:
        count = holder[key]
        if isinstance(count, Tensor):
            tensors[id(count)] = count  # A copy of a group shares it.
        elif count < MAX_COUNT:
            holder[key] = count + 1
    advance_tensors(list(tensors.values()))


def advance_tensors(counts: list[Tensor]) -> None:
    if counts:
        torch._foreach_add_(counts, 1)
        torch._foreach_clamp_max_(counts, MAX_COUNT)
