"""The spec's arithmetic on graph nodes: each operation rounds once, and has no subnormals."""

import math
from typing import Any, Union

import numpy as np

from .._util.dtypes import FORMATS, cast
from .graph import Level, Node, input_node, node

Operand = Union["Value", float]


class Value:
    """A symbolic number or tensor. Python numbers take the dtype of the value that they meet."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.dtype, self.shape = node.dtype, node.shape

    @property
    def known(self) -> Any:
        """The number, if this is a constant, else None."""
        return self.node.attrs[0] if self.node.op == "constant" else None

    def like(self, other: Operand) -> "Value":
        return other if isinstance(other, Value) else constant(other, self.dtype)

    def raw(self, op: str, other: Operand, dtype: str | None = None) -> "Value":
        """A binary primitive without the flush."""
        return primitive(op, dtype or self.dtype, self, self.like(other))

    def flushed(self, inclusive: bool = False) -> "Value":
        if self.dtype not in FORMATS:
            return self
        return primitive("flush", self.dtype, self, attrs=(self.dtype, inclusive))

    def cast(self, dtype: str) -> "Value":
        return self if dtype == self.dtype else primitive("cast", dtype, self, attrs=(dtype,))

    def bitcast(self, dtype: str) -> "Value":
        return primitive("bitcast", dtype, self, attrs=(dtype,))

    # A sum is exact where it is subnormal. A product or quotient may round up to the smallest
    # normal number, or be flushed first, as the hardware pleases: so that number is zero too.

    def __add__(self, other: Operand) -> "Value":
        return self if self.like(other).known == 0 else self.raw("add", other).flushed()

    def __sub__(self, other: Operand) -> "Value":
        return self if self.like(other).known == 0 else self.raw("subtract", other).flushed()

    def __mul__(self, other: Operand) -> "Value":
        return self.raw("multiply", other).flushed(inclusive=True)

    def __truediv__(self, other: Operand) -> "Value":
        return self.raw("divide", other).flushed(inclusive=True)

    def __radd__(self, other: float) -> "Value":
        return self + other

    def __rsub__(self, other: float) -> "Value":
        return self.like(other) - self

    def __rmul__(self, other: float) -> "Value":
        return self * other

    def __rtruediv__(self, other: float) -> "Value":
        return self.like(other) / self

    def __neg__(self) -> "Value":
        return primitive("negative", self.dtype, self)

    def __abs__(self) -> "Value":
        return primitive("absolute", self.dtype, self)

    def __and__(self, other: Operand) -> "Value":
        return self.raw("bitwise_and", other)

    def __rshift__(self, other: Operand) -> "Value":
        return self.raw("shift_right", other)

    def __lt__(self, other: Operand) -> "Value":
        return self.raw("less", other, "bool")

    def __le__(self, other: Operand) -> "Value":
        return self.raw("less_equal", other, "bool")

    def __gt__(self, other: Operand) -> "Value":
        return self.like(other) < self

    def __ge__(self, other: Operand) -> "Value":
        return self.like(other) <= self

    def __eq__(self, other: Operand) -> "Value":  # type: ignore[override]
        if self.known is not None and self.like(other).known is not None:
            return constant(self.known == self.like(other).known, "bool")
        return self.raw("equal", other, "bool")

    def __bool__(self) -> bool:
        raise TypeError("a Value has no truth while it is traced: use where()")


def symbol(name: str, dtype: str, level: Level) -> Value:
    return Value(input_node(name, dtype, level))


def constant(number: float, dtype: str) -> Value:
    """A float that is out of the dtype's normal range becomes 0 or an infinity."""
    if dtype in FORMATS:
        number = float(number)
        size = abs(cast(np.array(number), dtype))
        if not FORMATS[dtype].tiny <= size < math.inf:  # Nodes are equal only with the same NaN.
            number = 0.0 if size < 1 else number * math.inf if size > 1 else math.nan
    return Value(node("constant", dtype, (), (number, dtype)))


def primitive(op: str, dtype: str, *args: Value, attrs: tuple[Any, ...] = ()) -> Value:
    return Value(node(op, dtype, tuple(arg.node for arg in args), attrs))


def either(plain: Value, guarded: Value) -> Value:
    """Two spellings of one value. Backends whose `Ops.guarded` is true get the second."""
    return primitive("either", plain.dtype, plain, guarded)


def where(condition: Value, a: Operand, b: Operand) -> Value:
    """`a` where the condition holds, else `b`. At least one of the two is a Value."""
    model = a if isinstance(a, Value) else b
    assert isinstance(model, Value)
    if condition.known is not None:
        return model.like(a if condition.known else b)
    return primitive("where", model.dtype, condition, model.like(a), model.like(b))


def sqrt(x: Value) -> Value:
    return primitive("sqrt", x.dtype, x).flushed(inclusive=True)


def sign(x: Value) -> Value:
    """-1, 0 or 1, and NaN for NaN."""
    return primitive("sign", x.dtype, x, attrs=(x.dtype,))


def clamp_min(x: Value, low: Operand) -> Value:
    """The larger of the two, and NaN where `x` is NaN."""
    return where(x < low, low, x)


def clamp_max(x: Value, high: Operand) -> Value:
    """The smaller of the two, and NaN where `x` is NaN."""
    return where(x > high, high, x)


def larger(a: Value, b: Value) -> Value:
    """NaN if either is."""
    return where(b == b, clamp_min(a, b), b)


def smaller(a: Value, b: Value) -> Value:
    """NaN if either is."""
    return where(b == b, clamp_max(a, b), b)
