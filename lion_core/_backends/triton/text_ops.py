"""The primitives as lines of Triton."""

import math
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from ..._ir.ops import HEAD, Ops


class Source(NamedTuple):
    """The text of a function named "kernel", which needs `triton.language` as `tl`."""

    arguments: tuple[str, ...]
    text: str


def type_of(dtype: str) -> str:
    """A bfloat16 is held as its bits, because Triton's interpreter casts it wrongly."""
    return "tl.int16" if dtype == "bfloat16" else f"tl.{dtype}"


class Variable(NamedTuple):
    name: str
    dtype: str

    def __str__(self) -> str:
        return self.name


class Tile(NamedTuple):
    """The elements that a loop takes at a time: rows of `width` that each hold a block."""

    size: int
    width: int
    inside: Variable


def _operator(template: str, dtype: str | None = None) -> Any:
    return lambda ops, *args: ops.assign(template.format(*args), dtype or args[-1].dtype)


class TextOps(Ops):
    """Each primitive appends one assignment."""

    tile: Tile

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._indent = 1

    def line(self, text: str) -> None:
        self._lines.append("    " * self._indent + text + "\n")

    def assign(self, expression: str, dtype: str) -> Variable:
        variable = Variable(f"_v{len(self._lines)}", dtype)
        self.line(f"{variable} = {expression}")
        return variable

    def read(self, pointer: str, dtype: str) -> Variable:
        return self.assign(f"tl.load({pointer}).to({type_of(dtype)})", dtype)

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

    def constant(self, value: Any, dtype: str) -> Variable:
        literal = repr(value) if math.isfinite(value) else f'float("{value}")'
        return self.assign(f"tl.full((), {literal}, {type_of(dtype)})", dtype)

    def negative(self, x: Variable) -> Variable:
        """Older Tritons compute `0 - x`, whose zero has another sign."""
        return self.multiply(x, self.constant(-1, x.dtype))

    # In float32, Triton's `/` and `sqrt` are approximate.

    def divide(self, a: Variable, b: Variable) -> Variable:
        return self.assign(
            f"tl.div_rn({a}, {b})" if a.dtype == "float32" else f"{a} / {b}", a.dtype
        )

    def sqrt(self, x: Variable) -> Variable:
        root = f"tl.sqrt({x}.to(tl.float64)).to({type_of(x.dtype)})"
        if x.dtype == "float32":
            root = f"{root} if _wide_root else tl.sqrt_rn({x})"
        return self.assign(root, x.dtype)

    def bitcast(self, x: Variable, dtype: str) -> Variable:
        return self.assign(f"{x}.to({type_of(dtype)}, bitcast=True)", dtype)

    def cast(self, x: Variable, dtype: str) -> Variable:
        if x.dtype == "bfloat16":
            return self.bitcast(self.assign(f"{x}.to(tl.int32) << 16", "int32"), dtype)
        if dtype == "bfloat16":  # Programs round before they narrow.
            return self.assign(f"({self.bitcast(x, 'int32')} >> 16).to(tl.int16)", dtype)
        return self.assign(f"{x}.to({type_of(dtype)})", dtype)

    def block_max(self, x: Variable) -> Variable:
        return self._by_row("tl.max", f"tl.where({self.tile.inside}, {x}, 0)")

    def block_head(self, x: Variable) -> Variable:
        return self._by_row("tl.sum", f"tl.where({self.block_place(x)} < {HEAD}, {x}, 0)")

    def block_place(self, x: Variable) -> Variable:
        return self.assign(f"tl.arange(0, {self.tile.size}) % {self.tile.width}", "int32")

    def _by_row(self, reduction: str, terms: str) -> Variable:
        size, width, _ = self.tile
        rows = size // width, width
        totals = f"{reduction}(tl.reshape({terms}, {rows}), 1)[:, None]"
        return self.assign(f"tl.reshape(tl.broadcast_to({totals}, {rows}), ({size},))", "int32")

    def fold_bits(self, count: Any, start: Any, body: Callable[[Any, Any], Any]) -> Variable:
        place, x = self.constant(0, "int32"), self.assign(str(start), start.dtype)
        with self.block(f"while ({count} >> {place}) > 0"):
            self.line(f"{place} += 1")
        with self.block(f"while {place} > 0"):
            self.line(f"{place} -= 1")
            result = body(x, self.assign(f"(({count} >> {place}) & 1) == 1", "bool"))
            self.line(f"{x} = {result}")
        return x
