"""Presenting any tensor to a runner as one dense row of reals."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._runners.addresses import Operands, has_memory
from .sharding import local, shard_like


def is_direct(tensors: Sequence[Tensor]) -> bool:
    """Whether a kernel can pair the elements of this rank's parts by their addresses alone."""
    shards = list(map(local, tensors))
    order = _axes_by_stride(shards[0])
    return all(
        has_memory(tensor)
        and tensor.shape == shards[0].shape
        and tensor.layout == torch.strided
        and not (tensor.is_conj() or tensor.is_neg())
        and tensor.permute(order).is_contiguous()
        for tensor in shards
    )


def size_in_reals(tensor: Tensor) -> int:
    return local(tensor).numel() * (2 if tensor.is_complex() else 1)


def as_rows(
    operands: Operands, row_major: bool = False
) -> tuple[Operands, list[tuple[Tensor, Tensor]]]:
    """Each operand as a 1-d view in its parameter's memory order, or as a copy where none exists.

    8-bit slots need `row_major` order. Also returns the pairs of a tensor and its copy that must be
    written back after the step.
    """
    rows: Operands = {name: [] for name in operands}
    copies = []
    for at, param in enumerate(operands["param"]):
        plain = [tensors[at] for tensors in operands.values()]
        if all(_is_plain(x) and x.shape == param.shape for x in plain):
            for row, tensor in zip(rows.values(), plain, strict=True):
                row.append(tensor.detach().view(-1))
            continue
        order = list(range(param.ndim)) if row_major else _axes_by_stride(local(param))
        for name, tensors in operands.items():
            tensor = tensors[at]
            if name == "grad":  # Making a sparse gradient dense sums its repeated indices.
                tensor = shard_like(tensor, param)
                tensor = tensor if tensor.layout == torch.strided else tensor.to_dense()
            if local(tensor).shape != local(param).shape:
                raise ValueError(
                    f"this rank holds {tuple(local(param).shape)} of a parameter, "
                    f"but {tuple(local(tensor).shape)} of its {name!r}"
                )
            view = local(tensor).detach().permute(order)
            dense = view.resolve_conj().resolve_neg().contiguous()
            if dense is not view and name != "grad":
                copies.append((view, dense))
            rows[name].append((torch.view_as_real(dense) if dense.is_complex() else dense).view(-1))
    return rows, copies


def _is_plain(x: Tensor) -> bool:
    is_real = type(x) in (Tensor, torch.nn.Parameter) and not (x.is_complex() or x.is_neg())
    return is_real and x.layout == torch.strided and x.is_contiguous()


def _axes_by_stride(tensor: Tensor) -> list[int]:
    return sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
