"""Giving each sharded matrix one owner, which orthogonalises it for all ranks.

The pieces of all matrices travel together, in one all-to-all for each axis of the mesh, and return
in the same way. Along an axis that only replicates, they need not travel to their owner.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lion_core._backend import owners

from .sharding import cuts_of


class Cut(NamedTuple):
    """One axis of the mesh, with each rank's length along the `dim` that it cuts, if any."""

    group: Any
    dim: int | None
    lengths: tuple[int, ...]


class Route(NamedTuple):
    """A tensor's way to its owner. The `cuts` are undone in their order."""

    cuts: tuple[Cut, ...]
    cost: int


def route_of(param: Any, batch_axes: Sequence[int]) -> Route:
    """A cut between the matrices of a stack stays."""
    mesh, found = param.device_mesh, []
    for axis, kind in enumerate(param.placements):
        if kind.is_replicate() and mesh.size(axis) > 1:
            found.append((-1, axis, Cut(mesh.get_group(axis), None, ())))
    for dim, axes in (cuts_of(param) or {}).items():
        length = param.shape[dim]
        for depth, axis in enumerate(axes if dim not in batch_axes else ()):
            share = -(-length // mesh.size(axis))
            lengths = [min(share, max(length - at * share, 0)) for at in range(mesh.size(axis))]
            found.append((len(axes) - depth, axis, Cut(mesh.get_group(axis), dim, (*lengths,))))
            length = lengths[mesh.get_local_rank(axis)]
    cuts = tuple(cut for *_, cut in sorted(found, key=lambda entry: entry[:2]))
    return Route(cuts, param.numel() * min(param.shape[-2:]))


def on_owners(
    pieces: Sequence[Tensor], routes: Sequence[Route], work: Callable[[dict[int, Tensor]], None]
) -> None:
    """Change the pieces as `work` changes the whole tensors, which it gets by their places."""
    alike: dict[Any, dict[int, Tensor]] = {}
    for at, (piece, route) in enumerate(zip(pieces, routes, strict=True)):
        key = piece.dtype, piece.device, *((x.group, x.dim is None) for x in route.cuts)
        alike.setdefault(key, {})[at] = piece
    for (dtype, device, *levels), own in alike.items():
        groups = [group for group, _ in levels]
        _Journey(routes, work, torch.empty(0, dtype=dtype, device=device)).go(own, groups, 0)


class _Journey(NamedTuple):
    routes: Sequence[Route]
    work: Callable[[dict[int, Tensor]], None]
    empty: Tensor

    def go(self, pieces: dict[int, Tensor], groups: list[Any], level: int) -> None:
        if level == len(groups):
            self.work(pieces)
            return
        group, cuts = groups[level], {at: self.routes[at].cuts[level] for at in pieces}
        ranks = range(group.size())
        chosen = dict(
            zip(pieces, owners([self.routes[at].cost for at in pieces], len(ranks)), strict=True)
        )
        mine = {at: _whole(x, cuts[at]) for at, x in pieces.items() if chosen[at] == group.rank()}
        views = [_parts(x, cuts[at], len(ranks)) for at, x in mine.items()]
        # For each rank, our pieces of its tensors, and its pieces of ours.
        theirs, ours = [list[Tensor]() for _ in ranks], [[x[rank] for x in views] for rank in ranks]
        for at, piece in pieces.items():
            theirs[chosen[at]].append(piece)

        if any(cut.dim is not None for cut in cuts.values()):
            self._send(theirs, ours, group)
        self.go(mine, groups, level + 1)
        self._send(ours, theirs, group)

    def _send(self, sources: list[list[Tensor]], targets: list[list[Tensor]], group: Any) -> None:
        """To and from each rank."""
        sent, received = (
            [sum(x.numel() for x in own) for own in side] for side in (sources, targets)
        )
        outgoing, incoming = self.empty.new_empty(sum(sent)), self.empty.new_empty(sum(received))
        if flat := [x for own in sources for x in own]:
            torch._foreach_copy_(_laid_out(outgoing, flat), flat)
        torch.distributed.all_to_all_single(incoming, outgoing, received, sent, group)
        if flat := [x for own in targets for x in own]:
            torch._foreach_copy_(flat, _laid_out(incoming, flat))


def _whole(piece: Tensor, cut: Cut) -> Tensor:
    if cut.dim is None:
        return piece
    return piece.new_empty(
        [sum(cut.lengths) if at == cut.dim else n for at, n in enumerate(piece.shape)]
    )


def _parts(whole: Tensor, cut: Cut, ranks: int) -> Sequence[Tensor]:
    return [whole] * ranks if cut.dim is None else whole.split(cut.lengths, cut.dim)


def _laid_out(buffer: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    parts = buffer.split([math.prod(x.shape) for x in tensors])
    return [part.view(x.shape) for part, x in zip(parts, tensors, strict=True)]
