"""A rule's program, cut so that as little as possible has to run in a loop over the steps."""

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from lion_core._backend import Function, Instruction, Program, ordered
from lion_core._ir.graph import Node, operands_of

#: Each has an exact result as its first operand. That is slow, and a fit has no need of it.
_MARKERS = ("norm_of", "mean_of", "exp_of", "log_of")


class Stages(NamedTuple):
    """Each function may read the program's inputs and the outputs of those before it.

    Attributes:
        common: All that no slot enters. It reads the gradient's own norm as "_tensor_norm".
        slots: The new slots.
        update: The "update", from the old slots and the new, which are named "new ...". If the
            update is the sign of a sum, then also its "first" and "second" term.
        reduces: Whether an element's update depends on the rest of its tensor.
    """

    common: Function
    slots: Function
    update: Function
    reduces: bool


@cache
def stages(program: Program) -> Stages:
    slots = {name: program.outputs[name] for name in program.slots}
    results = {"update": program.outputs["update"]}
    nodes = ordered([*slots.values(), *results.values()], guarded=True)
    signs = (node for node in ordered(results.values(), {*slots.values()}) if node.op == "sign")
    if (sign := next(signs, None)) and (argument := _behind(sign.args[0], "flush")).op == "add":
        results["first"], results["second"] = argument.args

    given = {}
    for marker in (node for node in nodes if node.op in _MARKERS):
        exact, argument = marker.args
        given[exact] = "_unused"
        of_gradient = _behind(argument, "flush", "negative").attrs == ("grad",)
        if marker.op == "norm_of" and of_gradient:
            given[marker] = "_tensor_norm"

    ends = [*slots.values(), *results.values()]
    nodes = ordered(ends, given, guarded=True)
    state = set(slots)
    stateful = {node for node in nodes if node not in given and _inputs(node) & state}
    read = [*ends, *(x for node in nodes if node in stateful for x in operands_of(node, True))]
    common = {node: f"_c{at}" for at, node in enumerate(read) if node not in stateful}
    new = {node: f"new {name}" for name, node in slots.items()}
    update = _cut(results, given | common | new)
    return Stages(
        _cut({name: node for node, name in common.items()}, given),
        _cut(slots, given | common),
        update,
        any(step.op in ("reduce_sum", "norm_of", "mean_of") for step in update.code),
    )


def _behind(node: Node, *ops: str) -> Node:
    return _behind(node.args[0], *ops) if node.op in ops else node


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
