"""The innermost loop: a pass's body over a range of one tensor's elements."""

import math
from collections.abc import Container, Mapping
from typing import Any

from llvmlite import ir

from ..._compile.global_norm import combine
from ..._compile.passes import Pass
from ..._ir.dtypes import FORMATS, HALF, to_numpy
from .building import BYTE_POINTER, INDEX, counting, element, intrinsic, variable
from .vector_ops import TYPES, Vector, VectorOps

_PREFETCH_BYTES = 384  # Long arithmetic keeps the processor from looking this far ahead itself.


class Elements:
    """Emits loops for one tensor, given its operands' addresses and the results of the setup.

    Only the operands that are `streamed` from memory, by default all, are fetched ahead.
    """

    def __init__(
        self,
        sweep: Pass,
        addresses: Mapping[str, Any],
        shared: dict[str, Vector],
        streamed: Container[str] | None = None,
    ) -> None:
        self._streamed = addresses if streamed is None else streamed
        self._sweep, self._addresses, self._shared = sweep, addresses, shared

    def run(
        self, ops: VectorOps, start: Any, stop: Any, backups: Mapping[str, Any]
    ) -> dict[str, Vector]:
        """Returns the range's totals. Operands are first copied to their `backups`, if any."""
        build, body, kinds = ops.builder, self._sweep.body, dict(self._sweep.totals)
        # A processor hands on an operand's NaN, or makes one whose low bits are clear.
        floats = {*self._sweep.operands.values(), *body.outputs.values()} & {*HALF, *FORMATS}
        ops.has_short_nans = len(floats) == 1 and floats <= {*HALF}
        shared = {k: _short(build, x) if ops.has_short_nans else x for k, x in self._shared.items()}
        values = {name: ops.spread(value) for name, value in shared.items()}
        zeros = {
            name: ops.partly_reduced(kinds[name], ops.constant(0, body.outputs[name]))
            for name in kinds
        }
        running = {name: variable(build, zero.value) for name, zero in zeros.items()}

        def so_far(name: str) -> Vector:
            return Vector(build.load(running[name]), zeros[name].dtype)

        with counting(build, start, stop, ops.lanes) as index:
            for name, dtype in self._sweep.operands.items():
                values[name] = _load(ops, self._addresses[name], index, dtype)
                if ops.lanes > 1 and name in self._streamed:
                    _prefetch(build, _pointer(ops, self._addresses[name], index, dtype))
                if name in backups:
                    _store(ops, backups[name], build.sub(index, start), values[name])
            for name, result in body(ops, values).items():
                if name in kinds:
                    part = ops.partly_reduced(kinds[name], result)
                    build.store(combine(ops, kinds[name], so_far(name), part).value, running[name])
                else:
                    _store(ops, self._addresses[name], index, result)
        return {name: ops.reduced(kind, so_far(name)) for name, kind in kinds.items()}

    def rest(self, builder: Any, length: Any, lanes: int) -> Any:
        """How many elements at the end of a range are left to one lane."""
        return builder.urem(length, INDEX(lanes))

    def undo(self, ops: VectorOps, start: Any, stop: Any, backups: Mapping[str, Any]) -> None:
        """Put back what `run` has copied."""
        with counting(ops.builder, start, stop, ops.lanes) as index:
            for name, backup in backups.items():
                old = _load(ops, backup, ops.builder.sub(index, start), self._sweep.operands[name])
                _store(ops, self._addresses[name], index, old)


def _short(builder: Any, scalar: Vector) -> Vector:
    """The scalar, or the usual NaN for any other."""
    if scalar.dtype not in FORMATS:
        return scalar
    ops = VectorOps(builder, 1)
    return ops.where(ops.equal(scalar, scalar), scalar, ops.constant(math.nan, scalar.dtype))


def _pointer(ops: VectorOps, address: Any, index: Any, dtype: str) -> Any:
    first = element(ops.builder, address, index, TYPES[dtype])
    return ops.builder.bitcast(first, ops.type_of(dtype).as_pointer())


def _load(ops: VectorOps, address: Any, index: Any, dtype: str) -> Vector:
    pointer = _pointer(ops, address, index, dtype)
    return Vector(ops.builder.load(pointer, align=to_numpy(dtype).itemsize), dtype)


def _store(ops: VectorOps, address: Any, index: Any, x: Vector) -> None:
    pointer = _pointer(ops, address, index, x.dtype)
    ops.builder.store(x.value, pointer, align=to_numpy(x.dtype).itemsize)


def _prefetch(builder: Any, pointer: Any) -> None:
    """A hint for a read into the nearest cache. It cannot fault beyond a tensor's end."""
    ahead = builder.gep(builder.bitcast(pointer, BYTE_POINTER), [INDEX(_PREFETCH_BYTES)])
    word = TYPES["int32"]
    intrinsic(builder, "prefetch.p0", ir.VoidType(), ahead, word(0), word(3), word(1))
