"""Triton source code for a program's passes and scalar functions.

Every argument of a kernel is a pointer, so that nothing it reads has to be on the host. Launch with
`OPTIONS`. A kernel's own names start with an underscore, as those of slots and settings never do.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from .._compile.layout import Layout
from .._compile.passes import Pass
from .._ir.graph import Function
from .._ir.ops import Ops

#: The elements that one program of a launch covers.
BLOCK = 4096
OPTIONS = {"enable_fp_fusion": False, "num_warps": 8}


class Source(NamedTuple):
    """The text of a function named "kernel", which needs `triton.language` as `tl`."""

    arguments: tuple[str, ...]
    text: str


def pass_source(sweep: Pass) -> Source:
    """A kernel with one program for each row of "_chunks". Its other arguments are the layout's.

    Each of the layout's columns is an int64 array of its own, with an entry for each tensor.
    """
    layout, ops = Layout.of(sweep), _TextOps()
    ops.line("_row = _chunks + 3 * tl.program_id(0).to(tl.int64)")
    ops.line("_tensor = tl.load(_row)")
    ops.line(f"_index = tl.load(_row + 1) + tl.arange(0, {BLOCK})")
    ops.line("_inside = _index < tl.load(_row + 2)")
    inputs = {
        name: ops.read(f"{name} + _tensor" if name in layout.earlier else name, dtype)
        for name, dtype in sweep.setup.inputs.items()
    }
    values = sweep.setup(ops, inputs)

    def place(name: str, dtype: str) -> str:
        return f"tl.load({name} + _tensor).to(tl.pointer_type({_type(dtype)})) + _index"

    for name, dtype in sweep.operands.items():
        values[name] = ops.assign(f"tl.load({place(name, dtype)}, _inside, 0)", dtype)
    kinds = dict(sweep.totals)
    for name, result in sweep.body(ops, values).items():
        if name in kinds:
            reduce, merge = ("sum", "add") if kinds[name] == "reduce_sum" else ("max", "max")
            part = f"tl.{reduce}(tl.where(_inside, {result}, 0).to(tl.int64), 0)"
            ops.line(f'tl.atomic_{merge}({name} + _tensor, {part}, sem="relaxed")')
        else:
            ops.line(f"tl.store({place(name, result.dtype)}, {result}, _inside)")
    return ops.finish(["_chunks", *layout.columns, *layout.scalars])


def scalar_source(function: Function) -> Source:
    """A kernel of one program, which writes the function's outputs to the float64 array "_out"."""
    ops = _TextOps()
    inputs = {name: ops.read(name, dtype) for name, dtype in function.inputs.items()}
    for at, result in enumerate(function(ops, inputs).values()):
        ops.line(f"tl.store(_out + {at}, {result}.to(tl.float64))")
    return ops.finish(["_out", *function.inputs])


def upload_source(words: int) -> Source:
    """A kernel of one program, which writes its int64 arguments to the array "out"."""
    names = [f"word{at}" for at in range(words)]
    header = f"def kernel(out, {', '.join(f'{name}: tl.int64' for name in names)}):\n"
    stores = [f"    tl.store(out + {at}, {name})\n" for at, name in enumerate(names)]
    return Source(("out", *names), header + "".join(stores))


def _type(dtype: str) -> str:
    """A bfloat16 is held as its bits, because Triton's interpreter casts it wrongly."""
    return "tl.int16" if dtype == "bfloat16" else f"tl.{dtype}"


class _Variable(NamedTuple):
    name: str
    dtype: str

    def __str__(self) -> str:
        return self.name


def _operator(template: str, dtype: str | None = None) -> Any:
    return lambda ops, *args: ops.assign(template.format(*args), dtype or args[-1].dtype)


class _TextOps(Ops):
    """Each primitive appends one assignment."""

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

    def finish(self, arguments: Iterable[str]) -> Source:
        names = tuple(arguments)
        return Source(names, f"def kernel({', '.join(names)}):\n" + "".join(self._lines))

    add = _operator("{} + {}")
    subtract = _operator("{} - {}")
    multiply = _operator("{} * {}")
    negative = _operator("-{}")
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

    # In float32, Triton's `/` and `sqrt` are approximate.

    def divide(self, a: _Variable, b: _Variable) -> _Variable:
        return self.assign(
            f"tl.div_rn({a}, {b})" if a.dtype == "float32" else f"{a} / {b}", a.dtype
        )

    def sqrt(self, x: _Variable) -> _Variable:
        return self.assign(f"tl.sqrt_rn({x})" if x.dtype == "float32" else f"tl.sqrt({x})", x.dtype)

    def bitcast(self, x: _Variable, dtype: str) -> _Variable:
        return self.assign(f"{x}.to({_type(dtype)}, bitcast=True)", dtype)

    def cast(self, x: _Variable, dtype: str) -> _Variable:
        if x.dtype == "bfloat16":
            return self.bitcast(self.assign(f"{x}.to(tl.int32) << 16", "int32"), dtype)
        if dtype == "bfloat16":  # Programs round before they narrow.
            return self.assign(f"({self.bitcast(x, 'int32')} >> 16).to(tl.int16)", dtype)
        return self.assign(f"{x}.to({_type(dtype)})", dtype)

    def fold_bits(self, count: Any, start: Any, body: Callable[[Any, Any], Any]) -> _Variable:
        place, x = self.constant(0, "int32"), self.assign(str(start), start.dtype)
        with self._while(f"({count} >> {place}) > 0"):
            self.line(f"{place} += 1")
        with self._while(f"{place} > 0"):
            self.line(f"{place} -= 1")
            result = body(x, self.assign(f"(({count} >> {place}) & 1) == 1", "bool"))
            self.line(f"{x} = {result}")
        return x

    @contextmanager
    def _while(self, condition: str) -> Iterator[None]:
        self.line(f"while {condition}:")
        self._indent += 1
        yield
        self._indent -= 1
