"""Arranging a step so that XLA fuses it well. Nothing here changes a value.

XLA writes a value to memory if several loops read it, unless it comes from a unary operation. It
gives each reduction a loop of its own, and it copies a donated slot that two loops read. So

- a quotient, or a value that two loops read, passes through a unary operation that does nothing;
- all reductions that are due go into one `lax.reduce`;
- a slot such as Lion's momentum depends on the new parameter, through a select that is never taken;
- each pass of a round reads its operands through a unary operation of its own, and so shares no
  value with another loop. The step reads them through a select that waits for the totals.

These rest on XLA's heuristics, so tests/jax/test_transforms.py checks the step's temporary memory.
"""

from collections import defaultdict
from functools import cache
from itertools import groupby
from typing import Any

import jax
import jax.numpy as jnp

from lion_core._backend import REDUCTIONS, Function, Instruction, Job, Program, ordered
from lion_core._util.dtypes import FORMATS, HALF


def arranged(function: Function) -> Function:
    """The same function, in the extra primitives "reduce_together", "pick" and "inlined"."""
    stages = _stages(function)
    inlined = _worth_inlining(function, stages)
    code: list[Instruction] = []
    moved: dict[int, int] = {}

    is_pass = all(function.code[at].op in REDUCTIONS for _, at in function.results)

    def emit(op: str, dtype: str, args: tuple[int, ...], *attrs: object) -> int:
        code.append(Instruction(op, dtype, args, attrs))
        return len(code) - 1

    def turn(at: int) -> tuple[int, bool]:
        return stages[at], function.code[at].op not in REDUCTIONS

    for (_, elementwise), members in groupby(sorted(range(len(stages)), key=turn), turn):
        group = {at: function.code[at] for at in members}
        if elementwise:
            for at, step in group.items():
                args = tuple(moved[arg] for arg in step.args)
                moved[at] = emit(step.op, step.dtype, args, *step.attrs)
                if is_pass and step.op == "input" and step.dtype in (*FORMATS, *HALF):
                    moved[at] = emit("inlined", step.dtype, (moved[at],), len(function.code))
                elif at in inlined:
                    moved[at] = emit("inlined", step.dtype, (moved[at],))
        else:
            kinds = tuple(step.op for step in group.values())
            operands = tuple(moved[step.args[0]] for step in group.values())
            totals = emit("reduce_together", "tuple", operands, kinds)
            for index, (at, step) in enumerate(group.items()):
                moved[at] = emit("pick", step.dtype, (totals,), index)
    return Function(tuple(code), tuple((name, moved[at]) for name, at in function.results))


def after_totals(job: Job, last: jax.Array, count: jax.Array) -> dict[str, Any]:
    """The slots that a round reads, such that their new values can overwrite them.

    The scalar `last` depends on all totals.
    """
    program, operands = job
    read = {name for own in program.generic.rounds.values() for name in own.operands}
    names = (x for x in program.slots if x in read and x not in program.axes)
    return {x: _after(operands[x], last, count) for x in names if isinstance(last, jax.core.Tracer)}


def written_last(
    job: Job, result: dict[str, Any], count: jax.Array, with_param: bool
) -> dict[str, Any]:
    """What is computed in such an order that it can overwrite its old value.

    A slot whose old value the update needs, as Lion's does, comes after the new parameter. That
    comes after a slot which only keeps something of the old one, as Prodigy's first weights do.
    """
    late, early = _read_early(job.program), _written_early(job.program)
    if not isinstance(result["update"], jax.core.Tracer) or not (late or early):
        return {}
    # XLA merges this sum with optax's.
    new = result["param"] if with_param else job.operands["param"] + result["update"]
    for name in early:
        new = _after(new, result[name], count)
    return {"param": new} | {x: _after(result[x], new, count) for x in late}


@cache
def outputs_reading(function: Function, name: str) -> list[str]:
    """The outputs that depend on an input."""
    reads: list[bool] = []
    for step in function.code:
        reads.append(step.attrs == (name,) or any(reads[at] for at in step.args))
    return [output for output, at in function.results if reads[at]]


@cache
def _read_early(program: Program) -> list[str]:
    new = {program.outputs[name] for name in program.slots}
    behind = ordered([program.outputs["update"]], stop=new)
    read = {node.attrs[0] for node in behind if node.op == "input"}
    return [name for name in program.slots if name in read and name not in program.axes]


@cache
def _written_early(program: Program) -> list[str]:
    needed, late = ordered([program.outputs["update"]]), (*_read_early(program), *program.axes)
    graphs = {x: ordered([program.outputs[x]]) for x in program.slots if x not in late}
    return [
        name
        for name, graph in graphs.items()
        if graph[-1] not in needed and any(x.op == "input" and x.attrs == ("param",) for x in graph)
    ]


@jax.jit
def _after(x: jax.Array, earlier: jax.Array, count: jax.Array) -> jax.Array:
    """A count is never negative, but XLA cannot know that."""
    return jnp.where(count < 0, earlier.astype(x.dtype), x)


def _stages(function: Function) -> list[int]:
    """For each instruction, the number of reductions that lie on the way to it, itself included."""
    stages: list[int] = []
    for step in function.code:
        stages.append(max((stages[at] for at in step.args), default=0) + (step.op in REDUCTIONS))
    return stages


def _worth_inlining(function: Function, stages: list[int]) -> set[int]:
    """The floats that several loops share, and quotients, which XLA takes for shared."""
    results = {at for _, at in function.results}
    loops: dict[int, frozenset[object]] = defaultdict(frozenset)
    widest_reader: dict[int, int] = defaultdict(int)
    chosen = set()
    for at, step in reversed(list(enumerate(function.code))):
        if at in results:
            loops[at] = frozenset([at])
        elif step.op in REDUCTIONS:
            loops[at] = frozenset([("stage", stages[at])])
        elif step.op == "divide" or (step.args and len(loops[at]) > widest_reader[at]):
            chosen.add(at)
        for arg in step.args:
            loops[arg] |= loops[at]
            widest_reader[arg] = max(widest_reader[arg], len(loops[at]))
    return {at for at in chosen if function.code[at].dtype in FORMATS}
