"""One step of checked batches: the global norm, the measuring passes, and the pass that writes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lion_core._backend import Pass, call_on_scalars, join_precisions, norm_program

from .._runners.addresses import Operands
from .._runners.ops import TorchOps, compute, reduced
from .._runners.shaped import whole_runner
from .memory import as_rows
from .plan import Batch
from .sharding import Groups, Peers, combine_shards, gathered, placed_like, shards_of


class Work:
    """A batch with this step's tensors, and with the inputs of its passes as far as known."""

    def __init__(
        self, batch: Batch, operands: Operands, hypers: Mapping[str, Any], count: Any, index: Any
    ) -> None:
        self.kind, self.runner, self.operands = batch.kind, batch.runner, operands
        self.program = batch.kind.program
        full = {name: x for name, x in operands.items() if name not in self.program.axes}
        self.passes = () if self.kind.whole else self.program.passes
        if self.kind.whole:  # Only the global norm is taken in passes.
            full = {name: full[name] for name in ("param", "grad")}
        row_major = bool(self.program.coded and self.passes)
        self.copies: list[tuple[Tensor, Tensor]] = []
        addresses = None
        if batch.direct:
            self.rows = (
                {n: shards_of(x) for n, x in full.items()} if self.kind.distributed else full
            )
            addresses = batch.addresses(full)
        else:
            self.rows, self.copies = as_rows(full, row_major)
        self.located = self.runner.locate(self.rows, addresses)
        counts = {"count": count, "index": index}
        self.inputs = self.runner.compute(self.program.scalars, {**hypers, **counts})
        scalar_slots = () if self.kind.whole else self.program.axes
        self.inputs |= {name: torch.stack(operands[name]) for name in scalar_slots}  # Like totals.

    def refresh(self) -> None:
        """Earlier work may have written to memory of which this holds a copy."""
        for tensor, copy in self.copies:
            copy.copy_(tensor)

    def write(self) -> None:
        if self.kind.whole:
            self._write_whole()
            return
        for name, tensors in self.operands.items():
            if name != "grad" and name in self.rows:  # Autograd does not see these writes.
                torch.autograd.graph.increment_version(tensors)
                if self.rows[name] is not tensors:
                    torch.autograd.graph.increment_version(self.rows[name])
        self.runner.run(self.passes[-1], self.located, self.inputs)
        if self.program.axes:
            self._write_scalar_slots()
        for tensor, copy in self.copies:
            tensor.copy_(copy)

    def _write_scalar_slots(self) -> None:
        """For all tensors at once. Every rank holds and computes them."""
        ops = TorchOps()
        for name, new in call_on_scalars(ops, self.program.small, self.inputs).items():
            slots = self.operands[name]
            new = ops.placed(new, self.kind.device)
            torch._foreach_copy_(slots, new.expand(len(slots)).unbind())

    def _write_whole(self) -> None:
        """One tensor at a time. Every rank gathers it, takes the same step, and keeps its part."""
        runner = whole_runner(self.program, self.kind.mode, self.kind.device)
        for tensors in zip(*self.operands.values(), strict=True):
            own = dict(zip(self.operands, tensors, strict=True))
            whole = {name: gathered(tensor) for name, tensor in own.items()}
            runner.run(whole, self.inputs)
            for name in self.program.stored:
                if whole[name] is not own[name]:
                    own[name].copy_(placed_like(whole[name], own[name]))
                torch.autograd.graph.increment_version(own[name])


def take_step(works: Sequence[Work], peers: Peers | None = None) -> None:
    """Update all tensors. The global norm also covers the tensors of the `peers`."""
    clipped = [work for work in works if work.program.reads("grad_norm")]
    norms = _global_norm(clipped, peers)
    for work in clipped:
        norm, device = norms[work.program.work], work.kind.device
        work.inputs["grad_norm"] = TorchOps().placed(norm, device).to(device)

    # Sharded batches share their collectives. The rest go in turn, as they may share memory.
    _update([work for work in works if work.kind.groups])
    for at, work in enumerate(works):
        if not work.kind.groups:
            if at:
                work.refresh()
            _update([work])


def _update(works: Sequence[Work]) -> None:
    for stage in range(max((len(work.passes) - 1 for work in works), default=0)):
        due = [work for work in works if stage < len(work.passes) - 1]
        totals = _measure([(work, work.passes[stage], work.inputs) for work in due])
        for work, its_totals in zip(due, totals, strict=True):
            work.inputs.update(its_totals)
    for work in works:
        work.write()


def _measure(jobs: Sequence[tuple[Work, Pass, Mapping[str, Any]]]) -> list[dict[str, Tensor]]:
    """Run a measuring pass for each batch, and return the totals of whole tensors."""
    totals = [work.runner.run(sweep, work.located, inputs) for work, sweep, inputs in jobs]
    combine_shards(
        [
            (work.kind.groups, kind, its_totals[name])
            for (work, sweep, _), its_totals in zip(jobs, totals, strict=True)
            for name, kind in sweep.totals
        ]
    )
    return totals


def _global_norm(works: Sequence[Work], peers: Peers | None) -> dict[str, Tensor]:
    devices = peers.devices if peers else {work.program.work: work.kind.device for work in works}
    groups = (peers.group,) if peers else ()
    norms = {
        precision: _norm([w for w in works if w.program.work == precision], precision, on, groups)
        for precision, on in devices.items()
    }
    return join_precisions(TorchOps(), norms)


def _norm(works: Sequence[Work], precision: str, device: torch.device, groups: Groups) -> Tensor:
    common = norm_program(precision, precision)
    programs = [norm_program(work.program.grad_dtype, precision) for work in works]
    nothing = torch.zeros(1, dtype=torch.int64, device=device)
    totals: dict[str, Tensor] = {}
    for stage, sweep in enumerate(common.passes):
        measured = _measure(
            [
                (work, program.passes[stage], _for_each_tensor(totals, work))
                for work, program in zip(works, programs, strict=True)
            ]
        )
        for name, kind in sweep.totals:
            parts = torch.cat([nothing, *(each[name].to(device) for each in measured)])
            totals[name] = reduced(kind, parts)
        combine_shards([(groups, kind, totals[name]) for name, kind in sweep.totals])
    norm = (works[0].runner.compute if works else compute)(common.finish, totals)["norm"]
    return TorchOps().constant(norm, precision).reshape(())


def _for_each_tensor(totals: Mapping[str, Tensor], work: Work) -> dict[str, Tensor]:
    tensors = len(work.operands["param"])
    return {name: total.to(work.kind.device).expand(tensors) for name, total in totals.items()}
