"""The loop around a pass: over the chunks that a thread claims, and over each chunk's elements."""

from contextlib import nullcontext
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .._dtypes import to_numpy
from .._global_norm import combine
from .._layout import Layout
from .._program import Pass
from . import x86
from .vector_ops import TYPES, Vector, VectorOps

_LANES = 16
_PREFETCH_BYTES = 1024  # Long arithmetic keeps the processor from looking this far ahead itself.
_INDEX = ir.IntType(64)

#: The addresses of the table and the float64 scalars that `Layout` describes, and of the queue: the
#: next chunk to claim, the number of chunks, and then the chunks.
SIGNATURE = types.void(types.int64, types.int64, types.int64)


def generate(sweep: Pass) -> Any:
    """A function for use in Numba code, which runs the pass until the queue is empty."""

    @intrinsic
    def run(typing_context: Any, table: Any, scalars: Any, queue: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, addresses: Any) -> Any:
            with x86.flushing(builder) if x86.IS_X86 else nullcontext():
                _Emitter(builder, sweep, *addresses).drain_queue()
            return context.get_dummy_value()

        return SIGNATURE, emit

    return run


class _Emitter:
    def __init__(self, builder: Any, sweep: Pass, table: Any, scalars: Any, queue: Any) -> None:
        self.builder, self.sweep, self.layout = builder, sweep, Layout.of(sweep)
        self.table, self.scalars, self.queue = table, scalars, queue
        self.scalar_ops = VectorOps(builder, 1)

    def drain_queue(self) -> None:
        build = self.builder
        claim, work, done = (build.append_basic_block(name) for name in ("claim", "work", "done"))
        build.branch(claim)
        with build.goto_block(claim):
            chunk = build.atomic_rmw("add", self._at(self.queue, 0), _INDEX(1), "monotonic")
            build.cbranch(build.icmp_signed("<", chunk, self._read(self.queue, 1)), work, done)
        build.position_at_end(work)
        entry = build.add(build.mul(chunk, _INDEX(3)), _INDEX(2))
        self._run_chunk(*(self._read(self.queue, build.add(entry, _INDEX(n))) for n in range(3)))
        build.branch(claim)
        build.position_at_end(done)

    def _run_chunk(self, tensor: Any, start: Any, stop: Any) -> None:
        build, layout = self.builder, self.layout
        row = build.mul(tensor, _INDEX(len(layout.columns)))
        cells = {
            name: self._at(self.table, build.add(row, _INDEX(column)))
            for column, name in enumerate(layout.columns)
        }
        shared = self._setup(cells)
        addresses = {name: build.load(cells[name]) for name in layout.operands}
        middle = build.sub(stop, build.urem(build.sub(stop, start), _INDEX(_LANES)))
        for lanes, begin, end in ((_LANES, start, middle), (1, middle, stop)):
            ops = (x86.FlushingOps if x86.IS_X86 else VectorOps)(build, lanes)
            parts = self._run_elements(ops, shared, addresses, begin, end)
            for name, kind in self.sweep.totals:  # Integers: the order of threads cannot matter.
                part = self.scalar_ops.cast(parts[name], "int64").value
                build.atomic_rmw(
                    "add" if kind == "total" else "max", cells[name], part, "monotonic"
                )

    def _setup(self, cells: dict[str, Any]) -> dict[str, Vector]:
        inputs = {}
        for name, dtype in self.sweep.setup.inputs.items():
            if name in cells:
                wide = Vector(self.builder.load(cells[name]), "int64")
            else:
                place = self.layout.scalars.index(name)
                wide = Vector(self._read(self.scalars, place, "float64"), "float64")
            inputs[name] = self.scalar_ops.cast(wide, dtype)
        return self.sweep.setup(self.scalar_ops, inputs)

    def _run_elements(
        self,
        ops: VectorOps,
        shared: dict[str, Vector],
        addresses: dict[str, Any],
        start: Any,
        stop: Any,
    ) -> dict[str, Vector]:
        """Emit the loop over a range of elements, and return its totals."""
        build, body, kinds = self.builder, self.sweep.body, dict(self.sweep.totals)
        values = {name: ops.spread(value) for name, value in shared.items()}
        wide = {name: "int64" if kinds[name] == "total" else body.outputs[name] for name in kinds}
        running = {
            name: cgutils.alloca_once_value(build, ops.constant(0, dtype).value)
            for name, dtype in wide.items()
        }

        def so_far(name: str) -> Vector:
            return Vector(build.load(running[name]), wide[name])

        with cgutils.for_range_slice(build, start, stop, _INDEX(ops.lanes)) as (index, _):

            def place(name: str, dtype: str) -> Any:
                element = self._at(addresses[name], index, dtype)
                return build.bitcast(element, ops.type_of(dtype).as_pointer())

            for name, dtype in self.sweep.operands.items():
                loaded = build.load(place(name, dtype), align=to_numpy(dtype).itemsize)
                values[name] = Vector(loaded, dtype)
                if ops.lanes > 1:
                    self._prefetch(place(name, dtype))
            for name, result in body(ops, values).items():
                if name in kinds:
                    both = combine(ops, kinds[name], so_far(name), ops.cast(result, wide[name]))
                    build.store(both.value, running[name])
                else:
                    width = to_numpy(result.dtype).itemsize
                    build.store(result.value, place(name, result.dtype), align=width)
        return {name: ops.across_lanes(kind, so_far(name)) for name, kind in kinds.items()}

    def _prefetch(self, pointer: Any) -> None:
        """A hint for a read into the nearest cache. It cannot fault beyond a tensor's end."""
        build, word, byte_pointer = self.builder, TYPES["int32"], ir.IntType(8).as_pointer()
        signature = ir.FunctionType(ir.VoidType(), [byte_pointer, word, word, word])
        prefetch = cgutils.get_or_insert_function(build.module, signature, "llvm.prefetch.p0")
        ahead = build.gep(build.bitcast(pointer, byte_pointer), [_INDEX(_PREFETCH_BYTES)])
        build.call(prefetch, [ahead, word(0), word(3), word(1)])

    def _at(self, address: Any, index: Any, dtype: str = "int64") -> Any:
        array = self.builder.inttoptr(address, TYPES[dtype].as_pointer())
        return self.builder.gep(array, [_INDEX(index) if isinstance(index, int) else index])

    def _read(self, address: Any, index: Any, dtype: str = "int64") -> Any:
        return self.builder.load(self._at(address, index, dtype))
