"""Running a pass with plain torch operations, on any device."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lion_core._backend import Pass, call_on_scalars, chunks

from .addresses import Addresses, Operands
from .ops import TorchOps, compute, reduced

# Elements at a time. On a CPU the temporaries then stay in the cache.
_CPU_CHUNK, _DEVICE_CHUNK = 2**18, 2**24
_SCATTER = {"reduce_max": "amax", "reduce_sum": "sum"}


class PlainRunner:
    """Takes 1-d operands in chunks: one tensor at a time, or small ones joined if `foreach`."""

    compute = staticmethod(compute)

    def __init__(self, sizes: Sequence[int], device: torch.device, foreach: bool) -> None:
        self._tensors, self._device, self._ops = len(sizes), device, TorchOps()
        limit = _CPU_CHUNK if device.type == "cpu" else _DEVICE_CHUNK
        self._buckets: list[_Bucket] = []
        for tensor, start, stop in chunks(sizes, limit).tolist():
            if not (foreach and self._buckets and self._buckets[-1].size + stop - start <= limit):
                self._buckets.append(_Bucket(device))
            self._buckets[-1].add(tensor, slice(start, stop))

    def prepare(self, sweep: Pass) -> None:
        pass

    def locate(self, operands: Operands, addresses: Addresses | None = None) -> Operands:
        return operands

    def run(self, sweep: Pass, operands: Operands, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        shared = call_on_scalars(self._ops, sweep.setup, inputs)
        totals = {
            name: torch.zeros(self._tensors, dtype=torch.int64, device=self._device)
            for name, _ in sweep.totals
        }
        for bucket in self._buckets:
            bucket.run(self._ops, sweep, operands, shared, totals)
        return totals


class _Bucket:
    """Pieces of tensors that are computed as one."""

    def __init__(self, device: torch.device) -> None:
        self.size = 0
        self._device = device
        self._pieces: list[tuple[int, slice]] = []

    def add(self, tensor: int, piece: slice) -> None:
        self._pieces.append((tensor, piece))
        self.size += piece.stop - piece.start

    def run(
        self,
        ops: TorchOps,
        sweep: Pass,
        operands: Operands,
        shared: dict[str, Tensor],
        totals: dict[str, Tensor],
    ) -> None:
        joined = len(self._pieces) > 1
        owner: Any = self._pieces[0][0]  # The tensor that each element belongs to.
        if joined and (totals or any(value.ndim for value in shared.values())):
            owner = torch.repeat_interleave(*self._index, output_size=self.size)

        values = {name: value[owner] if value.ndim else value for name, value in shared.items()}
        for name in sweep.operands:
            views = self._views(operands[name])
            values[name] = torch.cat(views) if joined else views[0]
        results = sweep.body(ops, values)  # A `where` may have chosen a scalar.
        results = {name: x if x.ndim else x.expand(self.size) for name, x in results.items()}

        for name, kind in sweep.totals:
            part = results.pop(name)
            index, part = (owner, part.long()) if joined else (self._index[0], reduced(kind, part))
            totals[name].scatter_reduce_(0, index, part, _SCATTER[kind])
        for name, result in results.items():
            views = self._views(operands[name])
            torch._foreach_copy_(views, result.split([len(view) for view in views]))

    def _views(self, tensors: list[Tensor]) -> list[Tensor]:
        return [tensors[at][piece] for at, piece in self._pieces]

    @cached_property
    def _index(self) -> tuple[Tensor, Tensor]:
        """Each piece's tensor and length."""
        rows = [(at, piece.stop - piece.start) for at, piece in self._pieces]
        tensors, lengths = torch.tensor(rows, device=self._device).T.contiguous()
        return tensors, lengths
