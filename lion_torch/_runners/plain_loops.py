"""A graph with shapes in plain operations: a large tensor's loops run on a piece at a time."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import cache, cached_property
from itertools import pairwise, product
from typing import Any

import torch
from torch import Tensor

from lion_core._backend import (
    BLOCK,
    Array,
    Function,
    Loop,
    Node,
    call_on_scalars,
    cut_loops,
    to_numpy,
)

from .ops import TorchOps, is_number
from .simplify import simplified

# The bytes of temporaries that any tensor may take. Smaller pieces would cost more to launch than
# to compute.
_CPU_BYTES, _DEVICE_BYTES = 2**24, 2**26
_USUAL_BYTES = 32  # For each element of a tensor that is taken whole.
_PIECE_SHARE = 7 / 8  # The rest is for a piece's totals.

_Shape = tuple[int, ...]


class PlainLoops:
    """A large tensor's temporaries stay within its bytes, unless its small slots are nearly as big.

    Loops compute some values twice, so they are not used where they would save little: on a small
    tensor, and around matrix products, which need their operands whole.
    """

    def __init__(self, graph: Mapping[str, Node]) -> None:
        self._graph, self._whole = graph, Function.cut(graph)

    def run(self, operands: Mapping[str, Tensor], scalars: Mapping[str, Any]) -> None:
        param, values = operands["param"], {**scalars, **operands}
        ops, least = TorchOps(param.device), _CPU_BYTES if param.is_cpu else _DEVICE_BYTES
        if param.numel() * _USUAL_BYTES <= least or not self._loops:
            for name, new in call_on_scalars(ops, self._whole, values).items():
                operands[name].copy_(new)
            return
        loops, exchanged = self._loops
        allowed = max(param.numel() * param.element_size(), least)
        allowed = int(_PIECE_SHARE * max(allowed - exchanged, allowed // 2))
        arrays: dict[Array, Tensor] = dict(operands.items())
        arrays |= {name: ops.constant(values[name], x) for name, x in self._whole.inputs.items()}
        last = {x: loop for loop in loops for x in loop.arrays}
        for loop in loops:
            _run_loop(loop, arrays, param.device, allowed)
            arrays = {x: array for x, array in arrays.items() if last.get(x) is not loop}

    @cached_property
    def _loops(self) -> tuple[list[Loop], int] | None:
        """With the bytes that they exchange. None if there is anything but loops."""
        steps, _, size = cut_loops(self._graph)
        loops = [step for step in steps if isinstance(step, Loop)]
        return (loops, size) if len(loops) == len(steps) else None


class _PieceOps(TorchOps):
    """A value that is the same along an axis lacks it, but blocks are those of the piece."""

    shape: _Shape

    def by_block(self, x: Tensor, function: Callable[[Any, int], Any]) -> Tensor:
        return super().by_block(self.broadcast(x, self.shape), function)


def _run_loop(loop: Loop, arrays: dict[Array, Tensor], device: torch.device, allowed: int) -> None:
    """Adds the temporaries that it writes to the `arrays`."""
    ops, spans, kinds = _PieceOps(device), dict(loop.nest.spans), dict(loop.nest.running)
    places = dict(zip(spans, loop.arrays, strict=True))
    shapes = {
        name: [n if varies else 1 for n, varies in zip(loop.sizes, along, strict=True)]
        for name, along in spans.items()
    }
    read = {name: arrays[places[name]] for name in loop.terms.inputs}
    body = simplified(loop.terms, {name: x.item() for name, x in read.items() if is_number(x)})
    read = {name: x.reshape(shapes[name]) if x.ndim else x for name, x in read.items()}
    limit = max(allowed // _bytes_per_element(body), 1)
    pieces = list(_pieces(loop.sizes, limit, body.has_blocks))

    def part(x: Tensor, piece: tuple[slice, ...]) -> Tensor:
        return x[tuple(at if n > 1 else slice(None) for at, n in zip(piece, x.shape, strict=False))]

    for piece in pieces:
        ops.shape = tuple(at.stop - at.start for at in piece)
        results = body(ops, {name: part(x, piece) for name, x in read.items()})
        for name in body.outputs:
            place, new, kind = places[name], results.pop(name), kinds.get(name)
            if isinstance(place, str) or place.shape:  # A scalar may stay on the host.
                new = ops.broadcast(new, ops.shape)
            if kind and (axes := tuple(at for at, varies in enumerate(spans[name]) if not varies)):
                new = new.sum(axes, True) if kind == "reduce_sum" else new.amax(axes, True)
            if isinstance(place, Node) and len(pieces) == 1:
                arrays[place] = ops.cast(new, place.dtype)
                continue
            if isinstance(place, Node) and place not in arrays:
                make = new.new_zeros if kind else new.new_empty
                arrays[place] = make(shapes[name], dtype=getattr(torch, place.dtype))
            own = part(arrays[place].view(shapes[name]), piece)
            if kind:
                (torch.add if kind == "reduce_sum" else torch.maximum)(own, new, out=own)
            else:
                own.copy_(new)
            del new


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
