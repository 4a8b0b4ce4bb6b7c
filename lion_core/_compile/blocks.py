"""Graphs with 8-bit slots, cut so that a kernel can take one block at a time."""

from functools import cache
from typing import NamedTuple

from .._ir import int8
from .._ir.graph import Function, Level, Node, input_node, node, ordered
from .._ir.value import symbol
from .passes import SCALAR, Pass, cut_passes, setup_and_body

#: The operand of `Phases` that holds each element's place in its block.
PLACE = "_place"
#: The operands of `conversions`, and the scalar that encoding reads.
CODES, VALUES, PHASE = "codes", "values", f"{SCALAR}0"


class Phases(NamedTuple):
    """A pass over one block. Each phase's setup reads the totals of those before it.

    Attributes:
        head: Sums the headers, over the block's first elements.
        main: Does all that is not encoding, and finds the block's maxima.
        encoding: Writes the new codes.
        kept: The float32 operands, one block long, that `main` writes and `encoding` reads.
    """

    head: Pass
    main: Pass
    encoding: Pass
    kept: tuple[str, ...]


@cache
def phases_of(sweep: Pass) -> Phases:
    totals: dict[str, dict[str, Node]] = {"block_head": {}, "block_max": {}}
    nodes: list[Node] = []
    for op, dtype, places, attrs in sweep.body.code:
        args = tuple(nodes[place] for place in places)
        if op == "input":
            level = Level.ELEMENT if attrs[0] in sweep.operands else Level.TENSOR
            nodes.append(input_node(attrs[0], dtype, level))
        elif op == "block_place":
            nodes.append(input_node(PLACE, dtype, Level.ELEMENT))
        elif op in totals:
            totals[op][name := f"_b{len(nodes)}"] = args[0]
            nodes.append(input_node(name, dtype, Level.TENSOR))
        else:
            nodes.append(node(op, dtype, args, attrs))
    outputs = {name: nodes[place] for name, place in sweep.body.results}
    codes = {name: outputs.pop(name) for name, x in sweep.body.outputs.items() if x == "int8"}
    kept = {encoded_in(x): f"_k{at}" for at, x in enumerate(codes.values())}
    heads, maxima = totals.values()
    outputs |= maxima | {name: x for x, name in kept.items()}
    reduced = (*sweep.totals, *((name, "reduce_max") for name in maxima))
    return Phases(
        Pass(*setup_and_body(heads, {}, {}), tuple((name, "reduce_sum") for name in heads)),
        Pass(*setup_and_body(outputs, {}, {}), reduced),
        Pass(*setup_and_body(codes, {}, kept), ()),
        tuple(kept.values()),
    )


def encoded_in(codes: Node) -> Node:
    """The float32 values that the codes are made from: the last that vary by element."""
    floats = (x for x in ordered([codes]) if x.dtype == "float32" and x.level == Level.ELEMENT)
    return list(floats)[-1]


@cache
def conversions(dithered: bool) -> tuple[Pass, Pass]:
    """From `CODES` to `VALUES`, and back."""
    phase = symbol(PHASE, "float32", Level.STEP) if dithered else None
    values = int8.decode(symbol(CODES, "int8", Level.ELEMENT))
    codes = int8.encode(symbol(VALUES, "float32", Level.ELEMENT).flushed(), phase)
    decoding, encoding = ({VALUES: values.node}, {CODES: codes.node})
    return cut_passes(decoding, {}, {}, set())[0], cut_passes(encoding, {}, {}, set())[0]


@cache
def nearest_codes() -> Function:
    """From a whole tensor of `VALUES` to its `CODES`."""
    codes = int8.encode(symbol(VALUES, "float32", Level.ELEMENT).flushed(), None)
    return Function.cut({CODES: codes.node})
