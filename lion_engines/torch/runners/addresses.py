"""Where tensors lie in memory: whether it is there at all, and whether they share it."""

from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ..private import guard_for, has_modes, is_zero_tensor, specs_and_shards
from ..sharding import PLAIN, local, placement

#: "param", "grad" and the slots, each with one tensor for every parameter of a batch.
Operands = dict[str, list[Tensor]]
#: For each of those, where its tensors begin.
Addresses = dict[str, array]


def has_memory(tensor: Tensor) -> bool:
    """False for a wrapper around other tensors, and for autograd's zeros that take no space."""
    return not (is_wrapper(tensor) or is_zero_tensor(tensor))


def is_wrapper(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_tracing() -> bool:
    """Whether new tensors are stand-ins without memory, as under `FakeTensorMode`."""
    return has_modes() and not has_memory(torch.empty(0, device="cpu"))


def refuse_real(params: Sequence[Tensor]) -> None:
    """While tracing, a kernel would still write to real parameters, and their state be fake."""
    if any(has_memory(local(param)) for param in params):
        raise RuntimeError("a step under a fake tensor mode cannot update real parameters")


def check_storage(what: str, tensor: Tensor) -> None:
    """Refuse a tensor that reaches past its storage. torch's own operations would crash on it."""
    tensor = local(tensor)
    if _has_address(tensor) and not _fits_storage(tensor):
        raise ValueError(
            f"the storage of {what} has been freed or shrunk: "
            f"it has {tensor.untyped_storage().nbytes()} bytes, for the shape {tuple(tensor.shape)}"
        )


def plain_form(x: Any) -> tuple[Any, ...] | None:
    """The dtype, device, shape and strides of a plain tensor that lies in its storage as it is."""
    is_plain = type(x) in PLAIN and _is_strided(x) and not (x.is_conj() or x.is_neg())
    if not is_plain or is_zero_tensor(x) or not _fits_storage(x):
        return None
    return x.dtype, x.device, x.shape, x.stride()


def addresses_of(tensors: Sequence[Tensor]) -> array:
    return array("q", list(map(Tensor.data_ptr, tensors)))


def overlap_turns(tensors: Sequence[Tensor]) -> list[int]:
    """For each tensor, how many earlier ones lie in its stretch of overlapping memory."""
    spans = sorted(
        (x.get_device(), x.data_ptr(), _span(x), at)
        for at, x in enumerate(map(local, tensors))
        if _has_address(x) and x.numel()
    )
    stretches: list[list[int]] = []
    end = (-1, 0)
    for device, start, size, at in spans:
        if not stretches or (device, start) >= end:
            stretches.append([])
        stretches[-1].append(at)
        end = max(end, (device, start + size))
    turns = {at: turn for stretch in stretches for turn, at in enumerate(sorted(stretch))}
    return [turns.get(at, 0) for at in range(len(tensors))]


class Watch:
    """Follows the tensors of some operands, in one list, from step to step.

    Attributes:
        addresses: Of this rank's parts, as of the last look. None unless all have one.
        has_moved: Whether a tensor was new or had moved at the last look. Resizing moves it.
    """

    def __init__(self, names: Sequence[str], tensors: Sequence[Tensor]) -> None:
        self._names, self.has_moved = names, True
        self._places = [at for at, x in enumerate(tensors) if placement(x)]
        self._specs: Any
        self._specs, shards = self._local(tensors) if self._places else (None, tensors)
        self._guard = None if self._places and not self._specs else _guard_for(shards)
        self._starts: list[int] | None = None
        self._extents: Any = None
        self.addresses: Addresses | None = None
        if all(map(_has_address, shards)):
            self._note(list(map(Tensor.data_ptr, shards)))

    def follow(self, tensors: Sequence[Tensor]) -> bool:
        """False unless each still has its type, dtype, shape, strides, sharding and memory."""
        if self._specs:
            specs, tensors = self._local(tensors)
            if specs != self._specs:
                return False
        if not (self._guard and self._guard(*tensors)):
            return False
        starts = self._starts and list(map(Tensor.data_ptr, tensors))
        self.has_moved = starts != self._starts
        if starts and self.has_moved:
            # Gradients may move on every step, but their storages seldom differ from the last.
            sizes = list(map(UntypedStorage.nbytes, map(Tensor.untyped_storage, tensors)))
            extents = sizes, list(map(Tensor.storage_offset, tensors))
            if extents != self._extents and not all(map(_fits_storage, tensors)):
                return False
            self._extents = extents
            self._note(starts)
        return True

    def _note(self, starts: list[int]) -> None:
        self.addresses = by_operand(self._names, array("q", starts))
        self._starts = starts

    def _local(self, tensors: Sequence[Tensor]) -> tuple[Any, Sequence[Tensor]]:
        """How the DTensors are spread, if they show that, and the list with their shards."""
        specs, own = specs_and_shards([tensors[at] for at in self._places]) or (None, ())
        shards = list(tensors)
        for at, shard in zip(self._places, own, strict=False):
            shards[at] = shard
        return specs, shards if specs else list(map(local, tensors))


def by_operand(names: Sequence[str], items: Any) -> dict[str, Any]:
    """The parts of a list that has one operand after the other."""
    if len(names) == 1:
        return {names[0]: items}
    count = len(items) // len(names)
    return {name: items[at * count : (at + 1) * count] for at, name in enumerate(names)}


def _guard_for(tensors: Sequence[Tensor]) -> Any:
    if all(map(_is_strided, tensors)):
        return guard_for(tensors)
    forms = list(map(_sparse_form, tensors))
    return (lambda *now: list(map(_sparse_form, now)) == forms) if all(forms) else None


def _sparse_form(x: Tensor) -> Any:
    return x.is_sparse and (type(x), x.dtype, x.shape, x.device, x.sparse_dim())


def _is_strided(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided


def _has_address(tensor: Tensor) -> bool:
    return (tensor.is_cpu or tensor.is_cuda) and _is_strided(tensor) and has_memory(tensor)


def _fits_storage(tensor: Tensor) -> bool:
    span = _span(tensor)
    start = int(tensor.storage_offset()) * tensor.itemsize
    return not span or start + span <= tensor.untyped_storage().nbytes()


def _span(tensor: Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if tensor.is_contiguous() or not tensor.numel():
        return tensor.nbytes
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize
