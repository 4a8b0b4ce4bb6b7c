"""Presenting any tensor to a runner as one dense row of reals."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .runners.addresses import Operands, has_memory
from .sharding import local


def is_direct(tensors: Sequence[Tensor], small: Sequence[Tensor], row_major: bool) -> bool:
    """Whether a kernel can take this rank's parts, and the `small` slots, by their addresses."""
    shards = list(map(local, tensors))
    order = list(range(shards[0].ndim)) if row_major else _axes_by_stride(shards[0])
    return (
        all(has_memory(x) and x.layout == torch.strided for x in (*shards, *small))
        and not any(x.is_conj() or x.is_neg() for x in (*shards, *small))
        and all(x.shape == shards[0].shape and x.permute(order).is_contiguous() for x in shards)
        and all(x.is_contiguous() for x in small)
    )


def size_in_reals(tensor: Tensor) -> int:
    return tensor.numel() * (2 if tensor.is_complex() else 1)


def as_rows(operands: Operands, row_major: bool) -> tuple[Operands, list[tuple[Tensor, Tensor]]]:
    """Each operand as a 1-d view in the first one's memory order, or as a copy where none exists.

    Also returns the pairs of a tensor and its copy that must be written back after the step.
    """
    rows: Operands = {name: [] for name in operands}
    copies = []
    for tensors in zip(*operands.values(), strict=True):
        if all(map(_is_plain, tensors)):
            for row, tensor in zip(rows.values(), tensors, strict=True):
                row.append(tensor.detach().view(-1))
            continue
        order = _axes_by_stride(tensors[0])
        for name, tensor in zip(operands, tensors, strict=True):
            view = tensor.detach()
            view = view if row_major or view.ndim != len(order) else view.permute(order)
            dense = view.resolve_conj().resolve_neg().contiguous()
            if dense is not view and name != "grad":
                copies.append((view, dense))
            rows[name].append((torch.view_as_real(dense) if dense.is_complex() else dense).view(-1))
    return rows, copies


def _is_plain(x: Tensor) -> bool:
    is_real = type(x) in (Tensor, torch.nn.Parameter) and not (x.is_complex() or x.is_neg())
    return is_real and x.is_contiguous()


def _axes_by_stride(tensor: Tensor) -> list[int]:
    return sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
