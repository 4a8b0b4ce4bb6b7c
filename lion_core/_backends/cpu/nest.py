"""The loops of a graph with shapes: their code, and running them on several threads."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from itertools import count
from typing import Any

import numpy as np

from ..._compile.global_norm import combine
from ..._compile.loops import Array, Call, Loop, Loops, Nest, base
from ..._ir.dtypes import to_numpy
from ..._ir.graph import Node
from . import x86
from .building import INDEX, element, variable
from .compiler import compiled
from .elements import Elements
from .threads import Threads
from .vector_ops import TYPES, Vector, VectorOps

#: Computes a node from its operands, into the last argument.
Library = Callable[[Node, Sequence[np.ndarray], np.ndarray], None]

_LANES = 16
_CHUNK = 2**15


class NestLauncher:
    """Compiles when it is made, so that nothing is left to fail."""

    def __init__(self, loops: Loops) -> None:
        self._loops, self.workspace_bytes = loops, loops.size + 64
        self._kernels = {x.nest: compiled(_emit, x.nest) for x in loops.steps if type(x) is Loop}

    def run(
        self,
        addresses: Mapping[str, int],
        workspace: np.ndarray,
        library: Library,
        threads: Threads,
    ) -> None:
        """`addresses` has each operand and scalar. The workspace's bytes are overwritten."""
        shift = -workspace.ctypes.data % 64
        origin, offsets = workspace.ctypes.data + shift, self._loops.offsets

        def view(x: Any) -> np.ndarray:
            return np.ndarray(x.shape, to_numpy(x.dtype), workspace.data, shift + offsets[base(x)])  # type: ignore[index]

        def address(x: Array) -> int:
            return addresses[x] if isinstance(x, str) else origin + offsets[x]

        for step in self._loops.steps:
            if isinstance(step, Call):
                library(step.node, [view(x) for x in step.node.args], view(step.node))
            else:
                self._run_loop(step, list(map(address, step.arrays)), view, threads)

    def _run_loop(self, loop: Loop, addresses: list[int], view: Any, threads: Threads) -> None:
        kernel, total, row = self._kernels[loop.nest], math.prod(loop.sizes), loop.sizes[-1]
        useful = threads.useful_for(total)
        kinds, parts = dict(loop.nest.running), []
        for at, (name, _) in enumerate(loop.nest.spans if kinds else ()):
            if name in kinds:
                result = view(loop.arrays[at]).reshape(-1)
                own = np.zeros((useful, result.size + 16), result.dtype)  # A cache line apart.
                parts.append((np.add if kinds[name] == "reduce_sum" else np.maximum, own, result))
                addresses[at] = own.ctypes.data
                addresses.append(own.strides[0])
        chunk = _CHUNK - _CHUNK % row if 0 < row < _CHUNK else _CHUNK
        table = np.array([0, chunk, total, *loop.sizes, *addresses], np.int64)
        threads.run(kernel, [(table.ctypes.data, number, 0, 0) for number in range(useful)])
        for operation, own, result in parts:
            operation.reduce(own[:, : result.size], out=result)


def _emit(build: Any, nest: Nest, table: Any, thread: Any, *unused: Any) -> None:
    """Claims chunks of the elements until none is left, and runs each row's part of a chunk.

    The table holds the next element to claim, a chunk's length, the number of elements, the sizes,
    the arrays' addresses, and the bytes between the threads' copies of each reduction.
    """
    cells = (build.load(element(build, table, at)) for at in count(1))
    chunk, total = next(cells), next(cells)
    sizes = [next(cells) for _ in nest.spans[0][1]]
    addresses = {name: next(cells) for name, _ in nest.spans}
    for name, _ in nest.running:
        addresses[name] = build.add(addresses[name], build.mul(thread, next(cells)))

    def smaller(a: Any, b: Any) -> Any:
        return build.select(build.icmp_signed("<", a, b), a, b)

    claim, test, work, done = (build.append_basic_block() for _ in range(4))
    position = variable(build, INDEX(0))
    with x86.flushing(build) if x86.is_usable() else nullcontext():
        build.branch(claim)
        build.position_at_end(claim)
        first = build.atomic_rmw("add", element(build, table, 0), chunk, "monotonic")
        end = smaller(build.add(first, chunk), total)
        build.store(first, position)
        build.cbranch(build.icmp_signed("<", first, total), work, done)

        build.position_at_end(work)
        at = build.load(position)
        start = build.urem(at, sizes[-1])
        stop = smaller(build.add(start, build.sub(end, at)), sizes[-1])
        rows = _row_addresses(build, nest, addresses, sizes, build.udiv(at, sizes[-1]))
        _emit_row(build, nest, rows, start, stop)
        build.store(build.add(at, build.sub(stop, start)), position)
        build.branch(test)
        build.position_at_end(test)
        build.cbranch(build.icmp_signed("<", build.load(position), end), work, claim)
        build.position_at_end(done)


def _row_addresses(
    build: Any, nest: Nest, addresses: Mapping[str, Any], sizes: list[Any], row: Any
) -> dict[str, Any]:
    indices = [INDEX(0)]
    for size in reversed(sizes[1:-1]):
        indices.insert(0, build.urem(row, size))
        row = build.udiv(row, size)
    indices = [row, *indices][-len(sizes) :]
    found = {}
    for name, spans in nest.spans:
        offset = INDEX(0)
        for size, index, varies in zip(sizes, indices, spans, strict=True):
            offset = build.add(build.mul(offset, size), index) if varies else offset
        width = INDEX(to_numpy(_dtype(nest, name)).itemsize)
        found[name] = build.add(addresses[name], build.mul(offset, width))
    return found


def _emit_row(build: Any, nest: Nest, rows: Mapping[str, Any], start: Any, stop: Any) -> None:
    def place(name: str) -> Any:
        return element(build, rows[name], 0, TYPES[_dtype(nest, name)])

    def read(name: str) -> Vector:
        return Vector(build.load(place(name)), _dtype(nest, name))

    scalar = VectorOps(build, 1)
    elements = Elements(nest.sweep, rows, {name: read(name) for name in nest.sweep.setup.inputs})
    middle = build.sub(stop, build.urem(build.sub(stop, start), INDEX(_LANES)))
    for lanes, begin, end in ((_LANES, start, middle), (1, middle, stop)):
        ops = (x86.FlushingOps if x86.is_usable() else VectorOps)(build, lanes)
        parts = elements.run(ops, begin, end, {})
        for name, kind in nest.sweep.totals:
            both = combine(scalar, kind, read(name), scalar.cast(parts[name], _dtype(nest, name)))
            build.store(both.value, place(name))


def _dtype(nest: Nest, name: str) -> str:
    if (name, "reduce_sum") in nest.running:
        return "int64"
    return (nest.sweep.body.inputs | nest.sweep.body.outputs)[name]
