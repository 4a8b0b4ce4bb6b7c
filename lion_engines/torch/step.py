"""One step of checked batches: the global norm, and then each batch's schedule."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lion_core._backend import Layout, Shard, join_precisions, norm_schedule

from .memory import as_rows
from .plan import Batch
from .runners.addresses import Operands
from .runners.choice import runner_for
from .runners.ops import TorchOps
from .runners.runner import Part, Values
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
    """A batch with this step's tensors and scalars."""

    def __init__(
        self, batch: Batch, operands: Operands, hypers: Mapping[str, Any], count: Any, index: Any
    ) -> None:
        self.kind, self._batch, self._operands = batch.kind, batch, operands
        self._addresses = batch.addresses() if batch.direct else None
        if not batch.direct:
            grads = list(map(dense_like, operands["grad"], operands["param"]))
            self._operands = operands | {"grad": grads}
        inputs = {**hypers, "count": count, "index": index}
        self.values = batch.runners.waves[0][1].scalars(self.kind.program.scalars, inputs)

    def measure(self) -> Iterator[list[Part]]:
        """Adds the "grad_norm" to the `values`."""
        grads, addresses = {"grad": self._operands["grad"]}, None
        if self._addresses:
            addresses = {"grad": self._addresses["grad"]}
        else:
            grads, _ = as_rows({"grad": list(map(awaited, grads["grad"]))}, row_major=False)
        assert self._batch.runners.norm
        return self._batch.runners.norm.run(grads, self.values, addresses)

    def update(self) -> Iterator[list[Part]]:
        """Copies are made for a wave at a time, and after earlier work has written."""
        kind, waves = self.kind, self._batch.runners.waves
        for wave, runner in waves:
            own, addresses = self._operands, self._addresses
            if len(waves) > 1:
                own = {name: tensors[wave] for name, tensors in own.items()}
                addresses = addresses and {name: x[wave] for name, x in addresses.items()}
            held = own
            if kind.gathered:
                held = {name: list(map(gathered, tensors)) for name, tensors in own.items()}
            elif kind.distributed:
                local = shards_of if self._batch.direct else lambda x: list(map(awaited, x))
                held = {name: local(tensors) for name, tensors in own.items()}
            rows, copies = (held, []) if self._batch.direct else as_rows(held, kind.row_major)
            for name in own.keys() - {"grad"}:  # Autograd does not see a kernel's writes.
                torch.autograd.graph.increment_version(own[name])
                if held is not own:
                    torch.autograd.graph.increment_version(held[name])
            yield from runner.run(rows, self.values, addresses)
            for tensor, copy in copies:
                tensor.copy_(copy)
            for name in (name for name in own if kind.gathered and name != "grad"):
                for tensor, whole in zip(own[name], held[name], strict=True):
                    tensor.copy_(placed_like(whole, tensor))
        self.values.clear()  # It holds the workspace.


def take_step(works: Sequence[Work], peers: Peers | None = None) -> None:
    """Update all tensors. The global norm also covers the tensors of the `peers`."""
    clipped = [work for work in works if work.kind.program.reads("grad_norm")]
    if clipped or peers:
        norms = _global_norm(clipped, peers)
        for work in clipped:
            norm, device = norms[work.kind.program.work], work.kind.device
            work.values["grad_norm"] = TorchOps().placed(norm, device).to(device)

    # Sharded batches share their collectives. The rest go in turn, as they may share memory.
    _run_together([(x.kind.groups, x.update()) for x in works if x.kind.schedule.split])
    for work in works:
        if not work.kind.schedule.split:
            _run_together([((), work.update())])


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
