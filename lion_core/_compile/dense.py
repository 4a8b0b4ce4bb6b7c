"""The dense step: over whole arrays, for the backends that hold each tensor as one value."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from .._ir.graph import REDUCTIONS, Function, call_on_scalars
from .._ir.ops import Ops
from .program import Program
from .totals import Round, finish, joined, kind_of, round_numbers

#: The inputs of `Program.scalars`, as Python numbers or a backend's own scalars.
Numbers = Mapping[str, Any]


class Job(NamedTuple):
    """One tensor's program, with its "param", "grad" and slots as real arrays."""

    program: Program
    operands: dict[str, Any]


class Terms(NamedTuple):
    """The tensors that have one round and one set of numbers."""

    round: Round
    numbers: Numbers
    tensors: list[dict[str, Any]]


Measure = Callable[[Ops, Sequence[Terms]], dict[str, Any]]


def measure(ops: Ops, batches: Sequence[Terms], is_vast: bool = True) -> dict[str, Any]:
    """The totals of a round, over tensors of one working precision. See `Round.schedule`."""
    given = [
        (own, scalars | operands)
        for own, numbers, tensors in batches
        for scalars in [call_on_scalars(ops, own.scalars, numbers) if own.scalars.code else {}]
        for operands in tensors
    ]
    whole: dict[str, Any] = {}
    for op in REDUCTIONS:
        functions = ((own.dense(op, ops.guarded, is_vast), values) for own, values in given)
        parts = [ops.call(x, values | whole) for x, values in functions if x.code]
        for name in dict.fromkeys(name for part in parts for name in part):
            whole[name] = ops.combined(op, [x[name] for x in parts if name in x])

    def terms(name: str) -> list[tuple[Function, dict[str, Any]]]:
        return [(own.term(name, ops.guarded), x) for own, x in given if name in own.terms]

    works = {name: x.round.work for x in batches for name in x.round.terms}
    return {
        name: ops.total_of(
            ops.call(finish(name, work, is_vast), whole)[name], kind_of(name), terms(name)
        )
        for name, work in works.items()
    }


def model_totals(
    ops: Ops,
    jobs: Sequence[Job],
    numbers: Sequence[Numbers],
    measure: Measure = measure,
) -> dict[str, Any]:
    """All totals of these jobs, each of which has its numbers. A backend may `measure` itself."""
    totals: dict[str, Any] = {}
    for number in round_numbers(x.rounds for x in dict.fromkeys(x.program.generic for x in jobs)):
        batches: dict[tuple[Round, int], Terms] = {}
        for (program, operands), given in zip(jobs, numbers, strict=True):
            if own := program.generic.rounds.get(number):
                if (key := (own, id(given) if own.scalars.inputs else 0)) not in batches:
                    batches[key] = Terms(own, {**given, **totals}, [])
                batches[key].tensors.append(operands)
        due = batches.values()
        by_work = ([x for x in due if x.round.work == work] for work in ("float32", "float64"))
        totals |= joined(ops, *(measure(ops, each) if each else {} for each in by_work))
    return totals


def step_numbers(
    ops: Ops, jobs: Sequence[Job], hypers: Numbers, count: Any, measure: Measure = measure
) -> dict[str, Any]:
    """The `hypers`, which include any shared slots, with the counts and the totals."""
    numbers = {**hypers, "count": count, "index": count}
    return numbers | model_totals(ops, jobs, [numbers] * len(jobs), measure)


def step_scalars(ops: Ops, jobs: Sequence[Job], numbers: Numbers) -> dict[Program, dict[str, Any]]:
    """For each program among the jobs, all that `Program.dense` reads beside the operands."""
    programs = dict.fromkeys(job.program for job in jobs)
    return {program: call_on_scalars(ops, program.scalars, numbers) for program in programs}


def run(ops: Ops, jobs: Sequence[Job], numbers: Numbers) -> list[dict[str, Any]]:
    """Each job's new "param", its "update" and its new slots, given the `step_numbers`."""
    scalars = step_scalars(ops, jobs, numbers)
    return [
        ops.call(program.dense(ops.guarded), {**scalars[program], **operands})
        for program, operands in jobs
    ]
