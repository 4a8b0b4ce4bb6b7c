"""Triton source code for a schedule's kernels and scalar functions.

A kernel reads all its inputs through pointers, so that none has to be on the host. A kernel's own
names start with an underscore, as those of slots and settings never do.
"""

import math
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from .._compile.kernel import Kernel, Loop
from .._compile.layout import Layout, chunks
from .._ir.dtypes import to_numpy
from .._ir.graph import Function, Shape
from .._ir.ops import BLOCK, HEAD, Ops

#: The most elements that one program of a launch covers. It adds to each total once.
CHUNK = 8192
_THREADS = 256
_VECTOR_BYTES = 16
#: What a nest's threads take at a time, of its last three axes: for long rows, short rows, and
#: small matrices. In the first, a warp adds up a row of its own.
TILES = ((1, 8, 128), (1, 64, 16), (64, 4, 4))
_TILES_PER_PROGRAM = CHUNK // math.prod(TILES[0])
# For each kind of sum: along an axis, of two parts, and into memory.
_REDUCTIONS = {
    "reduce_sum": ("tl.sum", "{} + {}", "tl.atomic_add"),
    "reduce_max": ("tl.max", "tl.maximum({}, {})", "tl.atomic_max"),
}


class Source(NamedTuple):
    """The text of a function named "kernel", which needs `triton.language` as `tl`."""

    arguments: tuple[str, ...]
    text: str


def launch_options(warp_size: int, wide_root: bool = False) -> dict[str, Any]:
    """What every kernel must be compiled with. A `wide_root` is taken in float64, and rounded."""
    return {"enable_fp_fusion": False, "num_warps": _THREADS // warp_size, "_wide_root": wide_root}


def tables(
    layout: Layout, loop: Loop, tile: Shape | None = None
) -> Iterator[tuple[Shape, Any, Any]]:
    """For each launch of a loop, its tile and the kernel's "_tasks" and "_cells".

    A task is a box of a tensor's elements: the tensor, and each axis's start and length. A tensor's
    cells hold for each array its first byte, and the strides of the outer axes that it spans.
    """
    sizes, columns = layout.loop_sizes(loop), []
    for (_, spans), (offsets, strides) in zip(
        loop.kernel.spans, layout.arguments(loop), strict=True
    ):
        columns += [offsets, strides[:, :-1][:, np.array(spans[:-1], bool)]]
    tasks: dict[Shape, list[np.ndarray]] = {}
    if loop.kernel.rank == 1:
        rows = chunks(sizes[:, 0], CHUNK)
        tasks[()] = [np.column_stack([rows[:, :2], rows[:, 2] - rows[:, 1]])]
    for tensor, size in enumerate(sizes if loop.kernel.rank > 1 else ()):
        is_small = len(size) > 2 and size[-2] <= 16
        own = (1,) * len(size) + (tile or TILES[0 if size[-1] > 32 else 1 + is_small])
        box = np.array(own := own[-len(size) :])
        box[-2] *= _TILES_PER_PROGRAM
        starts = np.indices(-(-size // box)).reshape(len(size), -1).T * box
        rows = np.column_stack(
            [np.full(len(starts), tensor), starts, np.minimum(size - starts, box)]
        )
        tasks.setdefault(own[-3:], []).append(rows)
    for own, parts in tasks.items():
        if len(rows := np.concatenate(parts)):
            yield own, rows, np.column_stack(columns)


def kernel_source(kernel: Kernel, tile: Shape, local: Container[str]) -> Source:
    """A kernel with one program for each task of its `tables`.

    An operand's argument has each tensor's address. Another array's is the buffer that it lies in.
    The `local` operands begin at that address. To add their offset of 0 would cost registers.
    """
    ops, rank = _TextOps(), kernel.rank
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

    def __init__(self, ops: "_TextOps", kernel: Kernel, local: Container[str]) -> None:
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

    def _address(self, name: str) -> "_Variable":
        """Of the task's first element."""
        base = f"{name}.to(tl.int64)" if name.startswith("_") else f"tl.load({name} + _tensor)"
        last = {self._kernel.rank - 1: self.width(name)} if self._spans[name][-1] else {}
        steps = (f"_start{axis} * {stride}" for axis, stride in (self.strides(name) | last).items())
        offset = [] if name in self._local else [f"tl.load(_cell + {self._cells[name]})"]
        return self._ops.assign(" + ".join([base, *offset, *steps]), "")

    def pointer(self, name: str, aligned: bool = False) -> str:
        """A compiler may take a hint as true everywhere. So each is about a rounded value."""
        address, kind = self.address(name), f"tl.pointer_type({_type(self._kernel.dtypes[name])})"
        hinted = f"tl.multiple_of(({address} & -{_VECTOR_BYTES}).to({kind}), {_VECTOR_BYTES})"
        return str(self._ops.assign(hinted if aligned else f"{address}.to({kind})", ""))

    def are_aligned(self, names: Sequence[str]) -> str:
        numbers = [x for name in names for x in (self.address(name), *self.strides(name).values())]
        return f"((({' | '.join(map(str, numbers))}) & {_VECTOR_BYTES - 1}) == 0)"


def _row(ops: "_TextOps", kernel: Kernel, arrays: _Arrays, shared: dict[str, Any]) -> None:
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
            f"tl.zeros(({_THREADS},), {_type(kernel.dtypes[name])})", kernel.dtypes[name]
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
            ops.tile = _Tile(size, size if singly else BLOCK, inside)
            values = {
                name: ops.assign(f"tl.load({pointers[name]} + {index}, {inside}, 0)", dtype)
                for name, dtype in kernel.reads.items()
                if name in along
            }
            for name, result in kernel.body(ops, shared | values).items():
                if name in running:
                    total, (reduce, join, _) = running[name], _REDUCTIONS[kinds[name]]
                    terms = f"tl.where({inside}, {result}, 0).to({_type(total.dtype)})"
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
    ops: "_TextOps", kernel: Kernel, arrays: _Arrays, shared: dict[str, Any], tile: Shape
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
        arrays.address.cache_clear()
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

        def read(is_inner: bool) -> dict[str, _Variable]:
            names = (name for name in kernel.reads if spans[name][down] == is_inner)
            return {x: ops.assign("tl.load({}, {})".format(*place(x)), dtypes[x]) for x in names}

        def publish(name: str, terms: Any) -> None:
            (reduce, _, atomic), (pointers, mask) = _REDUCTIONS[kinds[name]], place(name)
            for at in reversed([at for at, axis in enumerate(axes) if not spans[name][axis]]):
                terms = f"{reduce}({terms}, {at}, keep_dims={mask != 'None'})"
            ops.line(f'{atomic}({pointers}, {terms}, {mask}, sem="relaxed")')

        outer = shared | read(is_inner=False)
        running = {
            name: ops.assign(f"tl.zeros({tile}, {_type(dtypes[name])})", dtypes[name])
            for name in kinds
            if not spans[name][down]
        }
        for name in (name for name in kernel.dtypes if spans[name][down]):
            place(name)  # Before the loop. The others would only hold registers there.
        with ops.block(f"for _down in range(0, _size{down}, {tile[-2]})"):
            mask = ops.assign(inside([True] * kernel.rank, width), "bool")
            for name, result in kernel.body(ops, outer | read(is_inner=True)).items():
                terms = f"tl.where({mask}, {result}, 0).to({_type(dtypes[name])})"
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
    with ops.block("else"):
        branch(aligned=False)


def scalar_source(function: Function, numbers: tuple[str, ...]) -> Source:
    """A kernel of one program, which writes the function's outputs to the array "_out".

    Inputs among the `numbers` are passed as the bits of a float64, and the others as pointers.
    """
    ops = _TextOps()
    inputs = {
        name: ops.cast(ops.bitcast(ops.assign(f"{name}.to(tl.int64)", "int64"), "float64"), dtype)
        if name in numbers
        else ops.read(name, dtype)
        for name, dtype in function.inputs.items()
    }
    for at, result in enumerate(function(ops, inputs).values()):
        ops.line(f"tl.store(_out + {at}, {result})")
    return ops.finish(["_out", *function.inputs], numbers)


def upload_source(words: int) -> Source:
    """A kernel of one program, which writes its int64 arguments to the array "_out"."""
    ops, names = _TextOps(), [f"word{at}" for at in range(words)]
    for at, name in enumerate(names):
        ops.line(f"tl.store(_out + {at}, {name})")
    return ops.finish(["_out", *names], names)


def _type(dtype: str) -> str:
    """A bfloat16 is held as its bits, because Triton's interpreter casts it wrongly."""
    return "tl.int16" if dtype == "bfloat16" else f"tl.{dtype}"


class _Variable(NamedTuple):
    name: str
    dtype: str

    def __str__(self) -> str:
        return self.name


class _Tile(NamedTuple):
    """The elements that a loop takes at a time: rows of `width` that each hold a block."""

    size: int
    width: int
    inside: _Variable


def _operator(template: str, dtype: str | None = None) -> Any:
    return lambda ops, *args: ops.assign(template.format(*args), dtype or args[-1].dtype)


class _TextOps(Ops):
    """Each primitive appends one assignment."""

    tile: _Tile

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._indent = 1

    def line(self, text: str) -> None:
        self._lines.append("    " * self._indent + text + "\n")

    def assign(self, expression: str, dtype: str) -> _Variable:
        variable = _Variable(f"_v{len(self._lines)}", dtype)
        self.line(f"{variable} = {expression}")
        return variable

    def read(self, pointer: str, dtype: str) -> _Variable:
        return self.assign(f"tl.load({pointer}).to({_type(dtype)})", dtype)

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header}:")
        self._indent += 1
        yield
        self._indent -= 1

    def finish(self, arguments: Sequence[str], integers: Container[str] = ()) -> Source:
        """Undeclared, an integer's type would depend on its value, and each type be compiled."""
        declared = [f"{name}: tl.int64" if name in integers else name for name in arguments]
        header = f"def kernel({', '.join(declared)}, _wide_root: tl.constexpr):\n"
        return Source(tuple(arguments), header + "".join(self._lines))

    add = _operator("{} + {}")
    subtract = _operator("{} - {}")
    multiply = _operator("{} * {}")
    absolute = _operator("tl.abs({})")
    bitwise_and = _operator("{} & {}")
    shift_right = _operator("{} >> {}")
    less = _operator("{} < {}", "bool")
    less_equal = _operator("{} <= {}", "bool")
    equal = _operator("{} == {}", "bool")
    where = _operator("tl.where({}, {}, {})")

    def constant(self, value: Any, dtype: str) -> _Variable:
        literal = repr(value) if math.isfinite(value) else f'float("{value}")'
        return self.assign(f"tl.full((), {literal}, {_type(dtype)})", dtype)

    def negative(self, x: _Variable) -> _Variable:
        """Older Tritons compute `0 - x`, whose zero has another sign."""
        return self.multiply(x, self.constant(-1, x.dtype))

    # In float32, Triton's `/` and `sqrt` are approximate.

    def divide(self, a: _Variable, b: _Variable) -> _Variable:
        return self.assign(
            f"tl.div_rn({a}, {b})" if a.dtype == "float32" else f"{a} / {b}", a.dtype
        )

    def sqrt(self, x: _Variable) -> _Variable:
        root = f"tl.sqrt({x}.to(tl.float64)).to({_type(x.dtype)})"
        if x.dtype == "float32":
            root = f"{root} if _wide_root else tl.sqrt_rn({x})"
        return self.assign(root, x.dtype)

    def bitcast(self, x: _Variable, dtype: str) -> _Variable:
        return self.assign(f"{x}.to({_type(dtype)}, bitcast=True)", dtype)

    def cast(self, x: _Variable, dtype: str) -> _Variable:
        if x.dtype == "bfloat16":
            return self.bitcast(self.assign(f"{x}.to(tl.int32) << 16", "int32"), dtype)
        if dtype == "bfloat16":  # Programs round before they narrow.
            return self.assign(f"({self.bitcast(x, 'int32')} >> 16).to(tl.int16)", dtype)
        return self.assign(f"{x}.to({_type(dtype)})", dtype)

    def block_max(self, x: _Variable) -> _Variable:
        return self._by_row("tl.max", f"tl.where({self.tile.inside}, {x}, 0)")

    def block_head(self, x: _Variable) -> _Variable:
        return self._by_row("tl.sum", f"tl.where({self.block_place(x)} < {HEAD}, {x}, 0)")

    def block_place(self, x: _Variable) -> _Variable:
        return self.assign(f"tl.arange(0, {self.tile.size}) % {self.tile.width}", "int32")

    def _by_row(self, reduction: str, terms: str) -> _Variable:
        size, width, _ = self.tile
        rows = size // width, width
        totals = f"{reduction}(tl.reshape({terms}, {rows}), 1)[:, None]"
        return self.assign(f"tl.reshape(tl.broadcast_to({totals}, {rows}), ({size},))", "int32")

    def fold_bits(self, count: Any, start: Any, body: Callable[[Any, Any], Any]) -> _Variable:
        place, x = self.constant(0, "int32"), self.assign(str(start), start.dtype)
        with self.block(f"while ({count} >> {place}) > 0"):
            self.line(f"{place} += 1")
        with self.block(f"while {place} > 0"):
            self.line(f"{place} -= 1")
            result = body(x, self.assign(f"(({count} >> {place}) & 1) == 1", "bool"))
            self.line(f"{x} = {result}")
        return x
