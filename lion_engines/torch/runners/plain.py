"""A schedule without shapes in plain operations, on any device, and without waiting for it."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from lion_core._backend import BLOCK, Exchange, Function, Layout, Loop, chunks

from .addresses import Addresses, Operands
from .ops import TorchOps, compute, is_number, set_up
from .runner import Inputs, Part, Runner, Values
from .simplify import simplified

# Elements at a time. On a CPU the temporaries then stay in the cache.
_CPU_CHUNK, _DEVICE_CHUNK = 2**18, 2**25


class PlainRunner(Runner):
    """Takes 1-d operands in chunks: one tensor at a time, or small ones joined if `foreach`.

    Sums take fewest operations where tensors of one size are next to each other.
    """

    def __init__(self, layout: Layout, device: torch.device, foreach: bool) -> None:
        """With 8-bit slots, a tensor whose last block is long is the last in its row."""
        super().__init__(layout, device)
        loops, limit = self._schedule.loops, _CPU_CHUNK if device.type == "cpu" else _DEVICE_CHUNK
        block = BLOCK if any(loop.kernel.body.has_blocks for loop in loops) else 1
        sizes = layout.loop_sizes(loops[0])[:, 0].tolist()
        self._buckets: list[_Bucket] = []
        for tensor, start, stop in chunks(sizes, limit).tolist():
            filled = self._buckets[-1].size if self._buckets else limit
            if not foreach or filled % block or filled + stop - start > limit:
                self._buckets.append(_Bucket())
            self._buckets[-1].add(tensor, start, stop, sizes[tensor])

    def scalars(self, function: Function, inputs: Inputs) -> Values:
        return compute(function, inputs[0], self._device)

    def run(
        self, operands: Operands, values: Values, addresses: Addresses | None = None
    ) -> Iterator[list[Part]]:
        """A single number is known as one tensor, which may have an entry for each parameter."""
        arrays, ops = self._schedule.arrays, TorchOps(self._device)
        slots = (name for name in self._schedule.operands if not arrays[name].is_local)
        known = values | {name: torch.cat(operands[name]) for name in slots}
        for step in self._schedule.steps:
            if isinstance(step, Exchange):
                yield self._parts(step, {name: [known[name]] for name in step.arrays})
                continue
            assert isinstance(step, Loop)
            kernel, names = step.kernel, step.names
            shared = set_up(ops, step, known)
            if step.is_local:
                known |= self._run_rows(ops, step, operands, shared)
                continue
            for own, new in kernel.body(ops, shared).items():
                if own in operands:
                    new = ops.placed(new, self._device).expand(self._layout.count)
                    torch._foreach_copy_(operands[own], new.split(1))
                else:
                    values[names[own]] = new

    def _run_rows(
        self, ops: TorchOps, loop: Loop, operands: Operands, shared: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        """Returns its sums."""
        kernel, names, kinds = loop.kernel, loop.names, dict(loop.kernel.sums)
        body = simplified(kernel.body, {n: x.item() for n, x in shared.items() if is_number(x)})
        dtypes = {name: getattr(torch, kernel.dtypes[name]) for name in kinds}
        totals = {
            name: torch.zeros(self._layout.count, dtype=dtype, device=self._device)
            for name, dtype in dtypes.items()
        }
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
        for name, total in totals.items():
            if self._schedule.arrays[names[name]].is_shared:
                totals[name] = total.sum() if kinds[name] == "reduce_sum" else total.amax()
        return {names[name]: total for name, total in totals.items()}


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
