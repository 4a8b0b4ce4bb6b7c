"""Tensors that are spread over ranks, and the wrappers that spread them."""

import inspect
import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lion_core._backend import BLOCK

from .._torch_private import specs_and_shards

#: The process groups over which a tensor is split: none for a tensor that each rank holds whole.
Groups = tuple[Any, ...]


class Peers(NamedTuple):
    """Ranks that each update other tensors, and a device for each precision that they clip in."""

    group: Any
    devices: dict[str, torch.device]


def _loaded_class(module: str, name: str) -> Any:
    """A class of torch's, without the cost of importing it. If it is not loaded, nothing is one."""
    return getattr(sys.modules.get(f"torch.distributed.{module}"), name, ())


def _is_dtensor(tensor: Tensor) -> bool:
    return type(tensor) is not Tensor and isinstance(tensor, _loaded_class("tensor", "DTensor"))


def local(tensor: Any) -> Tensor:
    """The part of a tensor that this rank holds."""
    return tensor.to_local() if _is_dtensor(tensor) else tensor


def shards_of(tensors: Sequence[Tensor]) -> list[Tensor]:
    """`local` for many DTensors."""
    found = specs_and_shards(tensors)
    return found[1] if found else list(map(local, tensors))


def placement(tensor: Any) -> Any:
    return (tensor.device_mesh, tensor.placements) if _is_dtensor(tensor) else None


def shard_like(grad: Any, param: Tensor) -> Tensor:
    """The part of a gradient for this rank's part of the parameter, once it has arrived.

    Tensor parallelism may leave a gradient partial.
    """
    same = placement(grad) == placement(param)
    shard: Any = local(grad if same else grad.redistribute(*placement(param)))
    return shard.wait() if hasattr(shard, "wait") else shard


def arrived(grad: Tensor, otherwise: Tensor) -> Tensor:
    """This rank's part of a gradient. One that is on its way will be plain, and has a stand-in."""
    shard = local(grad)
    return otherwise if shard is not grad and hasattr(shard, "wait") else shard


def placed_like(whole: Tensor, param: Any) -> Tensor:
    """A copy with the parameter's device, strides and sharding, of what every rank has whole."""
    if _is_dtensor(param) and not _is_dtensor(whole):
        copies = [_loaded_class("tensor", "Replicate")()] * param.device_mesh.ndim
        replicated = param.from_local(whole.to(param.device), param.device_mesh, copies)
        whole = replicated.redistribute(*placement(param))
    return torch.empty_like(param, dtype=whole.dtype, requires_grad=False).copy_(whole)


def full_tensor(tensor: Any) -> Any:
    """Of a DTensor; any other is whole already. Collectives take no int16, which a carry is."""
    if not _is_dtensor(tensor):
        return tensor
    return (
        tensor.int().full_tensor().short() if tensor.dtype == torch.int16 else tensor.full_tensor()
    )


def gathered(tensor: Any) -> Tensor:
    """The whole tensor, dense and contiguous. It is the tensor itself if that is so already."""
    whole = full_tensor(tensor)
    whole = whole.wait() if hasattr(whole, "wait") else whole
    return (whole if whole.layout == torch.strided else whole.to_dense()).resolve_neg().contiguous()


def groups_of(param: Any) -> Groups:
    if not _is_dtensor(param):
        return ()
    axes = [axis for axis, kind in enumerate(param.placements) if not kind.is_replicate()]
    return tuple(param.device_mesh.get_group(axis) for axis in axes)


def holds_whole_blocks(param: Any) -> bool:
    """Whether every rank's memory is a row of whole blocks of an 8-bit slot. All answer alike."""
    ways: dict[int, int] = {}
    for axis, kind in enumerate(param.placements if _is_dtensor(param) else ()):
        if not kind.is_replicate():
            pieces = param.device_mesh.size(axis) * getattr(kind, "split_factor", 1)
            ways[kind.dim % param.ndim] = ways.get(kind.dim % param.ndim, 1) * pieces
    if not ways or not param.is_contiguous():
        return param.is_contiguous()
    last = max(ways)
    share, uneven = divmod(param.shape[last], ways[last])
    return (1 if uneven else share) * math.prod(param.shape[last + 1 :]) % BLOCK == 0


def combine_shards(totals: Sequence[tuple[Groups, str, Tensor]]) -> None:
    """Turn this rank's totals into those of whole tensors, in place.

    It takes one collective for each process group and kind of total, however many tensors.
    """
    due: dict[tuple[Any, str], list[Tensor]] = {}
    for groups, kind, total in totals:
        for group in groups:
            due.setdefault((group, kind), []).append(total)
    for (group, kind), parts in due.items():
        joined = torch.cat(parts)
        how = (
            torch.distributed.ReduceOp.SUM
            if kind == "reduce_sum"
            else torch.distributed.ReduceOp.MAX
        )
        torch.distributed.all_reduce(joined, how, group)
        torch._foreach_copy_(parts, joined.split([len(part) for part in parts]))


def gradients_are_zero(params: Sequence[Any]) -> bool:
    """Whether all gradients are zero on all ranks. Every rank gets the same answer."""
    moved = [local(param.grad).bool().sum().reshape(1) for param in params]
    combine_shards([(groups_of(p), "reduce_sum", n) for p, n in zip(params, moved, strict=True)])
    return not any(moved)


def enclosing_zero() -> Any:
    """The ZeroRedundancyOptimizer that is building the caller, if one is.

    It gives each rank's optimizer only some of the tensors and does not say so, while clipping by
    the global norm needs the gradients of all.
    """
    zero = _loaded_class("optim", "ZeroRedundancyOptimizer")
    frame = inspect.currentframe() if zero else None
    while frame is not None:
        if frame.f_code.co_name == "__init__" and isinstance(frame.f_locals.get("self"), zero):
            return frame.f_locals["self"]
        frame = frame.f_back
    return None
