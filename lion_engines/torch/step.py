"""One step of checked batches: the global norm, and then each batch's schedule."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from lion_core._backend import Layout, Shard, join_precisions, norm_schedule

from .memory import as_rows
from .plan import Batch, Selected
from .private import set_grad_enabled
from .runners.addresses import Operands, by_operand
from .runners.choice import runner_for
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
    shards_of,
)

#: A schedule that is under way, and the process groups that hold the rest of its tensors.
_Run = tuple[Groups, Iterator[list[Part]]]


class Work:
    """A batch with this step's tensors, and the inputs of its scalars for each of its `leaders`."""

    def __init__(self, batch: Batch, selected: Selected, inputs: Inputs) -> None:
        self.kind, self.batch, (self._written, self._grads) = batch.kind, batch, selected
        self._addresses = None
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

    def update(self) -> Iterator[list[Part]]:
        """Copies are made for a wave at a time, and after earlier work has written."""
        waves, addresses = self.batch.runners.waves, self._addresses
        increment_version(self._written)  # Autograd does not see a kernel's writes.
        if self.kind.distributed:
            increment_version(shards_of(self._written))
        for wave, runner in waves:
            if not addresses:
                yield from self._update_copies(wave, runner)
            elif len(waves) > 1:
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
        rows, copies = as_rows(held, kind.row_major)
        for name in kind.program.axes:
            stored = rows[name]
            rows[name] = [x.to(kind.device, getattr(torch, kind.program.work)) for x in stored]
            copies[:0] = [(a, b) for a, b in zip(stored, rows[name], strict=True) if a is not b]
        yield from runner.run(rows, self.values)
        for tensor, copy in copies:
            tensor.copy_(copy)
        for name in self.batch.names if kind.gathered else ():
            for tensor, whole in zip(own[name], held[name], strict=True):
                if whole is not tensor:
                    tensor.copy_(placed_like(whole, tensor))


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

        # Sharded batches share their collectives. The rest go in turn, as they may share memory.
        if sharded := [(x.kind.groups, x.update()) for x in works if x.kind.schedule.split]:
            _run_together(sharded)
        for work in works:
            if not work.kind.schedule.split:
                for _ in work.update():  # Its sums are complete as they are.
                    pass
    finally:
        set_grad_enabled(was_enabled)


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
