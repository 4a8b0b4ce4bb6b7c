"""Triton source code for a program's passes and scalar functions.

A pass reads all its inputs through pointers, so that none has to be on the host. A kernel's own
names start with an underscore, as those of slots and settings never do.
"""

import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from .._compile.layout import Layout
from .._compile.passes import Pass
from .._ir.dtypes import to_numpy
from .._ir.graph import Function
from .._ir.ops import BLOCK, HEAD, Ops

#: The most elements that one program of a launch covers. It adds to each total once.
CHUNK = 8192
_THREADS = 256
_VECTOR_BYTES = 16
# For each kind of total: along an axis, of two parts, and into memory.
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


def pass_source(sweep: Pass) -> Source:
    """A kernel with one program for each row of "_chunks". Its other arguments are the layout's.

    Each of the layout's columns is an int64 array of its own, with an entry for each tensor. Where
    all operands are aligned, a thread moves 128 bits of the widest at a time. A second loop takes
    the chunk's end, or all of an unaligned one, element by element. With 8-bit slots it takes
    one block at a time, with room for the long last.
    """
    layout, ops, kinds = Layout.of(sweep), _TextOps(), dict(sweep.totals)
    dtypes = {name: (sweep.operands | sweep.body.outputs)[name] for name in layout.operands}
    sizes = {name: to_numpy(dtype).itemsize for name, dtype in dtypes.items()}
    # By the narrowest operand, threads would trade the others' elements through shared memory.
    lanes = _VECTOR_BYTES // max(sizes.values())

    ops.line("_row = _chunks + 3 * tl.program_id(0).to(tl.int64)")
    ops.line("_tensor, _start = tl.load(_row), tl.load(_row + 1)")
    ops.line("_size = (tl.load(_row + 2) - _start).to(tl.int32)")
    inputs = {
        name: ops.read(f"{name} + _tensor" if name in layout.earlier else name, dtype)
        for name, dtype in sweep.setup.inputs.items()
    }
    shared = sweep.setup(ops, inputs)

    def addresses() -> dict[str, _Variable]:
        return {
            name: ops.assign(f"tl.load({name} + _tensor) + _start * {size}", "int64")
            for name, size in sizes.items()
        }

    first = addresses()
    running = {  # One for each thread. A maximum needs no more bits than its terms.
        name: ops.assign(f"tl.zeros(({_THREADS},), {_type(dtype)})", dtype)
        for name, kind in kinds.items()
        for dtype in ["int64" if kind == "reduce_sum" else sweep.body.outputs[name]]
    }

    def loop(start: str, stop: str, lanes: int, pointers: Mapping[str, _Variable]) -> None:
        at, size = f"_at{start}", _THREADS * lanes
        singly = sweep.body.has_blocks and start == "_wide"
        steps = f"{stop} - {BLOCK - 1}, {BLOCK}" if singly else f"{stop}, {size}"
        with ops.block(f"for {at} in range({start}, {steps})"):
            index = ops.assign(f"{at} + tl.arange(0, {size})", "int32")
            end = f"tl.where({stop} - {at} < {size}, {stop}, {at} + {BLOCK})" if singly else stop
            inside = ops.assign(f"{index} < {end}", "bool")
            ops.tile = _Tile(size, size if singly else BLOCK, inside)
            values = {
                name: ops.assign(f"tl.load({pointers[name]} + {index}, {inside}, 0)", dtype)
                for name, dtype in sweep.operands.items()
            }
            for name, result in sweep.body(ops, shared | values).items():
                if name in kinds:
                    total, (reduce, join, _) = running[name], _REDUCTIONS[kinds[name]]
                    terms = f"tl.where({inside}, {result}, 0).to({_type(total.dtype)})"
                    part = f"{reduce}(tl.reshape({terms}, ({_THREADS}, {lanes})), 1)"
                    ops.line(f"{total} = {join.format(total, part)}")
                else:
                    ops.line(f"tl.store({pointers[name]} + {index}, {result}, {inside})")

    def typed(template: str) -> dict[str, _Variable]:
        return {
            name: ops.assign(template.format(first[name], f"tl.pointer_type({_type(dtype)})"), "")
            for name, dtype in dtypes.items()
        }

    # A compiler may take a hint as true everywhere. So each is about a value that was rounded.
    ops.line(f"_aligned = (({' | '.join(map(str, first.values()))}) & {_VECTOR_BYTES - 1}) == 0")
    even = "_size"
    if sweep.body.has_blocks:
        even = f"tl.where(_size % {BLOCK} == 0, _size, _size - {BLOCK})"
    ops.line(f"_wide = tl.multiple_of(tl.where(_aligned, {even}, 0) & -{_THREADS}, {_THREADS})")
    aligned = typed(f"tl.multiple_of(({{}} & -{_VECTOR_BYTES}).to({{}}), {_VECTOR_BYTES})")
    loop("0", "_wide", lanes, aligned)
    if sweep.body.has_blocks:  # Held through the first loop, they make Triton 3.6 spill.
        first = addresses()
    loop("_wide", "_size", 2 if sweep.body.has_blocks else 1, typed("{}.to({})"))
    for name, kind in kinds.items():
        reduce, _, atomic = _REDUCTIONS[kind]
        part = f"{reduce}({running[name]}, 0).to(tl.int64)"
        ops.line(f'{atomic}({name} + _tensor, {part}, sem="relaxed")')
    return ops.finish(["_chunks", *layout.columns, *layout.scalars])


def scalar_source(function: Function, numbers: tuple[str, ...]) -> Source:
    """A kernel of one program, which writes the function's outputs to the float64 array "_out".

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
        ops.line(f"tl.store(_out + {at}, {result}.to(tl.float64))")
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
