"""Tensors that are spread over ranks, and the wrappers that spread them."""

import gc
import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lion_core._backend import BLOCK, Program, Shard

from .private import is_share_of, specs_and_shards

#: The process groups over which a tensor is split: none for a tensor that each rank holds whole.
Groups = tuple[Any, ...]
PLAIN = Tensor, torch.nn.Parameter


class Peers(NamedTuple):
    """Ranks that each update other tensors, and a device for each program with totals."""

    group: Any
    programs: dict[Program, torch.device]


def _loaded_class(module: str, name: str) -> Any:
    """A class of torch's, without the cost of importing it. If it is not loaded, nothing is one."""
    return getattr(sys.modules.get(f"torch.distributed.{module}"), name, ())


def _is_dtensor(tensor: Tensor) -> bool:
    return type(tensor) not in PLAIN and isinstance(tensor, _loaded_class("tensor", "DTensor"))


def local(tensor: Any) -> Tensor:
    """The part of a tensor that this rank holds."""
    return shards_of([tensor])[0] if _is_dtensor(tensor) else tensor


def shards_of(tensors: Sequence[Any]) -> list[Tensor]:
    """`local` for many DTensors."""
    found = specs_and_shards(tensors)
    return found[1] if found else [x.to_local() if _is_dtensor(x) else x for x in tensors]


def placement(tensor: Any) -> Any:
    return (tensor.device_mesh, tensor.placements) if _is_dtensor(tensor) else None


def dense_like(grad: Any, param: Tensor) -> Tensor:
    """A gradient that lies as its parameter does. Tensor parallelism may leave one partial.

    Making a sparse gradient dense sums its repeated indices.
    """
    if placement(grad) != placement(param):
        grad = grad.redistribute(*placement(param))
    return grad if grad.layout == torch.strided else grad.to_dense()


def awaited(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor, once it has arrived."""
    shard: Any = local(tensor)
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
    """The whole tensor, contiguous. It is the tensor itself if that is so already."""
    return awaited(full_tensor(tensor)).resolve_neg().contiguous()


def groups_of(param: Any) -> Groups:
    if not _is_dtensor(param):
        return ()
    axes = [axis for axis, kind in enumerate(param.placements) if not kind.is_replicate()]
    return tuple(param.device_mesh.get_group(axis) for axis in axes)


def cuts_of(param: Any) -> dict[int, list[int]] | None:
    """For each axis that is split, the mesh's axes in the order in which they cut it.

    None unless each rank holds one box of the elements. All ranks answer alike.
    """
    cuts: dict[int, list[int]] = {}
    for axis, kind in reversed(list(enumerate(param.placements if _is_dtensor(param) else ()))):
        if kind.is_replicate():
            continue
        if not hasattr(kind, "dim"):
            return None
        later, factor = cuts.setdefault(kind.dim % param.ndim, []), getattr(kind, "split_factor", 1)
        if factor > 1 and factor != math.prod(map(param.device_mesh.size, later)):
            return None
        # FSDP2 cuts tensor parallelism's shard, although its axis of the mesh comes first.
        later.insert(len(later) if factor > 1 else 0, axis)
    return cuts


def shard_of(param: Any) -> Shard:
    """Of a tensor that has `cuts_of`. Each cuts as `torch.chunk` does."""
    sizes, starts = list(param.shape), [0] * param.ndim
    for dim, axes in (cuts_of(param) or {}).items():
        for axis in axes:
            share = -(-sizes[dim] // param.device_mesh.size(axis))
            start = min(share * param.device_mesh.get_local_rank(axis), sizes[dim])
            sizes[dim], starts[dim] = min(share, sizes[dim] - start), starts[dim] + start
    return Shard(tuple(param.shape), tuple(sizes), tuple(starts))


def holds_whole_blocks(param: Any) -> bool:
    """Whether every rank's memory is a row of whole blocks of an 8-bit slot. All answer alike."""
    if (cuts := cuts_of(param)) is None or not param.is_contiguous():
        return False
    if not cuts:
        return True
    last = max(cuts)
    share, uneven = divmod(param.shape[last], math.prod(map(param.device_mesh.size, cuts[last])))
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
        joined = torch.cat(parts).long()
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


def zero_of(groups: Any) -> Any:
    """The ZeroRedundancyOptimizer that gives a rank's optimizer these groups, if one does.

    They hold only some of the tensors and do not say so, while clipping by the global norm needs
    the gradients of all. It passes no reference to itself, so its class's instances are asked.
    """
    kind = _loaded_class("optim", "ZeroRedundancyOptimizer")
    is_share = isinstance(groups, list) and groups and isinstance(groups[0], dict)
    if not (is_share and kind and torch.distributed.is_initialized()):
        return None
    return next((zero for zero in instances_of(kind) if is_share_of(zero, groups[0])), None)


def instances_of(kind: type) -> list[Any]:
    """All that are alive, also of subclasses. It searches the heap."""
    kinds = [kind]
    for each in kinds:
        kinds += each.__subclasses__()
    return [x for x in gc.get_referrers(*kinds) if type(x) in kinds]
