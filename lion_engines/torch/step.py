"""One step of checked batches: the global norm, and then each batch's schedule."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import groupby

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from lion_core._backend import WORKSPACE, Layout, Shard, join_precisions, norm_schedule, waves

from .memory import as_rows
from .owners import on_owners, route_of
from .plan import Batch, Selected
from .private import set_grad_enabled
from .runners.addresses import Operands, by_operand
from .runners.choice import runner_for, target_of
from .runners.ops import TorchOps
from .runners.runner import Inputs, Part, Runner, Values
from .sharding import (
    Groups,
    Peers,
    awaited,
    combine_shards,
    dense_like,
    gathered,
    placed_like,
    shard_of,
    shards_of,
)

#: A schedule that is under way, and the process groups that hold the rest of its tensors.
_Run = tuple[Groups, Iterator[list[Part]]]


class Work:
    """A batch with this step's tensors, and the inputs of its scalars for each of its `leaders`."""

    def __init__(self, batch: Batch, selected: Selected, inputs: Inputs) -> None:
        self.kind, self.batch, (self._written, self._grads) = batch.kind, batch, selected
        self._addresses, self.stage = None, list[Tensor]()
        if not batch.direct:
            with torch.no_grad():
                self._grads = list(map(dense_like, self._grads, self._written))
        elif batch.written.addresses and batch.grads.addresses:
            self._addresses = batch.written.addresses | batch.grads.addresses
        self.values = batch.runners.waves[0][1].scalars(self.kind.program.scalars, inputs)

    def measure(self) -> Iterator[list[Part]]:
        """Adds the "grad_norm" to the `values`."""
        grads, addresses = Operands(), self._addresses and {"grad": self._addresses["grad"]}
        if not addresses:
            grads, _ = as_rows({"grad": list(map(awaited, self._grads))}, row_major=False)
        assert self.batch.runners.norm
        return self.batch.runners.norm.run(grads, self.values, addresses)

    def begin(self) -> Iterator[list[Part]]:
        """Of an `owned` batch: puts this rank's pieces of what is orthogonalised in `stage`."""
        kind, known = self.kind, self.batch.runners.staged
        every = by_operand(self.batch.names, self._written) | {"grad": self._grads}
        params, stages = every["param"], kind.program.stages
        assert stages
        if not known:
            target = target_of(kind.mode, kind.device, False)._replace(output="update")
            schedule = stages.before.of_shape(params[0].shape).schedule(target, kind.schedule.split)
            layout = Layout(schedule, list(map(shard_of, params)))
            known["before"] = runner_for(kind.mode, layout, kind.device), schedule.operands
            known["routes"] = [route_of(x, stages.batch_axes) for x in params]
        dtype, (runner, names) = getattr(torch, kind.program.work), known["before"]
        self.stage = [x.new_empty(x.shape, dtype=dtype) for x in shards_of(params)]
        held = {name: list(map(awaited, x)) for name, x in every.items() if name in names}
        yield from runner.run(self._rows(held | {"update": self.stage})[0], self.values)

    def orthogonalize(self, tensors: list[Tensor]) -> None:
        """In place, those whole tensors of the `stage` that this rank owns."""
        kind, known, stages = self.kind, self.batch.runners.staged, self.kind.program.stages
        assert stages
        own = sorted((x for x in tensors if x.numel()), key=lambda x: x.shape)
        for shape, alike in groupby(own, lambda x: tuple(x.shape)):
            rows = [x.view(-1) for x in alike]
            if (key := (shape, len(rows))) not in known:
                target = target_of(kind.mode, kind.device, True)._replace(output="update")
                schedule = stages.matrices.of_shape(shape).schedule(target)
                layout = cache(lambda n: Layout(schedule, [Shard.whole(shape)] * n))  # noqa: B023
                known[key] = [
                    (x, runner_for(kind.mode, layout(x.stop - x.start), kind.device))
                    for x in waves(schedule, [shape] * len(rows), kind.device.type == "cpu")
                ]
            for wave, runner in known[key]:
                list(runner.run({"grad": rows[wave], "update": rows[wave]}, self.values))
        self.values.pop(WORKSPACE, None)

    def update(self) -> Iterator[list[Part]]:
        """Copies are made for a wave at a time, and after earlier work has written."""
        runners, addresses = self.batch.runners.waves, self._addresses
        increment_version(self._written)  # Autograd does not see a kernel's writes.
        if self.kind.distributed:
            increment_version(shards_of(self._written))
        for wave, runner in runners:
            if not addresses:
                yield from self._update_copies(wave, runner)
            elif len(runners) > 1:
                yield from runner.run({}, self.values, {n: x[wave] for n, x in addresses.items()})
            else:
                yield from runner.run({}, self.values, addresses)
        self.values.clear()  # It holds the workspace.

    def _update_copies(self, wave: slice, runner: Runner) -> Iterator[list[Part]]:
        """Of those tensors that a runner cannot take as they are."""
        kind, every = self.kind, by_operand(self.batch.names, self._written) | {"grad": self._grads}
        held = own = {name: list(tensors[wave]) for name, tensors in every.items()}
        if kind.distributed:
            part = gathered if kind.gathered else awaited
            held = {name: list(map(part, tensors)) for name, tensors in own.items()}
        rows, copies = self._rows(held | {"update": self.stage[wave]} if kind.owned else held)
        yield from runner.run(rows, self.values)
        for tensor, copy in copies:
            tensor.copy_(copy)
        for name in self.batch.names if kind.gathered else ():
            for tensor, whole in zip(own[name], held[name], strict=True):
                if whole is not tensor:
                    tensor.copy_(placed_like(whole, tensor))

    def _rows(self, held: Operands) -> tuple[Operands, list[tuple[Tensor, Tensor]]]:
        """As a runner takes them, and the copies to write back."""
        kind = self.kind
        rows, copies = as_rows(held, kind.row_major)
        for name in kind.program.axes.keys() & held.keys():
            stored = rows[name]
            rows[name] = [x.to(kind.device, getattr(torch, kind.program.work)) for x in stored]
            copies[:0] = [(a, b) for a, b in zip(stored, rows[name], strict=True) if a is not b]
        return rows, copies


def take_step(works: Sequence[Work], peers: Peers | None = None) -> None:
    """Update all tensors. The global norm also covers the tensors of the `peers`."""
    was_enabled = torch.is_grad_enabled()
    try:
        set_grad_enabled(False)
        clipped = [work for work in works if work.batch.clips]
        if clipped or peers:
            norms = _global_norm(clipped, peers)
            for work in clipped:
                norm, device = norms[work.kind.program.work], work.kind.device
                work.values["grad_norm"] = TorchOps().placed(norm, device).to(device)

        if owned := [work for work in works if work.kind.owned]:
            _orthogonalize(owned)
        # Sharded batches share their collectives. The rest go in turn, as they may share memory.
        if sharded := [(x.kind.groups, x.update()) for x in works if x.kind.schedule.split]:
            _run_together(sharded)
        for work in works:
            if not work.kind.schedule.split:
                for _ in work.update():  # Its sums are complete as they are.
                    pass
    finally:
        set_grad_enabled(was_enabled)


def _orthogonalize(works: Sequence[Work]) -> None:
    """All batches share the collectives, and the ranks share the work."""
    _run_together([(work.kind.groups, work.begin()) for work in works])
    places = [(work, at) for work in works for at in range(len(work.stage))]

    def on_whole(tensors: dict[int, Tensor]) -> None:
        for work, own in groupby(tensors, lambda at: places[at][0]):
            work.orthogonalize([tensors[at] for at in own])

    routes = [route for work in works for route in work.batch.runners.staged["routes"]]
    on_owners([work.stage[at] for work, at in places], routes, on_whole)


def _run_together(runs: Sequence[_Run], peers: Groups = ()) -> None:
    """Take each to its next exchange, complete the sums, and go on."""
    while due := [(groups, parts) for groups, run in runs if (parts := next(run, None))]:
        combine_shards([(groups, x.kind, x.total) for groups, parts in due for x in parts])
        if len(due) == 1 and not peers:
            continue
        sums = list(zip(*([x for x in parts if x.is_shared] for _, parts in due), strict=True))
        totals = [torch.cat([x.total.to(same[0].total.device) for x in same]) for same in sums]
        joined = [
            (peers, kind, x.sum(0, True) if kind == "reduce_sum" else x.amax(0, True))
            for ((kind, _, _), *_), x in zip(sums, totals, strict=True)
        ]
        combine_shards(joined)
        for same, (_, _, total) in zip(sums, joined, strict=True):
            for part in same:
                part.total.copy_(total)


def _global_norm(works: Sequence[Work], peers: Peers | None) -> dict[str, Tensor]:
    devices = peers.devices if peers else {x.kind.program.work: x.kind.device for x in works}
    norms = {}
    for precision, device in devices.items():
        own = [work for work in works if work.kind.program.work == precision]
        runs: list[_Run] = [(work.kind.groups, work.measure()) for work in own]
        values: Values = own[0].values if own else {}
        if not own:  # The peers wait for this rank too.
            layout = Layout(norm_schedule(precision, precision, False), [Shard.whole((0,))])
            runs.append(((), runner_for("per tensor", layout, device).run({}, values)))
        _run_together(runs, (peers.group,) if peers else ())
        norms[precision] = values["grad_norm"]
    return join_precisions(TorchOps(), norms)
