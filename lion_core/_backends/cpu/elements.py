"""The innermost loop: a kernel's body over a range of one row's elements."""

import math
from collections.abc import Container, Mapping
from typing import Any

from ..._compile.kernel import Kernel
from ..._util.dtypes import FORMATS, HALF, to_numpy
from .building import BYTE_POINTER, INDEX, counting, element, prefetch, variable
from .vector_ops import TYPES, Vector, VectorOps

_PREFETCH_BYTES = 384  # Long arithmetic keeps the processor from looking this far ahead itself.
_PAIRED = {"bfloat16", "int16"}


class Elements:
    """Emits loops, given the addresses of the arrays that vary along the row, and the other values.

    Only the arrays that are `streamed` from memory, by default all, are fetched ahead.

    Attributes:
        overwritten: The arrays that it reads and stores, such as sums for each column.
    """

    def __init__(
        self,
        kernel: Kernel,
        addresses: Mapping[str, Any],
        shared: dict[str, Vector],
        streamed: Container[str] | None = None,
    ) -> None:
        self._streamed = addresses if streamed is None else streamed
        self._kernel, self._addresses, self._shared = kernel, addresses, shared
        self._reads = [x for x in (*kernel.reads, *dict(kernel.sums)) if x in addresses]
        self.overwritten = [name for name in self._reads if name in kernel.body.outputs]

    def run(
        self, ops: VectorOps, start: Any, stop: Any, backups: Mapping[str, Any]
    ) -> dict[str, Vector]:
        """Returns the range's sums. Arrays are first copied to their `backups`, if any."""
        build, body, dtypes = ops.builder, self._kernel.body, self._kernel.dtypes
        kinds = dict(self._kernel.sums)
        # A processor hands on an operand's NaN, or makes one whose low bits are clear.
        floats = {dtypes[name] for name in (*self._reads, *body.outputs)} & {*HALF, *FORMATS}
        ops.has_short_nans = len(floats) == 1 and floats <= {*HALF}
        shared = {k: _short(build, x) if ops.has_short_nans else x for k, x in self._shared.items()}
        values = {name: ops.spread(shared[name]) for name in body.inputs if name in shared}
        zeros = {
            name: ops.partly_reduced(kinds[name], ops.constant(0, body.outputs[name]))
            for name in kinds
            if name not in self._addresses
        }
        running = {name: variable(build, zero.value) for name, zero in zeros.items()}
        moved = {dtypes[name] for name in (*self._reads, *body.outputs) if name not in running}
        in_pairs = ops.lanes > 1 and moved <= _PAIRED  # Any order will do, if all arrays have it.
        read, write = (_load_pairs, _store_pairs) if in_pairs else (load, store)

        def so_far(name: str) -> Vector:
            return Vector(build.load(running[name]), zeros[name].dtype)

        with counting(build, start, stop, ops.lanes) as index:
            for name in self._reads:
                address, dtype = self._addresses[name], dtypes[name]
                values[name] = read(ops, address, index, dtype)
                if ops.lanes > 1 and name in self._streamed:
                    place = build.bitcast(_pointer(ops, address, index, dtype), BYTE_POINTER)
                    prefetch(build, build.gep(place, [INDEX(_PREFETCH_BYTES)]))
                if name in backups:
                    old = load(ops, address, index, dtype)
                    store(ops, backups[name], build.sub(index, start), old)
            for name, result in body(ops, values).items():
                if name in running:
                    part = ops.partly_reduced(kinds[name], result)
                    build.store(
                        ops.combined(kinds[name], [so_far(name), part]).value, running[name]
                    )
                    continue
                if name in kinds:
                    result = ops.combined(
                        kinds[name], [values[name], ops.cast(result, dtypes[name])]
                    )
                write(ops, self._addresses[name], index, result)
        return {name: ops.reduced(kinds[name], so_far(name)) for name in running}

    def rest(self, builder: Any, length: Any, lanes: int) -> Any:
        """How many elements at the end of a range are left to one lane."""
        return builder.urem(length, INDEX(lanes))

    def undo(self, ops: VectorOps, start: Any, stop: Any, backups: Mapping[str, Any]) -> None:
        """Put back what `run` has copied."""
        with counting(ops.builder, start, stop, ops.lanes) as index:
            for name, backup in backups.items():
                old = load(ops, backup, ops.builder.sub(index, start), self._kernel.dtypes[name])
                store(ops, self._addresses[name], index, old)


def _short(builder: Any, scalar: Vector) -> Vector:
    """The scalar, or the usual NaN for any other."""
    if scalar.dtype not in FORMATS:
        return scalar
    ops = VectorOps(builder, 1)
    return ops.where(ops.equal(scalar, scalar), scalar, ops.constant(math.nan, scalar.dtype))


def _pointer(ops: VectorOps, address: Any, index: Any, dtype: str) -> Any:
    first = element(ops.builder, address, index, TYPES[dtype])
    return ops.builder.bitcast(first, ops.type_of(dtype).as_pointer())


def load(ops: VectorOps, address: Any, index: Any, dtype: str) -> Vector:
    pointer = _pointer(ops, address, index, dtype)
    return Vector(ops.builder.load(pointer, align=to_numpy(dtype).itemsize), dtype)


def store(ops: VectorOps, address: Any, index: Any, x: Vector) -> None:
    pointer = _pointer(ops, address, index, x.dtype)
    ops.builder.store(x.value, pointer, align=to_numpy(x.dtype).itemsize)


def _load_pairs(ops: VectorOps, address: Any, index: Any, dtype: str) -> Vector:
    """The even elements, and then the odd. In that order they widen without crossing lanes."""
    build, words = ops.builder, VectorOps(ops.builder, ops.lanes // 2).type_of("int32")
    pairs = build.bitcast(load(ops, address, index, dtype).value, words)
    halves = (build.ashr(x, words(16)) for x in (build.shl(pairs, words(16)), pairs))
    wide = build.shuffle_vector(*halves, ops.type_of("int32")([*range(ops.lanes)]))
    return Vector(build.trunc(wide, ops.type_of(dtype)), dtype)


def _store_pairs(ops: VectorOps, address: Any, index: Any, x: Vector) -> None:
    build = ops.builder
    even, odd = ops.halves(build.zext(x.value, ops.type_of("int32")))
    pairs = build.or_(even, build.shl(odd, odd.type(16)))
    store(ops, address, index, Vector(build.bitcast(pairs, ops.type_of(x.dtype)), x.dtype))
