"""The loop around a pass: over the chunks that a thread claims, and over each chunk's parts."""

from contextlib import nullcontext
from typing import Any

from ..._compile.global_norm import combine
from ..._compile.layout import Layout
from ..._compile.passes import Pass
from ..._ir.dtypes import FORMATS, HALF
from . import x86
from .blocks import Blocks
from .building import INDEX, counting, element, variable
from .elements import Elements
from .vector_ops import TYPES, Vector, VectorOps

_LANES = 16
_BLOCK = 512  # Elements that are tried at a time. Their backups stay in the nearest cache.
_BACKUP_BYTES = 8 * _BLOCK + 64  # Strides of 4096 bytes would compete for the same cache sets.


def emit(builder: Any, sweep: Pass, table: Any, scalars: Any, queue: Any, scratch: Any) -> None:
    """Code that runs the pass until the queue is empty. Several threads may run it at once.

    `Layout` describes the table and the float64 scalars. The queue holds the next chunk to claim,
    the number of chunks, and then the chunks. Each thread brings `scratch_bytes` of its own.
    """
    layout = Layout.of(sweep)
    aligned = builder.and_(builder.add(scratch, INDEX(63)), INDEX(-64))
    overwritten = [name for name in sweep.operands if name in sweep.body.outputs]
    backups = {
        name: builder.add(aligned, INDEX(at * _BACKUP_BYTES)) for at, name in enumerate(overwritten)
    }
    claim, work, done = (builder.append_basic_block(name) for name in ("claim", "work", "done"))
    with x86.flushing(builder) if x86.is_usable() else nullcontext():
        builder.branch(claim)
        builder.position_at_end(claim)
        number = builder.atomic_rmw("add", element(builder, queue, 0), INDEX(1), "monotonic")
        count = builder.load(element(builder, queue, 1))
        builder.cbranch(builder.icmp_signed("<", number, count), work, done)

        builder.position_at_end(work)
        entry = element(builder, queue, builder.add(builder.mul(number, INDEX(3)), INDEX(2)))
        tensor, start, stop = (builder.load(builder.gep(entry, [INDEX(n)])) for n in range(3))
        row = element(builder, table, builder.mul(tensor, INDEX(len(layout.columns))))
        cells = {name: builder.gep(row, [INDEX(at)]) for at, name in enumerate(layout.columns)}
        _Chunk(builder, sweep, cells, scalars).run(start, stop, backups)
        builder.branch(claim)
        builder.position_at_end(done)


def scratch_bytes(sweep: Pass) -> int:
    return _BACKUP_BYTES * len(sweep.operands) + 64


class _Chunk:
    """`cells` points to its tensor's row of the table."""

    def __init__(self, builder: Any, sweep: Pass, cells: dict[str, Any], scalars: Any) -> None:
        self._builder, self._sweep, self._cells = builder, sweep, cells
        self._scalar_ops = VectorOps(builder, 1)
        addresses = {name: builder.load(cells[name]) for name in Layout.of(sweep).operands}
        arguments = sweep, addresses, self._setup(scalars)
        has_blocks = sweep.body.has_blocks
        self._elements = Blocks(*arguments, builder) if has_blocks else Elements(*arguments)
        # Rounding to 16 bits is a long chain, and a processor overlaps more of it side by side.
        rounds = not has_blocks and not {*HALF}.isdisjoint(sweep.body.outputs.values())
        self._lanes = 2 * _LANES if rounds else _LANES
        self._totals = {name: variable(builder, INDEX(0)) for name, _ in sweep.totals}

    def run(self, start: Any, stop: Any, backups: dict[str, Any]) -> None:
        build = self._builder
        middle = build.sub(stop, self._elements.rest(build, build.sub(stop, start), self._lanes))
        if x86.is_usable():
            start = self._run_until_underflow(start, middle, backups)
        for lanes, begin, end in ((self._lanes, start, middle), (1, middle, stop)):
            ops = (x86.FlushingOps if x86.is_usable() else VectorOps)(build, lanes)
            self._count(self._elements.run(ops, begin, end, {}))
        if x86.is_usable():  # So that the next chunk is tried again. Writing the mode is slow.
            with build.if_then(x86.has_underflowed(build), likely=False):
                x86.forget_underflow(build)
        for name, kind in self._sweep.totals:  # Integers: the order of threads cannot matter.
            operation = "add" if kind == "reduce_sum" else "max"
            build.atomic_rmw(
                operation, self._cells[name], build.load(self._totals[name]), "monotonic"
            )

    def _run_until_underflow(self, start: Any, stop: Any, backups: dict[str, Any]) -> Any:
        """Run blocks with `HopefulOps`, take back the first that fails, and return its start."""
        build, ops = self._builder, x86.HopefulOps(self._builder, self._lanes)
        reached, leave = variable(build, stop), build.append_basic_block("leave")
        with counting(build, start, stop, _BLOCK) as begin:
            end = build.add(begin, INDEX(_BLOCK))
            end = build.select(build.icmp_signed("<", end, stop), end, stop)
            parts = self._elements.run(ops, begin, end, backups)
            with build.if_then(x86.has_underflowed(build), likely=False):
                self._elements.undo(ops, begin, end, backups)
                build.store(begin, reached)
                build.branch(leave)
            self._count(parts)
        build.branch(leave)
        build.position_at_end(leave)
        return build.load(reached)

    def _count(self, parts: dict[str, Vector]) -> None:
        for name, kind in self._sweep.totals:
            so_far = Vector(self._builder.load(self._totals[name]), "int64")
            both = combine(self._scalar_ops, kind, so_far, parts[name])
            self._builder.store(both.value, self._totals[name])

    def _setup(self, scalars: Any) -> dict[str, Vector]:
        inputs = {}
        for name, dtype in self._sweep.setup.inputs.items():
            wide = "float64" if dtype in FORMATS else "int64"
            if name in self._cells:
                place = self._builder.bitcast(self._cells[name], TYPES[wide].as_pointer())
            else:
                at = Layout.of(self._sweep).scalars.index(name)
                place = element(self._builder, scalars, at, TYPES[wide])
            inputs[name] = self._scalar_ops.cast(Vector(self._builder.load(place), wide), dtype)
        return self._sweep.setup(self._scalar_ops, inputs)
