"""A rule's program, cut so that as little as possible has to run in a loop over the steps."""

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from lion_core._compile.program import Program
from lion_core._ir.graph import Function, Instruction, Node, operands_of, ordered


class Stages(NamedTuple):
    """Each function may read the program's inputs and the outputs of those before it.

    Attributes:
        common: All that no slot enters. It reads the gradient's own norm as "tensor_norm".
        slots: The new slots.
        update: The "update", from the old slots and the new, which are named "new ...". If the
            update is a sign, then also the "first" and "second" term under it.
        reduces: Whether an element's update depends on the rest of its tensor.
    """

    common: Function
    slots: Function
    update: Function
    reduces: bool


@cache
def stages(program: Program, signed: bool) -> Stages:
    slots = {name: program.outputs[name] for name in program.slots}
    results = {"update": program.outputs["update"]}
    nodes = ordered([*slots.values(), *results.values()], guarded=True)
    if signed:
        argument = next(node for node in nodes if node.op == "sign").args[0]
        results["first"], results["second"] = argument.args[0].args  # Behind the sum's flush.

    given = {}
    for norm in (node for node in nodes if node.op == "norm_of"):
        exact, tensor = norm.args
        given[exact] = "unused"  # The order-free sum is slow, and `norm_of` has no need of it.
        if _inputs(tensor) == {"grad"}:
            given[norm] = "tensor_norm"

    ends = [*slots.values(), *results.values()]
    nodes = ordered(ends, given, guarded=True)
    stateful = {node for node in nodes if node not in given and _inputs(node) & slots.keys()}
    read = [*ends, *(x for node in nodes if node in stateful for x in operands_of(node, True))]
    common = {node: f"c{at}" for at, node in enumerate(read) if node not in stateful}
    new = {node: f"new {name}" for name, node in slots.items()}
    update = _cut(results, common | new)
    return Stages(
        _cut({name: node for node, name in common.items()}, given),
        _cut(slots, common),
        update,
        any(step.op in ("reduce_sum", "norm_of") for step in update.code),
    )


@cache
def _inputs(node: Node) -> frozenset[str]:
    if node.op == "input":
        return frozenset(node.attrs)
    return frozenset().union(*map(_inputs, node.args))


def _cut(outputs: Mapping[str, Node], given: Mapping[Node, str]) -> Function:
    """Without the flushes: they are half of the code, and no probe comes near a subnormal."""
    function = Function.cut(outputs, given, guarded=True)
    code: list[Instruction] = []
    places: list[int] = []
    for step in function.code:
        if step.op == "flush":
            places.append(places[step.args[0]])
        else:
            places.append(len(code))
            code.append(step._replace(args=tuple(places[at] for at in step.args)))
    return Function(tuple(code), tuple((name, places[at]) for name, at in function.results))
