"""Graphs with 8-bit slots, cut so that a kernel can take one block at a time."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from .._backends.numpy_ops import NUMPY
from .._ir import int8
from .._ir.dtypes import FORMATS
from .._ir.graph import Function, Level, Node, input_node, node, ordered, rewritten
from .._ir.ops import BLOCK, HEAD
from .._ir.value import constant, symbol
from .passes import SCALAR, Pass, cut_passes, setup_and_body

#: No block has as many elements.
LONGEST = 2 * BLOCK
_PLACE = input_node("_place", "int32", Level.ELEMENT)
#: The operands of `conversions`, and the scalar that encoding reads.
CODES, VALUES, PHASE = "codes", "values", f"{SCALAR}0"


class Phase(NamedTuple):
    """A loop over a block, from `start` to `stop` or else to its end."""

    sweep: Pass
    start: int = 0
    stop: int | None = None


class Phases(NamedTuple):
    """A pass over one block. Each phase's setup may read the totals of those before it.

    Attributes:
        buffers: The float32 operands, one block long, that one phase leaves for another.
        tables: The constant operands, which depend only on an element's place in its block.
    """

    steps: tuple[Phase, ...]
    buffers: tuple[str, ...]
    tables: dict[str, np.ndarray]


@cache
def phases_of(sweep: Pass) -> Phases:
    """Read the headers, decode, do the rest and find the maxima, and encode.

    The head is encoded apart, so that the other elements pay nothing for the header.
    """
    nodes, heads, maxima = _graph(sweep)
    outputs = {name: nodes[place] for name, place in sweep.body.results}
    codes = {name: outputs.pop(name) for name, x in sweep.body.outputs.items() if x == "int8"}
    tables = _tables(nodes)
    named = {x: f"_p{at}" for at, x in enumerate(tables)}
    old = {x: f"_d{at}" for at, x in enumerate(nodes) if _is_decoded(x)}
    new = {encoded_in(x): f"_e{at}" for at, x in enumerate(codes.values())}

    def cut(results: dict[str, Node], stored: dict[Node, str], totals: Any = ()) -> Pass:
        return Pass(*setup_and_body(results, {}, stored | named), tuple(totals))

    later = {x: set(table[HEAD:].tolist()) for x, table in tables.items()}
    same = {x: constant(min(own), x.dtype).node for x, own in later.items() if len(own) == 1}
    totals = *sweep.totals, *((name, "reduce_max") for name in maxima)
    steps = (
        Phase(cut(heads, {}, ((name, "reduce_sum") for name in heads)), stop=HEAD),
        Phase(cut({name: x for x, name in old.items()}, {})),
        Phase(cut(outputs | maxima | {name: x for x, name in new.items()}, old, totals)),
        Phase(cut(codes, new), stop=HEAD),
        Phase(cut(rewritten(codes, given=same | {x: x for x in new}), new), start=HEAD),
    )
    return Phases(steps, (*old.values(), *new.values()), {named[x]: tables[x] for x in tables})


def _graph(sweep: Pass) -> tuple[list[Node], dict[str, Node], dict[str, Node]]:
    """The body's nodes with the block's totals as inputs, and the terms of its sums and maxima."""
    terms: dict[str, dict[str, Node]] = {"block_head": {}, "block_max": {}}
    nodes: list[Node] = []
    for op, dtype, places, attrs in sweep.body.code:
        args = tuple(nodes[place] for place in places)
        if op == "input":
            level = Level.ELEMENT if attrs[0] in sweep.operands else Level.TENSOR
            nodes.append(input_node(attrs[0], dtype, level))
        elif op == "block_place":
            nodes.append(_PLACE)
        elif op in terms:
            terms[op][name := f"_b{len(nodes)}"] = args[0]
            nodes.append(input_node(name, dtype, Level.TENSOR))
        else:
            nodes.append(node(op, dtype, args, attrs))
    return nodes, terms["block_head"], terms["block_max"]


def _is_decoded(x: Node) -> bool:
    """Whether it is a float that is made of integer operands alone."""
    if (x.op, x.dtype, x.level) != ("bitcast", "float32", Level.ELEMENT):
        return False
    return all(each.dtype not in FORMATS for each in ordered(x.args))


def _tables(nodes: list[Node]) -> dict[Node, np.ndarray]:
    """The values of all that depends on the place alone."""
    found: dict[Node, np.ndarray] = {}
    for x in nodes:
        if x is _PLACE:
            found[x] = np.arange(LONGEST, dtype=np.int32)
        elif x.args and x.level == Level.ELEMENT and all(_is_known(arg, found) for arg in x.args):
            found[x] = NUMPY.call(Function.cut({"x": x}), {"_place": found[_PLACE]})["x"]
    return {x: table for x, table in found.items() if x.dtype != "bool"}


def _is_known(x: Node, tables: dict[Node, np.ndarray]) -> bool:
    return x in tables or x.level == Level.CONSTANT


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
