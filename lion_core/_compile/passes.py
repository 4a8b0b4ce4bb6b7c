"""Cutting a graph into sweeps between its reductions, for kernels and for tensors held in parts."""

from collections.abc import Iterable
from typing import NamedTuple

from .._ir.graph import REDUCTIONS, Function, Level, Node, operands_of, ordered

#: Marks the inputs of `Ahead.both` that stand for its own totals.
GUESS = "_guess"
#: In front of the number of one of a step's scalars. No slot's name starts with an underscore.
SCALAR = "_s"


class Pass(NamedTuple):
    """One sweep over a tensor's elements.

    Attributes:
        setup: Runs once per tensor, from the step's scalars, "grad_norm", earlier totals and scalar
            slots to the values that all elements share.
        body: Runs per element, from those values and the operands ("param", "grad", the slots).
        totals: The outputs of the body that are reduced, each with its kind of reduction. Parts of
            a tensor combine in the same way. The last pass has none. Other outputs are operands.
        ahead: Set if this pass finds only maxima, and the next only measures.
    """

    setup: Function
    body: Function
    totals: tuple[tuple[str, str], ...]
    ahead: "Ahead | None" = None

    @property
    def operands(self) -> dict[str, str]:
        """The dtype of each operand that the pass reads."""
        return {k: v for k, v in self.body.inputs.items() if k not in self.setup.outputs}


class Ahead(NamedTuple):
    """A way to do the work of the next pass early.

    Attributes:
        both: One pass for the two, which also reads guesses of the first's maxima.
        second: The next pass.
        key: From the maxima to what `second` makes of them. A guess with the true key is right.
    """

    both: Pass
    second: Pass
    key: Function


def name_totals(outputs: Iterable[Node]) -> dict[Node, str]:
    reductions = [node for node in ordered(outputs) if node.op in REDUCTIONS]
    return {node: f"_t{at}" for at, node in enumerate(reductions)}


def cut_passes(
    outputs: dict[str, Node], totals: dict[Node, str], scalars: dict[Node, str], early: set[str]
) -> tuple[Pass, ...]:
    """A pass for each stage of the totals, and a last one for the outputs that are not `early`."""
    last = max((node.stage for node in totals), default=0)
    turn = {name: node.stage if name in early else last for name, node in outputs.items()}

    def cut(stage: int, until: int) -> Pass:
        """The outputs whose turn it is, and the totals up to `until`. It guesses those it reads."""
        due = {name: node for node, name in totals.items() if stage < node.stage <= until}
        results = {name: node.args[0] for name, node in due.items()}
        results |= {name: node for name, node in outputs.items() if turn[name] == stage}
        stored = {node: name for name, node in outputs.items() if turn[name] < stage}
        given = scalars | totals | {node: GUESS + name for name, node in due.items()}
        setup, body = setup_and_body(results, given, stored)
        return Pass(setup, body, tuple((name, node.op) for name, node in due.items()))

    passes = [cut(stage, stage + 1) for stage in range(last + 1)]
    for stage in range(last - 1):
        first, second = passes[stage : stage + 2]
        summed = [node.args[0] for node in totals if node.stage == stage + 2]
        scales = [node for node in _shared(summed, totals, {}) if node.stage > stage]
        key = Function.cut({f"k{at}": node for at, node in enumerate(scales)}, totals)
        only_maxima = set(first.totals) == {(name, "reduce_max") for name in key.inputs}
        if only_maxima and stage + 1 not in turn.values():
            passes[stage] = first._replace(ahead=Ahead(cut(stage, stage + 2), second, key))
    return tuple(passes)


def setup_and_body(
    outputs: dict[str, Node], given: dict[Node, str], stored: dict[Node, str]
) -> tuple[Function, Function]:
    """Those of a `Pass`. The setup takes the `given` nodes as inputs, and the body the `stored`."""
    shared = _shared(outputs.values(), given, stored)
    names = {node: f"_u{at}" for at, node in enumerate(shared)}
    setup = Function.cut({name: node for node, name in names.items()}, given)
    return setup, Function.cut(outputs, names | stored)


def _shared(outputs: Iterable[Node], given: dict[Node, str], stored: dict[Node, str]) -> list[Node]:
    """The values that the elements read, and that are the same for all of them."""
    return list(
        dict.fromkeys(
            arg
            for node in ordered(outputs, given | stored)
            if node.level >= Level.AXES and node not in stored
            for arg in operands_of(node)
            if arg.level < Level.AXES and arg.op != "constant"
        )
    )
