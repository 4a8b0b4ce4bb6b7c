"""Running schedules side by side, so that they share their sums with each other and other ranks."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from lion_core._backend import VAST, Layout, Program, Round, Shard, joined, round_numbers

from .runners.choice import runner_for
from .runners.ops import TorchOps
from .runners.runner import ALONE, Part, Values
from .sharding import Groups, Peers, combine_shards

#: The process groups that hold the rest of a schedule's tensors, and that schedule under way.
Run = tuple[Groups, Iterator[list[Part]]]


class Measuring(NamedTuple):
    """A batch's part in a round. At the end of the run its `values` have the totals."""

    round: Round
    values: Values
    run: Run


def model_totals(works: Sequence[Any], peers: Peers | None) -> Values:
    """Those of all rounds, as numbers or as tensors on their device."""
    programs = peers.programs if peers else {x.kind.program: x.kind.device for x in works}
    totals, is_vast = Values(), bool(peers) or sum(x.batch.elements for x in works) >= VAST
    for number, precisions in _rounds_of(*programs):
        due = [x.measure(number, totals, is_vast) for x in works if number in x.kind.program.rounds]
        found = []
        for precision in precisions:
            own = [x for x in due if x.round.work == precision]
            if peers:
                own += _for_the_peers(peers, number, precision, own)
            elif len(own) == 1 and not own[0].run[0]:
                own[0].values[ALONE] = True
            run_together([x.run for x in own], (peers.group,) if peers else ())
            found.append({name: x.values[name] for x in own for name in x.round.terms})
        totals |= joined(TorchOps(), *found) if len(found) > 1 else found[0]
    return totals


@lru_cache(maxsize=64)
def _rounds_of(*programs: Program) -> list[tuple[int, list[str]]]:
    """Each round's number, and the working precisions in it."""
    numbers = round_numbers(program.rounds for program in programs)
    return [(at, sorted({x.work for x in programs if at in x.rounds})) for at in numbers]


def run_together(runs: Sequence[Run], peers: Groups = ()) -> None:
    """Take each to its next exchange, complete the sums, and go on.

    A run waits at a sum over the model until all have come to theirs.
    """
    while runs:
        waiting, shared = list[Run](), defaultdict[Any, list[Part]](list)
        while due := [(run, parts) for run in runs if (parts := next(run[1], None))]:
            combine_shards([(run[0], x.kind, x.total) for run, parts in due for x in parts])
            runs = []
            for run, parts in due:
                for part in (named := [x for x in parts if x.name]):
                    shared[part.name].append(part)
                (waiting if named else runs).append(run)
        if len(waiting) > 1 or peers:
            _share([shared[name] for name in sorted(shared)], peers)
        runs = waiting


def _share(sums: list[list[Part]], peers: Groups) -> None:
    totals = []
    for same in sums:
        parts, kind = torch.cat([x.total.to(same[0].total.device) for x in same]), same[0].kind
        totals.append(
            (peers, kind, parts.sum(0, True) if kind == "reduce_sum" else parts.amax(0, True))
        )
    combine_shards(totals)
    for same, (_, _, total) in zip(sums, totals, strict=True):
        for part in same:
            part.total.copy_(total)


def _for_the_peers(
    peers: Peers, number: int, precision: str, own: list[Measuring]
) -> list[Measuring]:
    """They wait for this rank at each of the round's totals, even if it has no such tensor."""
    alike = [x for x in peers.programs if x.work == precision and number in x.rounds]
    names = {name for x in alike for name in x.rounds[number].terms}
    if not (lacking := names.difference(*(x.round.terms for x in own))):
        return []
    empty = Round.empty(sorted(lacking), precision)
    layout, values = Layout(empty.schedule(False), [Shard.whole((0,))]), Values()
    runner = runner_for("per tensor", layout, peers.programs[alike[0]])
    return [Measuring(empty, values, ((), runner.run({}, values)))]
