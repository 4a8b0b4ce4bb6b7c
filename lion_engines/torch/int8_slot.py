"""An 8-bit slot as scripts see it in `optimizer.state`: a float32 tensor of a byte an element.

Its codes are no numbers, so every operation gets the values, and what it writes is encoded again.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lion_core._backend import BLOCK

from .codes import recoded
from .private import NO_TORCH_FUNCTION, arguments_written, mapped, set_data, wrapper_tensor
from .runners.addresses import has_memory
from .sharding import local


class Int8Slot(Tensor):
    """A slot, or a view of one, whose strides and offset count the slot's elements in order.

    Attributes:
        codes: What a step reads and writes. Only a whole slot has it.
    """

    codes: Tensor
    _stored: Tensor
    __torch_function__ = NO_TORCH_FUNCTION

    def __new__(cls, codes: Tensor, view: Tensor | None = None) -> "Int8Slot":
        whole = torch.empty(codes.shape, dtype=torch.float32, device="meta")
        slot = wrapper_tensor(cls, whole if view is None else view, codes.device)
        slot._stored = codes
        if _geometry(slot) == _geometry(whole):
            slot.codes = codes
        return slot

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        first: Any = args[0] if args else None
        if torch.Tag.inplace_view in op.tags:
            raise RuntimeError(f"an int8 slot takes no {name}: put a new tensor in its place")
        if isinstance(first, cls) and op.is_view:
            outline = torch.empty(first._stored.shape, dtype=first.dtype, device="meta")
            views = op(outline.as_strided(*_geometry(first)), *args[1:], **kwargs)
            return mapped(Tensor, first._view, views)
        if isinstance(first, cls) and hasattr(first, "codes"):  # These need no values.
            dtype = kwargs.get("dtype") or first.dtype
            if name == "zero_":
                first.codes.zero_()
                return first
            if name == "_to_copy" and dtype == first.dtype:
                return cls(op(first.codes, **kwargs | {"dtype": torch.int8}))
            if name == "zeros_like":
                return op(first.codes, **kwargs | {"dtype": dtype})
        plain_args, plain_kwargs = mapped(cls, cls.numbers, (args, kwargs))
        result = op(*plain_args, **plain_kwargs)
        written = (
            arguments_written(op, args, kwargs),
            arguments_written(op, plain_args, plain_kwargs),
        )
        for slot, new in zip(*written, strict=True):
            if isinstance(slot, cls):
                slot._write(new)
                result = slot if result is new else result
        return result

    def numbers(self) -> Tensor:
        """Its values, in a plain tensor of their own."""
        if hasattr(self, "codes"):
            return recoded(self.codes, self.dtype)
        codes, offset = self._blocks()
        return recoded(codes, self.dtype).contiguous().as_strided(self.shape, self.stride(), offset)

    def _write(self, new: Tensor) -> None:
        if new.shape != self.shape:
            raise RuntimeError("an int8 slot cannot be resized: put a new tensor in its place")
        codes, values = self._stored, new
        if not hasattr(self, "codes"):
            codes, offset = self._blocks()
            values = recoded(codes, self.dtype).contiguous()
            values.as_strided(self.shape, self.stride(), offset).copy_(new)
        codes.copy_(recoded(values, torch.int8))

    def _blocks(self) -> tuple[Tensor, int]:
        """The codes of the blocks that a view lies in, and its offset in those."""
        codes, first = self._stored, int(self.storage_offset())
        if not (codes.is_contiguous() and self.numel()):
            return codes, first
        last = first + sum((n - 1) * x for n, x in zip(self.shape, self.stride(), strict=True))
        final = (codes.numel() // BLOCK - 1) * BLOCK  # That block takes what is left over.
        start = min(first - first % BLOCK, final)
        stop = codes.numel() if last >= final else last - last % BLOCK + BLOCK
        return codes.view(-1)[start:stop], first - start

    def _view(self, outline: Tensor) -> "Int8Slot":
        view = Int8Slot(self._stored, outline)
        is_sharded = local(self._stored) is not self._stored
        if outline.dtype != self.dtype or (is_sharded and not hasattr(view, "codes")):
            raise RuntimeError("this view of an int8 slot is not supported: clone() the slot")
        return view

    # What torch answers without a dispatch.

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, new: Tensor) -> None:
        if not hasattr(self, "codes") or new.numel() < BLOCK:
            raise RuntimeError("this int8 slot takes no new data: put a new tensor in its place")
        codes = unwrapped(new)
        codes = codes if codes.dtype == torch.int8 else recoded(codes, torch.int8)
        set_data(self, Int8Slot(codes))
        self.codes = self._stored = codes

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self.numel()

    def element_size(self) -> int:
        return 1

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._stored.untyped_storage()

    def tolist(self) -> list[Any]:
        return self.numbers().tolist()

    def numpy(self, *, force: bool = False) -> np.ndarray:
        array = self.numbers().numpy(force=force)
        array.flags.writeable = False  # It would not reach the slot.
        return array

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        if local(self._stored) is not self._stored:  # Its values may need every rank.
            return f"Int8Slot(sharded, size={tuple(self.shape)})"
        return f"Int8Slot({self.numbers()})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        if hasattr(self, "codes"):
            return Int8Slot, (self.codes,)
        return self.numbers().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return Int8Slot(self.codes.clone()) if hasattr(self, "codes") else self.numbers()


def unwrapped(slot: Any) -> Any:
    """The codes of a whole `Int8Slot`, the values of a view of one, or else the argument."""
    if not isinstance(slot, Int8Slot):
        return slot
    return slot.codes if hasattr(slot, "codes") else slot.numbers()


def saved_values(slot: Int8Slot) -> Tensor:
    """In a plain tensor, which every loader takes for what it is."""
    plain = unwrapped(slot)
    return recoded(plain, torch.bfloat16) if plain.dtype == torch.int8 else plain


def wrap(state: dict[str, Any], names: Iterable[str], old: Mapping[str, Any] | None = None) -> None:
    """Hide the codes of these slots, in the `old` state's wrappers where it has them."""
    for name in names:
        codes, before = state[name], (old or {}).get(name)
        if getattr(before, "codes", None) is codes:
            state[name] = before
        elif has_memory(local(codes)):  # Not while tracing.
            state[name] = Int8Slot(codes)


def _geometry(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.stride(), x.storage_offset()
