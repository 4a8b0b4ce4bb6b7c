"""One step of checked batches: the totals over the model, and then each batch's schedule."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import groupby

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from lion_core._backend import WORKSPACE, Function, Layout, Shard, waves

from .memory import as_rows
from .owners import on_owners, route_of
from .plan import Batch, Selected
from .private import set_grad_enabled
from .runners.addresses import Operands, by_operand
from .runners.choice import runner_for, target_of
from .runners.ops import compute
from .runners.runner import Inputs, Part, Runner, Values
from .sharding import (
    Peers,
    awaited,
    dense_like,
    gathered,
    placed_like,
    shard_of,
    shards_of,
)
from .totals import Measuring, model_totals, run_together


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
        self._inputs = inputs
        if not self.kind.program.totals:
            self.start(inputs)

    def start(self, inputs: Inputs) -> None:
        self.values = self.batch.runners.waves[0][1].scalars(self.kind.program.scalars, inputs)

    def with_totals(self, totals: Values) -> Inputs:
        return [{**numbers, **totals} for numbers in self._inputs]

    def measure(self, number: int, totals: Values, is_vast: bool) -> Measuring:
        """Its part in a round, given the totals of the earlier ones."""
        kind, own = self.kind, self.kind.program.rounds[number]
        runner, rows = self.batch.runners.rounds(number, is_vast), Operands()
        addresses = self._addresses and {x: self._addresses[x] for x in own.operands}
        if not addresses:
            every = by_operand(self.batch.names, self._written) | {"grad": self._grads}
            part = gathered if kind.gathers_for(own) else awaited
            held = {name: list(map(part, every[name])) for name in own.operands}
            rows, _ = self._rows(held, any(name in kind.program.coded for name in held))
        inputs = self.with_totals(totals)
        values = runner.scalars(own.scalars, inputs) if own.scalars.code else {}
        groups = () if kind.gathers_for(own) else kind.groups
        return Measuring(own, values, (groups, runner.run(rows, values, addresses)))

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
        yield from runner.run(
            self._rows(held | {"update": self.stage}, kind.row_major)[0], self.values
        )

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
        staged = {"update": self.stage[wave]} if kind.owned else {}
        rows, copies = self._rows(held | staged, kind.row_major)
        yield from runner.run(rows, self.values)
        for tensor, copy in copies:
            tensor.copy_(copy)
        for name in self.batch.names if kind.gathered else ():
            for tensor, whole in zip(own[name], held[name], strict=True):
                if whole is not tensor:
                    tensor.copy_(placed_like(whole, tensor))

    def _rows(
        self, held: Operands, row_major: bool
    ) -> tuple[Operands, list[tuple[Tensor, Tensor]]]:
        """As a runner takes them, and the copies to write back."""
        kind = self.kind
        rows, copies = as_rows(held, row_major)
        for name in kind.program.axes.keys() & held.keys():
            stored = rows[name]
            rows[name] = [x.to(kind.device, getattr(torch, kind.program.work)) for x in stored]
            copies[:0] = [(a, b) for a, b in zip(stored, rows[name], strict=True) if a is not b]
        return rows, copies


def take_step(works: Sequence[Work], peers: Peers | None = None) -> Values:
    """Update all tensors. Returns the totals, which also cover the tensors of the `peers`."""
    was_enabled = torch.is_grad_enabled()
    try:
        set_grad_enabled(False)
        measured = [work for work in works if work.kind.program.totals]
        totals = model_totals(measured, peers) if measured or peers else {}
        for work in measured:
            work.start(work.with_totals(totals))

        if owned := [work for work in works if work.kind.owned]:
            _orthogonalize(owned)
        # Sharded batches share their collectives. The rest go in turn, as they may share memory.
        if sharded := [(x.kind.groups, x.update()) for x in works if x.kind.schedule.split]:
            run_together(sharded)
        for work in works:
            if not work.kind.schedule.split:
                for _ in work.update():  # Its sums are complete as they are.
                    pass
    finally:
        set_grad_enabled(was_enabled)
    return totals


def evaluate(function: Function, inputs: Inputs, works: Sequence[Work]) -> list[Values]:
    """A function of scalars, where this step has run, and without waiting for a device."""
    if not works:
        return [compute(function, numbers, torch.device("cpu")) for numbers in inputs]
    work = max(works, key=lambda work: work.kind.device.type != "cpu")
    return work.batch.runners.waves[0][1].evaluate(function, inputs)


def _orthogonalize(works: Sequence[Work]) -> None:
    """All batches share the collectives, and the ranks share the work."""
    run_together([(work.kind.groups, work.begin()) for work in works])
    places = [(work, at) for work in works for at in range(len(work.stage))]

    def on_whole(tensors: dict[int, Tensor]) -> None:
        for work, own in groupby(tensors, lambda at: places[at][0]):
            work.orthogonalize([tensors[at] for at in own])

    routes = [route for work in works for route in work.batch.runners.staged["routes"]]
    on_owners([work.stage[at] for work, at in places], routes, on_whole)
