"""Where tensors lie in memory: whether it is there at all, and whether they share it."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from ..private import guard_for, is_zero_tensor, specs_and_shards
from ..sharding import local, placement

#: "param", "grad" and the slots, each with one tensor for every parameter of a batch.
Operands = dict[str, list[Tensor]]
#: For each of those, where its tensors begin.
Addresses = dict[str, np.ndarray]


def has_memory(tensor: Tensor) -> bool:
    """False for a wrapper around other tensors, and for autograd's zeros that take no space."""
    return not (is_wrapper(tensor) or is_zero_tensor(tensor))


def is_wrapper(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_tracing() -> bool:
    """Whether new tensors are stand-ins without memory, as under `FakeTensorMode`."""
    return not has_memory(torch.empty(0, device="cpu"))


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


def addresses_of(tensors: Sequence[Tensor]) -> np.ndarray:
    return _array(map(Tensor.data_ptr, tensors), len(tensors))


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
    """Follows one operand's tensors from step to step. A storage moves when it is resized.

    Attributes:
        addresses: Of this rank's parts, as of the last look. None unless all have one.
        has_moved: Whether a tensor had moved at the last look.
    """

    def __init__(self, tensors: list[Tensor]) -> None:
        shards = list(map(local, tensors))
        found = specs_and_shards(tensors) if placement(tensors[0]) else None
        self._specs = found and found[0]
        is_known = (found or not placement(tensors[0])) and all(map(_is_strided, shards))
        self._guard = guard_for(shards) if is_known else None
        self.addresses = addresses_of(shards) if all(map(_has_address, shards)) else None
        self.has_moved = False
        self._spans: np.ndarray | None = None

    def follow(self, tensors: list[Tensor]) -> bool:
        """Look again. False unless each has its type, dtype, shape, strides, sharding and memory.

        Sparse tensors are never taken for the same.
        """
        self.has_moved = False
        if self._specs:
            specs, tensors = specs_and_shards(tensors) or (None, tensors)
            if specs != self._specs:
                return False
        if not (self._guard and self._guard(*tensors)):
            return False
        if self.addresses is None:
            return True
        if (now := addresses_of(tensors)).tobytes() != self.addresses.tobytes():
            if not self._are_whole(tensors):
                return False
            self.addresses, self.has_moved = now, True
        return True

    def _are_whole(self, tensors: list[Tensor]) -> bool:
        """`_fits_storage` for all at once, since gradients may move on every step."""
        count = len(tensors)
        if self._spans is None:
            self._spans = _array(map(_span, tensors), count)
        starts = _array(map(Tensor.storage_offset, tensors), count) * tensors[0].itemsize
        sizes = _array(map(UntypedStorage.nbytes, map(Tensor.untyped_storage, tensors)), count)
        return bool(np.all((self._spans == 0) | (starts + self._spans <= sizes)))


def _array(numbers: Iterable[Any], count: int) -> np.ndarray:
    return np.fromiter(numbers, np.int64, count)


def _is_strided(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided


def _has_address(tensor: Tensor) -> bool:
    on_known_device = tensor.is_cpu or tensor.is_cuda
    return on_known_device and _is_strided(tensor) and has_memory(tensor)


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
