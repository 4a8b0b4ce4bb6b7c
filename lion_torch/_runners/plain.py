"""Running a pass with plain torch operations, on any device, and without waiting for it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lion_core._backend import Function, Pass, call_on_scalars, chunks

from .addresses import Addresses, Operands
from .ops import TorchOps, compute, is_number
from .simplify import simplified

# Elements at a time. On a CPU the temporaries then stay in the cache.
_CPU_CHUNK, _DEVICE_CHUNK = 2**18, 2**25


class PlainRunner:
    """Takes 1-d operands in chunks: one tensor at a time, or small ones joined if `foreach`.

    Totals take fewest operations where tensors of one size are next to each other.
    """

    def __init__(
        self, sizes: Sequence[int], device: torch.device, foreach: bool, block: int = 1
    ) -> None:
        """A tensor that does not end with a whole `block` is the last in its row."""
        self._tensors, self._device = len(sizes), device
        limit = _CPU_CHUNK if device.type == "cpu" else _DEVICE_CHUNK
        self._buckets: list[_Bucket] = []
        for tensor, start, stop in chunks(sizes, limit).tolist():
            filled = self._buckets[-1].size if self._buckets else limit
            if not foreach or filled % block or filled + stop - start > limit:
                self._buckets.append(_Bucket())
            self._buckets[-1].add(tensor, start, stop, sizes[tensor])

    def prepare(self, sweep: Pass) -> None:
        pass

    def compute(self, function: Function, values: Mapping[str, Any]) -> dict[str, Any]:
        inputs = {name: values[name] for name in function.inputs}
        elsewhere = {name: x for name, x in inputs.items() if not getattr(x, "is_cpu", True)}
        return compute(function, inputs | {n: x.to(self._device) for n, x in elsewhere.items()})

    def locate(self, operands: Operands, addresses: Addresses | None = None) -> Operands:
        return operands

    def run(self, sweep: Pass, operands: Operands, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        ops = TorchOps(self._device)
        shared = call_on_scalars(ops, sweep.setup, inputs)
        body = simplified(sweep.body, {n: x.item() for n, x in shared.items() if is_number(x)})
        totals = {
            name: torch.zeros(self._tensors, dtype=getattr(torch, dtype), device=self._device)
            for name, kind in sweep.totals
            for dtype in ["int64" if kind == "reduce_sum" else body.outputs[name]]
        }
        kinds = dict(sweep.totals)
        for bucket in self._buckets:
            results = body(ops, bucket.inputs(operands, shared))
            for name in body.outputs:
                row = results.pop(name)  # A `where` may have chosen a scalar.
                row = row if row.ndim else ops.placed(row, self._device).expand(bucket.size)
                if name in kinds:
                    bucket.reduce(kinds[name], row, totals[name])
                else:
                    bucket.write(row, operands[name])
                del row
        return {name: total.long() for name, total in totals.items()}


class _Run(NamedTuple):
    """Consecutive whole tensors of one length, or a `piece` of one. In a row they are a matrix."""

    first: int
    stop: int
    length: int
    piece: slice | None

    @property
    def size(self) -> int:
        return (self.stop - self.first) * self.length


class _Bucket:
    """Pieces of tensors that are computed as one row."""

    def __init__(self) -> None:
        self.size = 0
        self._runs: list[_Run] = []

    def add(self, tensor: int, start: int, stop: int, size: int) -> None:
        run = _Run(tensor, tensor + 1, stop - start, None)
        if run.length < size:
            run = run._replace(piece=slice(start, stop))
        elif self._runs and self._runs[-1][1:] == (tensor, size, None):
            run = run._replace(first=self._runs.pop().first)
        self._runs.append(run)
        self.size += stop - start

    def inputs(self, operands: Operands, shared: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return _Lazy(lambda x: self._spread(shared[x]) if x in shared else self._read(operands[x]))

    def write(self, row: Tensor, tensors: list[Tensor]) -> None:
        views = self._views(tensors)
        torch._foreach_copy_(views, row.split(list(map(Tensor.numel, views))))

    def reduce(self, kind: str, row: Tensor, totals: Tensor) -> None:
        """Into each tensor's total."""
        for run, matrix in self._matrices(row):
            own = totals[run.first : run.stop]
            if kind == "reduce_sum" and run.piece:
                own.add_(matrix.sum(1))
            elif kind == "reduce_sum":
                torch.sum(matrix, 1, dtype=own.dtype, out=own)
            elif run.piece:
                torch.maximum(own, matrix.amax(1), out=own)
            else:
                torch.amax(matrix, 1, out=own)

    def _read(self, tensors: list[Tensor]) -> Tensor:
        views = self._views(tensors)
        return torch.cat(views) if len(views) > 1 else views[0]

    def _spread(self, value: Tensor) -> Tensor:
        """From a value for each tensor, or one for all, to what combines with a row."""
        if not value.ndim:
            return value
        if self._runs[0].length == self.size:
            return value[self._runs[0].first]
        row = value.new_empty(self.size)
        for run, matrix in self._matrices(row):
            matrix.copy_(value[run.first : run.stop, None])
        return row

    def _views(self, tensors: list[Tensor]) -> list[Tensor]:
        return [
            tensor[run.piece] if run.piece else tensor
            for run in self._runs
            for tensor in tensors[run.first : run.stop]
        ]

    def _matrices(self, row: Tensor) -> list[tuple[_Run, Tensor]]:
        parts = zip(self._runs, row.split([run.size for run in self._runs]), strict=True)
        return [(run, part.view(-1, run.length)) for run, part in parts]


class _Lazy(dict[str, Tensor]):
    """Makes a value when it is asked for and keeps none, so that a row is freed once it is used."""

    def __init__(self, make: Callable[[str], Tensor]) -> None:
        self._make = make

    def __missing__(self, name: str) -> Tensor:
        return self._make(name)
