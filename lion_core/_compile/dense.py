"""The dense step: over whole arrays, for the backends that hold each tensor as one value."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .._ir.ops import Ops
from .global_norm import Measure, global_norm, norm_in
from .program import Program


class Job(NamedTuple):
    """One tensor's program, with its "param", "grad" and slots as real arrays."""

    program: Program
    operands: dict[str, Any]


def shared_inputs(
    ops: Ops, jobs: Sequence[Job], hypers: Mapping[str, Any], count: Any, measure: Measure = norm_in
) -> dict[Program, dict[str, Any]]:
    """For each program among the jobs, all that `Program.dense` reads beside the operands."""
    gradients = [
        (operands["grad"], program.grad_dtype, program.work)
        for program, operands in jobs
        if program.reads("grad_norm")
    ]
    norms = global_norm(ops, gradients, measure)
    shared = {}
    for program in dict.fromkeys(job.program for job in jobs):
        shared[program] = program.step_scalars(ops, hypers, count, count)
        if program.reads("grad_norm"):
            shared[program]["grad_norm"] = norms[program.work]
    return shared


def run(
    ops: Ops, jobs: Sequence[Job], hypers: Mapping[str, Any], count: Any
) -> list[dict[str, Any]]:
    """Each job's new "param", its "update" and its new slots, after `count` earlier steps."""
    shared = shared_inputs(ops, jobs, hypers, count)
    return [
        ops.call(program.dense(ops.guarded), {**shared[program], **operands})
        for program, operands in jobs
    ]
