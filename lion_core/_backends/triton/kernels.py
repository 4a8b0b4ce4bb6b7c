"""Triton source code for a schedule's loops.

A kernel reads all its inputs through pointers, so that none has to be on the host. A kernel's own
names start with an underscore, as those of slots and settings never do.
"""

import math
from collections.abc import Container, Sequence
from functools import cache
from typing import Any

from ..._compile.kernel import Kernel
from ..._ir.graph import Shape
from ..._ir.ops import BLOCK
from ..._util.dtypes import to_numpy
from .text_ops import Source, TextOps, Tile, Variable, type_of

_THREADS = 256
_VECTOR_BYTES = 16
# For each kind of sum: along an axis, of two parts, and into memory.
_REDUCTIONS = {
    "reduce_sum": ("tl.sum", "{} + {}", "tl.atomic_add"),
    "reduce_max": ("tl.max", "tl.maximum({}, {})", "tl.atomic_max"),
}


def launch_options(warp_size: int, wide_root: bool = False) -> dict[str, Any]:
    """What every kernel must be compiled with. A `wide_root` is taken in float64, and rounded."""
    return {"enable_fp_fusion": False, "num_warps": _THREADS // warp_size, "_wide_root": wide_root}


def kernel_source(kernel: Kernel, tile: Shape, local: Container[str]) -> Source:
    """A kernel with one program for each task of its `tables`.

    An operand's argument has each tensor's address. Another array's is the buffer that it lies in.
    The `local` operands begin at that address. To add their offset of 0 would cost registers.
    """
    ops, rank = TextOps(), kernel.rank
    ops.line(f"_task = _tasks + {1 + 2 * rank} * tl.program_id(0).to(tl.int64)")
    ops.line("_tensor = tl.load(_task)")
    ops.line(f"_cell = _cells + {sum(1 + sum(spans[:-1]) for _, spans in kernel.spans)} * _tensor")
    for axis in range(rank):
        ops.line(f"_start{axis} = tl.load(_task + {1 + axis})")
        ops.line(f"_size{axis} = tl.load(_task + {1 + rank + axis}).to(tl.int32)")
    arrays = _Arrays(ops, kernel, local)
    inputs = {name: ops.read(arrays.pointer(name), x) for name, x in kernel.setup.inputs.items()}
    shared = kernel.setup(ops, inputs)
    if tile:
        _nest(ops, kernel, arrays, shared, tile)
    else:
        _row(ops, kernel, arrays, shared)
    return ops.finish(["_tasks", "_cells", *dict(kernel.spans)])


class _Arrays:
    """Where a task's arrays lie. Each address is worked out once, until `address.cache_clear`."""

    def __init__(self, ops: TextOps, kernel: Kernel, local: Container[str]) -> None:
        self._ops, self._kernel, self._spans, self._local = ops, kernel, dict(kernel.spans), local
        widths = [1 + sum(spans[:-1]) for _, spans in kernel.spans]
        self._cells = {name: sum(widths[:at]) for at, name in enumerate(self._spans)}
        self.address = cache(self._address)

    def width(self, name: str) -> int:
        return to_numpy(self._kernel.dtypes[name]).itemsize

    def strides(self, name: str) -> dict[int, str]:
        """In bytes, by the outer axes that it spans."""
        axes = (axis for axis, varies in enumerate(self._spans[name][:-1]) if varies)
        return {
            axis: f"tl.load(_cell + {self._cells[name] + at})" for at, axis in enumerate(axes, 1)
        }

    def _address(self, name: str) -> Variable:
        """Of the task's first element."""
        base = f"{name}.to(tl.int64)" if name.startswith("_") else f"tl.load({name} + _tensor)"
        last = {self._kernel.rank - 1: self.width(name)} if self._spans[name][-1] else {}
        steps = (f"_start{axis} * {stride}" for axis, stride in (self.strides(name) | last).items())
        offset = [] if name in self._local else [f"tl.load(_cell + {self._cells[name]})"]
        return self._ops.assign(" + ".join([base, *offset, *steps]), "")

    def pointer(self, name: str, aligned: bool = False) -> str:
        """A compiler may take a hint as true everywhere. So each is about a rounded value."""
        address, kind = self.address(name), f"tl.pointer_type({type_of(self._kernel.dtypes[name])})"
        hinted = f"tl.multiple_of(({address} & -{_VECTOR_BYTES}).to({kind}), {_VECTOR_BYTES})"
        return str(self._ops.assign(hinted if aligned else f"{address}.to({kind})", ""))

    def are_aligned(self, names: Sequence[str]) -> str:
        numbers = [x for name in names for x in (self.address(name), *self.strides(name).values())]
        return f"((({' | '.join(map(str, numbers))}) & {_VECTOR_BYTES - 1}) == 0)"


def _row(ops: TextOps, kernel: Kernel, arrays: _Arrays, shared: dict[str, Any]) -> None:
    """Where all arrays are aligned, a thread moves 128 bits of the widest at a time.

    A second loop takes the task's end, or all of an unaligned one, element by element. With 8-bit
    slots it takes one block at a time, with room for the long last.
    """
    kinds, has_blocks = dict(kernel.sums), kernel.body.has_blocks
    along = [name for name, spans in kernel.spans if spans[0]]
    shared = shared | {
        x: ops.read(arrays.pointer(x), kernel.reads[x]) for x in kernel.reads if x not in along
    }
    running = {  # One for each thread.
        name: ops.assign(
            f"tl.zeros(({_THREADS},), {type_of(kernel.dtypes[name])})", kernel.dtypes[name]
        )
        for name in kinds
        if name not in along
    }

    def loop(start: str, stop: str, lanes: int, aligned: bool) -> None:
        pointers = {name: arrays.pointer(name, aligned) for name in along}
        at, size, singly = f"_at{start}", _THREADS * lanes, has_blocks and not aligned
        steps = f"{stop} - {BLOCK - 1}, {BLOCK}" if singly else f"{stop}, {size}"
        with ops.block(f"for {at} in range({start}, {steps})"):
            index = ops.assign(f"{at} + tl.arange(0, {size})", "int32")
            end = f"tl.where({stop} - {at} < {size}, {stop}, {at} + {BLOCK})" if singly else stop
            inside = ops.assign(f"{index} < {end}", "bool")
            ops.tile = Tile(size, size if singly else BLOCK, inside)
            values = {
                name: ops.assign(f"tl.load({pointers[name]} + {index}, {inside}, 0)", dtype)
                for name, dtype in kernel.reads.items()
                if name in along
            }
            for name, result in kernel.body(ops, shared | values).items():
                if name in running:
                    total, (reduce, join, _) = running[name], _REDUCTIONS[kinds[name]]
                    # With a 0 that it can see, LLVM packs a sum of flags into bits, on the stack.
                    zero = "_size0 >> 31" if kinds[name] == "reduce_sum" else 0
                    terms = f"tl.where({inside}, {result}, {zero}).to({type_of(total.dtype)})"
                    part = f"{reduce}(tl.reshape({terms}, ({_THREADS}, {lanes})), 1)"
                    ops.line(f"{total} = {join.format(total, part)}")
                else:  # A sum that varies along the only axis has one term.
                    ops.line(f"tl.store({pointers[name]} + {index}, {result}, {inside})")

    even = f"tl.where(_size0 % {BLOCK} == 0, _size0, _size0 - {BLOCK})" if has_blocks else "_size0"
    wide = f"tl.where({arrays.are_aligned(along)}, {even}, 0)" if along else "_size0 * 0"
    ops.line(f"_wide = tl.multiple_of({wide} & -{_THREADS}, {_THREADS})")
    # By the narrowest array, threads would trade the others' elements through shared memory.
    loop("0", "_wide", _VECTOR_BYTES // max(map(arrays.width, along), default=4), aligned=True)
    if has_blocks:  # Held through the first loop, they make Triton 3.6 spill.
        arrays.address.cache_clear()
    loop("_wide", "_size0", 2 if has_blocks else 1, aligned=False)
    for name, total in running.items():
        reduce, _, atomic = _REDUCTIONS[kinds[name]]
        ops.line(f'{atomic}({arrays.pointer(name)}, {reduce}({total}, 0), sem="relaxed")')


def _nest(
    ops: TextOps, kernel: Kernel, arrays: _Arrays, shared: dict[str, Any], tile: Shape
) -> None:
    """Tile after tile down the last axis but one. What does not vary along that is taken once."""
    spans, kinds, dtypes = dict(kernel.spans), dict(kernel.sums), kernel.dtypes
    axes = range(kernel.rank - len(tile), kernel.rank)
    down, last = axes[-2:]
    moved = [name for name in (*kernel.reads, *kernel.body.outputs) if name not in kinds]
    along = [name for name in dict.fromkeys(moved) if spans[name][-1]]
    lanes = min(_VECTOR_BYTES // max(map(arrays.width, along)), math.prod(tile) // _THREADS)

    def index(axis: int) -> str:
        where = ", ".join(":" if other == axis else "None" for other in axes)
        return f"({'_down + ' * (axis == down)}tl.arange(0, {tile[axis - axes[0]]}))[{where}]"

    def inside(varies: Sequence[bool], width: str) -> str:
        sizes = {axis: width if axis == last else f"_size{axis}" for axis in axes if varies[axis]}
        return " & ".join(f"({index(axis)} < {size})" for axis, size in sizes.items()) or "None"

    def branch(aligned: bool) -> None:
        width = f"tl.multiple_of(_size{last} & -{lanes}, {lanes})" if aligned else f"_size{last}"
        width = str(ops.assign(width, ""))

        @cache
        def place(name: str) -> tuple[str, str]:
            """A tile's pointers, and their mask."""
            is_wide, size = aligned and name in along, arrays.width(name)
            terms = [arrays.pointer(name, is_wide), *[index(last)] * spans[name][-1]]
            for axis, stride in arrays.strides(name).items():
                stride, unit = f"({stride} >> {size.bit_length() - 1})", _VECTOR_BYTES // size
                stride = f"tl.multiple_of({stride} & -{unit}, {unit})" if is_wide else stride
                terms += [f"{index(axis)} * {ops.assign(stride, '')}"] if axis in axes else []
            return " + ".join(terms), inside(spans[name], width)

        def read(is_inner: bool) -> dict[str, Variable]:
            names = (name for name in kernel.reads if spans[name][down] == is_inner)
            return {x: ops.assign("tl.load({}, {})".format(*place(x)), dtypes[x]) for x in names}

        def publish(name: str, terms: Any) -> None:
            (reduce, _, atomic), (pointers, mask) = _REDUCTIONS[kinds[name]], place(name)
            for at in reversed([at for at, axis in enumerate(axes) if not spans[name][axis]]):
                terms = f"{reduce}({terms}, {at}, keep_dims={mask != 'None'})"
            ops.line(f'{atomic}({pointers}, {terms}, {mask}, sem="relaxed")')

        outer = shared | read(is_inner=False)
        running = {
            name: ops.assign(f"tl.zeros({tile}, {type_of(dtypes[name])})", dtypes[name])
            for name in kinds
            if not spans[name][down]
        }
        for name in (name for name in kernel.dtypes if spans[name][down]):
            place(name)  # Before the loop. The others would only hold registers there.
        with ops.block(f"for _down in range(0, _size{down}, {tile[-2]})"):
            mask = ops.assign(inside([True] * kernel.rank, width), "bool")
            for name, result in kernel.body(ops, outer | read(is_inner=True)).items():
                terms = f"tl.where({mask}, {result}, 0).to({type_of(dtypes[name])})"
                if name in running:
                    join = _REDUCTIONS[kinds[name]][1]
                    ops.line(f"{running[name]} = {join.format(running[name], terms)}")
                elif name in kinds:
                    publish(name, terms)
                else:
                    ops.line(f"tl.store({place(name)[0]}, {result}, {mask})")
        for name, total in running.items():
            publish(name, total)

    with ops.block(f"if {arrays.are_aligned(along)} & ((_size{last} & {lanes - 1}) == 0)"):
        branch(aligned=True)
    arrays.address.cache_clear()  # Some were worked out inside that branch.
    with ops.block("else"):
        branch(aligned=False)
