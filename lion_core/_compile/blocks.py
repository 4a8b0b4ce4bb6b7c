"""Graphs with 8-bit slots, cut so that a kernel can take one block at a time."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from .._backends.numpy_ops import NUMPY
from .._ir import int8
from .._ir.graph import Function, Level, Node, input_node, node, ordered, rewritten
from .._ir.ops import BLOCK, HEAD
from .._ir.value import constant, symbol
from .passes import SCALAR, Pass, cut_passes, setup_and_body

#: No block has as many elements.
LONGEST = 2 * BLOCK
_PLACE = input_node("_place", "int32", Level.ELEMENT)
#: The operands of `conversions`, and the scalar that encoding reads.
CODES, VALUES, PHASE = "codes", "values", f"{SCALAR}0"


class Phases(NamedTuple):
    """A pass over one block. Each phase's setup reads the totals of those before it.

    Attributes:
        head: Sums the headers, over the block's first elements.
        main: Does all that is not encoding, and finds the block's maxima.
        encoding: Writes the new codes: in the head, and after it, where no header is in the way.
        kept: The float32 operands, one block long, that `main` writes and `encoding` reads.
        tables: The constant operands, which depend only on an element's place in its block.
    """

    head: Pass
    main: Pass
    encoding: tuple[Pass, Pass]
    kept: tuple[str, ...]
    tables: dict[str, np.ndarray]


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
            nodes.append(_PLACE)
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
    tables = _tables(nodes)
    named = {x: f"_p{at}" for at, x in enumerate(tables)}
    later = {x: set(table[HEAD:].tolist()) for x, table in tables.items()}
    after_head = {x: constant(min(own), x.dtype).node for x, own in later.items() if len(own) == 1}
    unchanged = {x: x for x in kept}

    def phase(results: dict[str, Node], stored: dict[Node, str], kinds: Any = ()) -> Pass:
        return Pass(*setup_and_body(results, {}, stored | named), tuple(kinds))

    found = (
        phase(heads, {}, ((name, "reduce_sum") for name in heads)),
        phase(outputs, {}, reduced),
        (phase(codes, kept), phase(rewritten(codes, given=after_head | unchanged), kept)),
    )
    return Phases(*found, tuple(kept.values()), {named[x]: tables[x] for x in tables})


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
