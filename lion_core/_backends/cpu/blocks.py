"""The innermost loops of a pass with 8-bit slots, which take one block at a time."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from llvmlite import ir

from ..._compile.blocks import LONGEST, phases_of
from ..._compile.global_norm import combine
from ..._compile.passes import Pass
from ..._ir.dtypes import to_numpy
from ..._ir.ops import BLOCK
from .building import INDEX, counting, variable
from .elements import Elements
from .vector_ops import TYPES, Vector, VectorOps


class Blocks(Elements):
    """Ranges begin with a block. Vectors take ordinary blocks, and one lane a longer one."""

    def __init__(
        self, sweep: Pass, addresses: Mapping[str, Any], shared: dict[str, Vector], builder: Any
    ) -> None:
        super().__init__(sweep, addresses, shared)
        self._phases = phases_of(sweep)
        self._own = {name: _buffer(builder) for name in self._phases.buffers}
        self._own |= {name: _constant(builder, name, x) for name, x in self._phases.tables.items()}

    def run(
        self, ops: VectorOps, start: Any, stop: Any, backups: Mapping[str, Any]
    ) -> dict[str, Vector]:
        build, scalar = ops.builder, VectorOps(ops.builder, 1)
        running = {name: variable(build, INDEX(0)) for name, _ in self._sweep.totals}

        def so_far(name: str) -> Vector:
            return Vector(build.load(running[name]), "int64")

        with counting(build, start, stop, BLOCK if ops.lanes > 1 else LONGEST) as begin:
            length = INDEX(BLOCK) if ops.lanes > 1 else build.sub(stop, begin)
            copies = self._moved(build, backups, build.sub(begin, start))
            totals = self._run_block(ops, begin, length, copies)
            for name, kind in self._sweep.totals:
                build.store(combine(scalar, kind, so_far(name), totals[name]).value, running[name])
        return {name: so_far(name) for name in running}

    def rest(self, builder: Any, length: Any, lanes: int) -> Any:
        over = builder.urem(length, INDEX(BLOCK))
        is_even = builder.icmp_signed("==", over, INDEX(0))
        return builder.select(is_even, over, builder.add(over, INDEX(BLOCK)))

    def _run_block(
        self, ops: VectorOps, begin: Any, length: Any, backups: Mapping[str, Any]
    ) -> dict[str, Vector]:
        scalar, known = VectorOps(ops.builder, 1), dict(self._shared)
        addresses = self._moved(ops.builder, self._addresses, begin) | self._own
        for sweep, start, stop in self._phases.steps:
            inputs = {name: scalar.cast(known[name], x) for name, x in sweep.setup.inputs.items()}
            streamed = () if stop else self._addresses
            elements = Elements(sweep, addresses, sweep.setup(scalar, inputs), streamed)
            end = INDEX(stop) if stop else length
            known |= elements.run(ops, INDEX(start), end, {} if stop or start else backups)
        return known

    def _moved(self, builder: Any, addresses: Mapping[str, Any], by: Any) -> dict[str, Any]:
        """The addresses, so many elements further on."""
        dtypes = self._sweep.operands | self._sweep.body.outputs
        return {
            name: builder.add(x, builder.mul(by, INDEX(to_numpy(dtypes[name]).itemsize)))
            for name, x in addresses.items()
        }


def _buffer(builder: Any) -> Any:
    with builder.goto_entry_block():
        place = builder.alloca(TYPES["float32"], LONGEST)
    place.align = 64
    return builder.ptrtoint(place, INDEX)


def _constant(builder: Any, name: str, values: np.ndarray) -> Any:
    kind = ir.ArrayType(TYPES[values.dtype.name], len(values))
    table = ir.GlobalVariable(builder.module, kind, name)
    table.initializer, table.global_constant = kind(values.tolist()), True
    table.linkage, table.align = "private", 64
    return builder.ptrtoint(table, INDEX)
