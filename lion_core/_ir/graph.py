"""Graphs of primitives, and the straight-line functions that are cut out of them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import cache, cached_property
from typing import Any, NamedTuple

from .ops import Ops

Shape = tuple[int, ...]

REDUCTIONS = ("reduce_max", "reduce_sum")
#: Each reduction along axes, with the reduction of a whole tensor that combines as it does.
ALONG = {"max_along": "reduce_max", "sum_along": "reduce_sum"}


@dataclass(frozen=True)
class Extent:
    """A length in a graph that serves any shape: the product of some of the parameter's."""

    axes: tuple[int, ...] = ()
    factor: int = 1
    divisor: int = 1

    def __mul__(self, other: "Extent | int") -> "Extent":
        other = other if isinstance(other, Extent) else Extent((), other)
        return Extent(
            self.axes + other.axes, self.factor * other.factor, self.divisor * other.divisor
        )

    __rmul__ = __mul__


#: A node's shape: an `Extent` for each axis along which it varies, and 1 for the others.
Extents = tuple[Any, ...]


def sized(x: Any, shape: Shape) -> Any:
    """With a number for each `Extent`, in an instruction's attributes or a whole function."""
    if isinstance(x, Extent):
        return x.factor * math.prod(shape[axis] for axis in x.axes) // x.divisor
    if isinstance(x, Function):
        code = tuple(step._replace(attrs=sized(step.attrs, shape)) for step in x.code)
        return Function(code, x.results)
    return tuple(sized(each, shape) for each in x) if isinstance(x, tuple) else x


class Level(IntEnum):
    """How often a value changes."""

    CONSTANT = 0
    STEP = 1
    TENSOR = 2
    AXES = 3  # Along some axes of a tensor.
    ELEMENT = 4


@dataclass(frozen=True, eq=False)
class Node:
    """One primitive and its operands.

    Attributes:
        shape: Empty for a scalar, and throughout a graph without shapes.
    """

    op: str
    dtype: str
    args: tuple["Node", ...]
    attrs: tuple[Any, ...]
    level: Level
    shape: Extents = ()


@cache
def input_node(name: str, dtype: str, level: Level) -> Node:
    return Node("input", dtype, (), (name,), level)


@cache
def node(op: str, dtype: str, args: tuple[Node, ...], attrs: tuple[Any, ...] = ()) -> Node:
    """The one node for this expression, so that what is written twice is computed once.

    `op` names a method of `Ops`, or is "either": a plain value, then its equal for guarded
    backends.
    """
    operands = args[:1] if op == "either" else args
    level = max((arg.level for arg in operands), default=Level.CONSTANT)
    if op in REDUCTIONS:
        return Node(op, dtype, args, attrs, Level.TENSOR)
    shape = _shape(op, [x.shape for x in operands], attrs)
    return Node(op, dtype, args, attrs, max(level, Level.AXES) if shape else level, shape)


def _shape(op: str, shapes: list[Extents], attrs: tuple[Any, ...]) -> Extents:
    if op in ("reshape", "broadcast", "iota"):
        return attrs[0]
    if not any(shapes):
        return ()
    first = shapes[0]
    if op == "permute":
        return tuple(first[axis] for axis in attrs[0])
    if op in ("slice", "join"):
        return tuple(attrs[-1] if axis == attrs[0] else n for axis, n in enumerate(first))
    if op in ALONG:
        return tuple(1 if axis in attrs[0] else n for axis, n in enumerate(first))
    if op == "matmul":
        return first[0], first[2 if attrs[0] else 1], shapes[1][1 if attrs[1] else 2]
    if op in ("norm_along", "mean_along", "iterated", "matrices_of"):
        return first
    lengths = zip(*filter(None, shapes), strict=True)
    return tuple(next((n for n in along if n != 1), 1) for along in lengths)


def rewritten(
    outputs: Mapping[str, Node],
    replace: Callable[[Node], Node] = lambda same: same,
    plain: bool = True,
    given: Mapping[Node, Node] | None = None,
) -> dict[str, Node]:
    """The graph with each node replaced, once its operands have been. If `plain`, no "either"."""
    new = dict(given or {})
    for old in ordered(outputs.values(), given or (), False if plain else None):
        if old in new:
            continue
        args = tuple(new[arg] for arg in operands_of(old, False if plain else None))
        if plain and old.op == "either":
            new[old] = args[0]
        else:
            new[old] = replace(node(old.op, old.dtype, args, old.attrs) if args else old)
    return {name: new[output] for name, output in outputs.items()}


def ordered(outputs: Any, stop: Any = (), guarded: bool | None = False) -> list[Node]:
    """The nodes behind `outputs`, operands first, without looking behind those in `stop`."""
    seen: dict[Node, None] = {}
    pending = [(output, False) for output in reversed(list(outputs))]
    while pending:  # A loop in a formula can make a graph too deep for recursion.
        current, ready = pending.pop()
        if ready or current in stop:
            seen[current] = None
        elif current not in seen:
            pending.append((current, True))
            pending += [(arg, False) for arg in reversed(operands_of(current, guarded))]
    return list(seen)


def operands_of(current: Node, guarded: bool | None = False) -> tuple[Node, ...]:
    """Of an "either", the plain one, the guarded one, or both for None."""
    chooses = current.op == "either" and guarded is not None
    return (current.args[bool(guarded)],) if chooses else current.args


class Instruction(NamedTuple):
    """A node whose operands are the positions of earlier instructions."""

    op: str
    dtype: str
    args: tuple[int, ...]
    attrs: tuple[Any, ...]


@dataclass(frozen=True)
class Function:
    """Straight-line code from named inputs to named outputs. Equal code compares equal."""

    code: tuple[Instruction, ...]
    results: tuple[tuple[str, int], ...]

    @classmethod
    def cut(
        cls,
        outputs: Mapping[str, Node],
        given: Mapping[Node, str] | None = None,
        guarded: bool = False,
    ) -> "Function":
        """The code for `outputs`, in which the `given` nodes become inputs of those names."""
        given = given or {}
        code: list[Instruction] = []
        place: dict[Node, int] = {}
        for current in ordered(outputs.values(), given, guarded):
            if current in given:
                code.append(Instruction("input", current.dtype, (), (given[current],)))
            elif current.op == "either":
                place[current] = place[current.args[guarded]]
                continue
            else:
                args = tuple(place[arg] for arg in current.args)
                code.append(Instruction(current.op, current.dtype, args, current.attrs))
            place[current] = len(code) - 1
        return cls(tuple(code), tuple((name, place[out]) for name, out in outputs.items()))

    @cached_property
    def inputs(self) -> dict[str, str]:
        """The dtype of each input."""
        return {step.attrs[0]: step.dtype for step in self.code if step.op == "input"}

    @cached_property
    def has_blocks(self) -> bool:
        """Whether it decodes or encodes an 8-bit slot, and so must be given whole blocks."""
        return any(step.op == "block_place" for step in self.code)

    @cached_property
    def outputs(self) -> dict[str, str]:
        """The dtype of each output."""
        return {name: self.code[place].dtype for name, place in self.results}

    def __call__(self, ops: Ops, values: Mapping[str, Any]) -> dict[str, Any]:
        """Run on a backend. `values` may hold more than the inputs."""
        held: list[Any] = []
        for (op, _, places, attrs), expired in zip(self.code, self.expired, strict=True):
            args = [held[place] for place in places]
            for place in expired:
                held[place] = None
            if op == "input":
                held.append(values[attrs[0]])
            elif op == "fold_bits":
                held.append(_fold_bits(ops, attrs[0], *args))
            else:
                held.append(getattr(ops, op)(*args, *attrs))
        return {name: held[place] for name, place in self.results}

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.code, self.results))

    @cached_property
    def expired(self) -> list[list[int]]:
        """For each instruction, the values that it reads last, so that arrays are freed early."""
        last = {place: at for at, step in enumerate(self.code) for place in step.args}
        for _, place in self.results:
            last.pop(place, None)
        expired: list[list[int]] = [[] for _ in self.code]
        for place, at in last.items():
            expired[at].append(place)
        return expired


def call_on_scalars(ops: Ops, function: Function, values: Mapping[str, Any]) -> dict[str, Any]:
    """Run a function on values that are first converted to the dtypes that it reads."""
    inputs = function.inputs.items()
    return ops.call(function, {name: ops.constant(values[name], dtype) for name, dtype in inputs})


def _fold_bits(ops: Ops, body: Function, count: Any, start: Any, operand: Any) -> Any:
    return ops.fold_bits(
        count, start, lambda x, bit: body(ops, {"x": x, "bit": bit, "operand": operand})["x"]
    )
