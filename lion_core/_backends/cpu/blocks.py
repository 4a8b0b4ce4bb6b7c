"""The innermost loops of a kernel with 8-bit slots, which take one block at a time."""

from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from ..._compile.kernel import Kernel
from ..._compile.scheduler import setup_and_body
from ..._ir.graph import Function, Level, Node, input_node, node, ordered, rewritten
from ..._ir.ops import BLOCK, HEAD
from ..._ir.value import constant
from ..._util.dtypes import FORMATS, to_numpy
from ..numpy_ops import NUMPY
from .building import INDEX, counting, local_memory, variable
from .elements import Elements
from .vector_ops import TYPES, Vector, VectorOps

_LONGEST = 2 * BLOCK  # No block has as many elements.
_PLACE = input_node("_place", "int32", Level.ELEMENT)


class Blocks(Elements):
    """Ranges begin with a block. Vectors take ordinary blocks, and one lane a longer one."""

    def __init__(
        self, kernel: Kernel, addresses: Mapping[str, Any], shared: dict[str, Vector], builder: Any
    ) -> None:
        super().__init__(kernel, addresses, shared)
        self._phases, buffers, tables = _phases(kernel)
        self._own = {name: local_memory(builder, 4 * _LONGEST) for name in buffers}
        self._own |= {name: _constant(builder, name, x) for name, x in tables.items()}

    def run(
        self, ops: VectorOps, start: Any, stop: Any, backups: Mapping[str, Any]
    ) -> dict[str, Vector]:
        build, scalar = ops.builder, VectorOps(ops.builder, 1)
        running = {name: variable(build, INDEX(0)) for name, _ in self._kernel.sums}

        def so_far(name: str) -> Vector:
            return Vector(build.load(running[name]), "int64")

        with counting(build, start, stop, BLOCK if ops.lanes > 1 else _LONGEST) as begin:
            length = INDEX(BLOCK) if ops.lanes > 1 else build.sub(stop, begin)
            copies = self._moved(build, backups, build.sub(begin, start))
            addresses, known = self._moved(build, self._addresses, begin), dict(self._shared)
            for phase, first, last in self._phases:
                inputs = {
                    name: scalar.cast(known[name], x) for name, x in phase.setup.inputs.items()
                }
                shared, streamed = phase.setup(scalar, inputs), () if last else addresses
                elements = Elements(phase, addresses | self._own, shared, streamed)
                end = INDEX(last) if last else length
                known |= elements.run(ops, INDEX(first), end, {} if first or last else copies)
            for name, kind in self._kernel.sums:
                build.store(scalar.combined(kind, [so_far(name), known[name]]).value, running[name])
        return {name: so_far(name) for name in running}

    def rest(self, builder: Any, length: Any, lanes: int) -> Any:
        over = builder.urem(length, INDEX(BLOCK))
        is_even = builder.icmp_signed("==", over, INDEX(0))
        return builder.select(is_even, over, builder.add(over, INDEX(BLOCK)))

    def _moved(self, builder: Any, addresses: Mapping[str, Any], by: Any) -> dict[str, Any]:
        """The addresses, so many elements further on."""
        return {
            name: builder.add(
                x, builder.mul(by, INDEX(to_numpy(self._kernel.dtypes[name]).itemsize))
            )
            for name, x in addresses.items()
        }


class _Phase(NamedTuple):
    """A loop over a block, from `start` to `stop` or else to its end."""

    kernel: Kernel
    start: int = 0
    stop: int | None = None


@cache
def _phases(kernel: Kernel) -> tuple[list[_Phase], list[str], dict[str, np.ndarray]]:
    """Read the headers, decode, do the rest and find the maxima, and encode.

    The head is encoded apart, so that the other elements pay nothing for the header. Also returns
    the float32 buffers between the phases, and tables of what depends on the place alone.
    """
    terms: dict[str, dict[str, Node]] = {"block_head": {}, "block_max": {}}
    nodes: list[Node] = []
    for op, dtype, places, attrs in kernel.body.code:
        args = tuple(nodes[place] for place in places)
        if op == "input":
            level = Level.ELEMENT if attrs[0] in kernel.reads else Level.TENSOR
            nodes.append(input_node(attrs[0], dtype, level))
        elif op in terms:
            terms[op][name := f"_b{len(nodes)}"] = args[0]
            nodes.append(input_node(name, dtype, Level.TENSOR))
        else:
            nodes.append(_PLACE if op == "block_place" else node(op, dtype, args, attrs))
    heads, maxima = terms.values()
    outputs = {name: nodes[place] for name, place in kernel.body.results}
    codes = {name: outputs.pop(name) for name, x in kernel.body.outputs.items() if x == "int8"}
    encoded = dict.fromkeys(bits.args[0] for bits in maxima.values() if bits.op == "bitcast")
    tables = _tables(nodes)
    named = {x: f"_p{at}" for at, x in enumerate(tables)}
    old = {x: f"_d{at}" for at, x in enumerate(nodes) if _is_decoded(x)}
    new = {x: f"_e{at}" for at, x in enumerate(encoded)}

    def cut(results: dict[str, Node], stored: dict[Node, str], sums: Any = ()) -> Kernel:
        return Kernel(*setup_and_body(results, stored | named), tuple(sums))

    later = {x: set(table[HEAD:].tolist()) for x, table in tables.items()}
    same = {x: constant(min(own), x.dtype).node for x, own in later.items() if len(own) == 1}
    sums = *kernel.sums, *((name, "reduce_max") for name in maxima)
    phases = [
        _Phase(cut(heads, {}, ((name, "reduce_sum") for name in heads)), stop=HEAD),
        _Phase(cut({name: x for x, name in old.items()}, {})),
        _Phase(cut(outputs | maxima | {name: x for x, name in new.items()}, old, sums)),
        _Phase(cut(codes, new), stop=HEAD),
        _Phase(cut(rewritten(codes, given=same | {x: x for x in new}), new), start=HEAD),
    ]
    return phases, [*old.values(), *new.values()], {named[x]: tables[x] for x in tables}


def _is_decoded(x: Node) -> bool:
    """Whether it is a float that is made of integer operands alone."""
    if (x.op, x.dtype, x.level) != ("bitcast", "float32", Level.ELEMENT):
        return False
    return all(each.dtype not in FORMATS for each in ordered(x.args))


def _tables(nodes: list[Node]) -> dict[Node, np.ndarray]:
    found = {_PLACE: np.arange(_LONGEST, dtype=np.int32)}
    for x in nodes:
        is_known = all(arg in found or arg.level == Level.CONSTANT for arg in x.args)
        if x.args and x.level == Level.ELEMENT and is_known:
            found[x] = NUMPY.call(Function.cut({"x": x}), {"_place": found[_PLACE]})["x"]
    return {x: table for x, table in found.items() if x.dtype != "bool"}


def _constant(builder: Any, name: str, values: np.ndarray) -> Any:
    kind = ir.ArrayType(TYPES[values.dtype.name], len(values))
    table = ir.GlobalVariable(builder.module, kind, name)
    table.initializer, table.global_constant = kind(values.tolist()), True
    table.linkage, table.align = "private", 64
    return builder.ptrtoint(table, INDEX)
