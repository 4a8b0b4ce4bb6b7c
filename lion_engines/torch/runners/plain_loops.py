"""A schedule with shapes in plain operations: a large tensor's loops run on a piece at a time."""

import math
from collections.abc import Callable, Iterator
from functools import cache
from itertools import pairwise, product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lion_core._backend import (
    BLOCK,
    Call,
    Exchange,
    Function,
    KernelSchedule,
    Layout,
    Loop,
    call_on_scalars,
    sized,
)
from lion_core._util.dtypes import to_numpy

from .addresses import Addresses, Operands
from .ops import TorchOps, compute, is_number, set_up
from .runner import Inputs, Part, Runner, Values
from .simplify import simplified

# The bytes of temporaries that any tensor may take. Smaller pieces would cost more to launch than
# to compute.
_CPU_BYTES, _DEVICE_BYTES = 2**24, 2**26
_USUAL_BYTES = 32  # For each element of a tensor that is taken whole.
_PIECE_SHARE = 7 / 8  # The rest is for a piece's totals.

_Shape = tuple[int, ...]


class PlainLoops(Runner):
    """A large tensor's temporaries stay within its bytes, unless its small slots are nearly as big.

    Loops compute some values twice, and here they fuse nothing. So the graph runs uncut where they
    would save little: on a small tensor, and around products, which need their operands whole.
    """

    def __init__(self, layout: Layout, device: torch.device) -> None:
        super().__init__(layout, device)
        steps, output = self._schedule.steps, list(self._schedule.uncut)[-1]
        width = to_numpy(self._schedule.arrays[output].dtype).itemsize
        least = _CPU_BYTES if device.type == "cpu" else _DEVICE_BYTES
        sizes, kept = layout.lengths(output), sum(layout.sizes.values()) // layout.count
        allowed = np.maximum(sizes * width, least)
        self._allowed = _PIECE_SHARE * np.maximum(allowed - kept, allowed // 2)
        has_calls = any(isinstance(step, Call) for step in steps)
        is_uncut = (has_calls | (sizes * _USUAL_BYTES <= least)) & (not self._schedule.split)
        self._uncut = {
            at: _uncut(self._schedule, shard.shape)
            for at, shard in enumerate(layout.shards)
            if is_uncut[at]
        }
        self._last = {name: at for at, step in enumerate(steps) for name in step.arrays}
        self._boxes = {
            at: np.stack(layout.box(x), 1) for at, x in enumerate(steps) if isinstance(x, Loop)
        }
        self._extents = dict(zip(self._schedule.extents, layout.extents.tolist(), strict=True))

    def scalars(self, function: Function, inputs: Inputs) -> Values:
        return compute(function, inputs[0], self._device)

    def run(
        self, operands: Operands, values: Values, addresses: Addresses | None = None
    ) -> Iterator[list[Part]]:
        ops, given = _PieceOps(self._device), operands | self._extents
        tensors = {
            at: values | {name: x[at] for name, x in given.items()}
            for at in range(self._layout.count)
        }
        for number, function in self._uncut.items():
            arrays = tensors.pop(number)
            for name, new in call_on_scalars(_WholeOps(self._device), function, arrays).items():
                arrays[name].view(new.shape).copy_(new)
        for at, step in enumerate(self._schedule.steps if tensors else ()):
            if isinstance(step, Exchange):
                sums = {x: [own[x] for own in tensors.values()] for x in step.arrays}
                yield self._parts(step, sums)
            for number, arrays in tensors.items():
                if isinstance(step, Loop):
                    box, allowed = self._boxes[at][number].tolist(), int(self._allowed[number])
                    self._run_loop(ops, step, arrays, box, allowed)
                for name in {name for name in step.arrays if self._last[name] == at}:
                    del arrays[name]

    def _run_loop(
        self, ops: "_PieceOps", loop: Loop, arrays: Values, box: list[Any], allowed: int
    ) -> None:
        """Adds the temporaries that it writes to the `arrays`."""
        kernel, names, (whole, sizes, starts) = loop.kernel, loop.names, box
        spans, kinds, about = dict(kernel.spans), dict(kernel.sums), self._schedule.arrays

        def shape(name: str) -> list[int]:
            lengths = sizes if about[names[name]].is_local else whole
            return [n if varies else 1 for n, varies in zip(lengths, spans[name], strict=True)]

        def part(name: str, x: Tensor, piece: tuple[slice, ...]) -> Tensor:
            shifts = [0 if about[names[name]].is_local else start for start in starts]
            along = zip(piece, shifts, spans[name], strict=True)
            return x[
                tuple(slice(at.start + n, at.stop + n) if v else slice(1) for at, n, v in along)
            ]

        shared = set_up(ops, loop, arrays)
        body = simplified(kernel.body, {n: x.item() for n, x in shared.items() if is_number(x)})
        read = {name: arrays[names[name]].reshape(shape(name)) for name in kernel.reads}
        limit = max(allowed // _bytes_per_element(body), 1)
        pieces = list(_pieces(sizes, limit, body.has_blocks)) if all(sizes) else []
        is_all = len(pieces) == 1 and not (loop.is_local and self._schedule.split)
        for name in () if is_all else (name for name in body.outputs if names[name] not in arrays):
            make, dtype = torch.zeros if name in kinds else torch.empty, kernel.dtypes[name]
            arrays[names[name]] = make(
                shape(name), dtype=getattr(torch, dtype), device=self._device
            )
        for piece in pieces:
            ops.shape = tuple(at.stop - at.start for at in piece)
            parts = read if is_all else {name: part(name, x, piece) for name, x in read.items()}
            results = body(ops, shared | parts)
            for name in body.outputs:
                new, kind = ops.broadcast(results.pop(name), ops.shape), kinds.get(name)
                if kind and (axes := tuple(at for at, v in enumerate(spans[name]) if not v)):
                    new = new.sum(axes, True) if kind == "reduce_sum" else new.amax(axes, True)
                if is_all and name.startswith("_"):
                    arrays[names[name]] = ops.cast(new, kernel.dtypes[name])
                    continue
                own = part(name, arrays[names[name]].view(shape(name)), piece)
                if kind:
                    (torch.add if kind == "reduce_sum" else torch.maximum)(own, new, out=own)
                else:
                    own.copy_(new)
                del new


class _WholeOps(TorchOps):
    """Each value has the shape that the graph gives it, which sums and reshapes rely on."""

    def where(self, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
        chosen = super().where(condition, a, b)
        if a.shape == b.shape or not is_number(condition):
            return chosen
        return self.broadcast(chosen, np.broadcast_shapes(a.shape, b.shape))


class _PieceOps(TorchOps):
    """A value that is the same along an axis lacks it, but blocks are those of the piece."""

    shape: _Shape

    def by_block(self, x: Tensor, function: Callable[[Any, int], Any]) -> Tensor:
        return super().by_block(self.broadcast(x, self.shape), function)


@cache
def _uncut(schedule: KernelSchedule, shape: _Shape) -> Function:
    return sized(Function.cut(schedule.uncut), shape)


def _pieces(sizes: _Shape, limit: int, in_blocks: bool) -> Iterator[tuple[slice, ...]]:
    """Runs of about equal length in row-major order. Only whole blocks may exceed the `limit`."""
    block, axis = BLOCK if in_blocks else 1, 0
    while (inner := math.prod(sizes[axis + 1 :])) > limit and not inner % block:
        axis += 1
    length, unit = sizes[axis], block // math.gcd(block, inner)
    count = math.ceil(length / unit / max(limit // (inner * unit), 1))
    starts = range(0, length, unit * math.ceil(length / unit / count))
    bounds = [at for at in starts if not at or (length - at) * inner >= block]
    outer = ([slice(at, at + 1) for at in range(n)] for n in sizes[:axis])
    cuts = [slice(*pair) for pair in pairwise([*bounds, length])]
    return product(*outer, cuts, *([slice(0, n)] for n in sizes[axis + 1 :]))


@cache
def _bytes_per_element(body: Function) -> int:
    """The most that its values take at a time."""
    held, most = {}, 0
    for at, (step, expired) in enumerate(zip(body.code, body.expired, strict=True)):
        if step.op not in ("input", "constant"):
            held[at] = to_numpy(step.dtype).itemsize
        most = max(most, sum(held.values()))
        for place in expired:
            held.pop(place, None)
    return max(most, sum(held.values()) + 8)  # A sum first widens its terms to int64.
