"""Cutting a graph with shapes into fused loops and library calls, and placing what they exchange.

A value is computed again in each loop that needs it, so a rule that only reduces keeps no
temporary of its parameter's size. It is stored only if it comes from such a temporary anyway.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from itertools import groupby
from typing import NamedTuple

from .._ir.dtypes import to_numpy
from .._ir.graph import ALONG, Function, Level, Node, Shape, input_node, node, ordered
from .passes import Pass

_CALLS = ("permute", "diagonal", "iota", "matmul", "digit_matmul")
_ALIGNMENT = 64

#: A dense array: one of the step's operands by name, or else a temporary.
Array = str | Node
#: The turn of a loop, and the shape that it runs over.
_Turn = tuple[int, Shape]


class Nest(NamedTuple):
    """All that decides a loop's code.

    Attributes:
        sweep: The innermost loop. Its setup passes on what is constant there.
        spans: For each array's name in `sweep`, whether it varies along each axis.
        running: The reductions. They start at 0, and each thread has its own.
    """

    sweep: Pass
    spans: tuple[tuple[str, tuple[bool, ...]], ...]
    running: tuple[tuple[str, str], ...]


class Loop(NamedTuple):
    """`arrays` is in the order of `nest.spans`.

    Attributes:
        terms: For backends of whole arrays: from those read, to those written and the terms of
            the reductions.
    """

    nest: Nest
    sizes: Shape
    arrays: tuple[Array, ...]
    terms: Function


class Call(NamedTuple):
    """A primitive that a library computes. Its operands are `base` of the node's."""

    node: Node

    @property
    def arrays(self) -> tuple[Array, ...]:
        return *map(base, self.node.args), self.node


class Loops(NamedTuple):
    """The steps in order. Only the last loops write to operands.

    Attributes:
        offsets: Where each temporary lies in a workspace of `size` bytes.
    """

    steps: list[Loop | Call]
    offsets: dict[Node, int]
    size: int


def base(value: Node) -> Array:
    """The array that holds a stored value."""
    while value.op == "reshape":
        value = value.args[0]
    return value.attrs[0] if value.op == "input" else value


def cut_loops(outputs: Mapping[str, Node]) -> Loops:
    """For a graph without "either", whose scalars are inputs."""
    graph = ordered(outputs.values())
    ready, costly = _Turns(graph), _costly(graph)
    last = max(map(ready.stored, graph))
    results: dict[_Turn, dict[Array, Node]] = defaultdict(dict)
    readers: dict[Node, set[_Turn]] = defaultdict(set)
    for name, output in outputs.items():
        results[last, output.shape][name] = output
        readers[output].add((last, output.shape))
    calls = [(ready.stored(x) - 1, Call(x)) for x in graph if x.op in _CALLS]
    kept = {arg for x in graph if x.op in (*_CALLS, "reshape") for arg in x.args}
    homes: dict[Node, _Turn] = {}
    for x in reversed(graph):
        turns = readers[x]
        if x.op in ALONG:
            homes[x] = ready.stored(x) - 1, x.args[0].shape
        elif not _is_elementwise(x):
            continue
        elif x in kept or not all(_is_inlined(x, shape) for _, shape in turns):
            homes[x] = ready.stored(x) - 1, x.shape
        elif len(turns) > 1 and x in costly and x.dtype != "bool":
            homes[x] = min(turns)
        if x in homes:
            results[homes[x]][x] = x
        for arg in x.args:
            readers[arg] |= {homes[x]} if x in homes else turns

    # Large loops first, since the last may read a small slot that the next overwrites.
    by_size = sorted(results, key=lambda turn: (-math.prod(turn[1]), -len(turn[1])))
    loops = [(turn[0], _loop(turn, results[turn], homes)) for turn in by_size]
    timed: list[tuple[int, Loop | Call]] = [*calls, *loops]
    steps = [step for _, step in sorted(timed, key=lambda pair: pair[0])]
    return Loops(steps, *_placed(steps))


def _is_elementwise(x: Node) -> bool:
    return x.op not in ("input", "reshape", *_CALLS, *ALONG)


def _is_inlined(x: Node, shape: Shape) -> bool:
    """Whether a loop over that shape can compute it. Conditions are never stored."""
    is_constant = x.level == Level.CONSTANT
    return _is_elementwise(x) and (x.shape == shape or x.dtype == "bool" or is_constant)


class _Turns:
    """The earliest turn at which each value can be had."""

    def __init__(self, graph: list[Node]) -> None:
        self.stored, self.within = cache(self._stored), cache(self._within)
        for x in graph:  # Operands first, which keeps the recursion shallow.
            self.stored(x)

    def _stored(self, x: Node) -> int:
        if _is_elementwise(x) or x.op in ALONG:
            shape = x.args[0].shape if x.op in ALONG else x.shape
            return 1 + max((self.within(arg, shape) for arg in x.args), default=0)
        return (x.op in _CALLS) + max(map(self.stored, x.args), default=0)

    def _within(self, x: Node, shape: Shape) -> int:
        if not _is_inlined(x, shape):
            return self.stored(x)
        return max((self.within(arg, shape) for arg in x.args), default=0)


def _costly(graph: list[Node]) -> set[Node]:
    """The values that come from a temporary of their own size."""
    found: set[Node] = set()
    for x in graph:
        if not _is_elementwise(x):
            found |= {x} if isinstance(base(x), Node) else set()
        elif any(arg in found and arg.shape == x.shape for arg in x.args):
            found.add(x)
    return found


def _loop(turn: _Turn, results: Mapping[Array, Node], homes: Mapping[Node, _Turn]) -> Loop:
    def is_read(x: Node) -> bool:
        return homes[x] != turn if x in homes else not _is_elementwise(x)

    edge = {x for x in homes if is_read(x)}
    edge |= {x for x in ordered(results.values(), edge) if is_read(x)}
    read = {x: f"r{at}" for at, x in enumerate(filter(is_read, ordered(results.values(), edge)))}
    written = {f"w{at}": x for at, x in enumerate(results.values())}
    shapes = {name: x.shape for x, name in read.items()} | {n: x.shape for n, x in written.items()}
    sizes, spans = _merged_axes(turn[1], shapes)

    running = {n: ALONG[x.op] for n, x in written.items() if x.op in ALONG and x not in read}
    totals = tuple((name, kind) for name, kind in running.items() if not spans[name][-1])
    terms = written | {name: written[name].args[0] for name in running}
    written = terms | {n: _added(kind, n, terms[n]) for n, kind in running.items() if spans[n][-1]}
    shared = {n: input_node(n, x.dtype, Level.TENSOR) for x, n in read.items() if not spans[n][-1]}
    sweep = Pass(Function.cut(shared), _without_shapes(Function.cut(written, read)), totals)
    nest = Nest(sweep, tuple(spans.items()), tuple(running.items()))
    arrays = (*map(base, read), *results)
    return Loop(nest, sizes, arrays, _without_shapes(Function.cut(terms, read)))


def _merged_axes(
    shape: Shape, shapes: Mapping[str, Shape]
) -> tuple[Shape, dict[str, tuple[bool, ...]]]:
    """Neighbours along which the same arrays vary count as one axis."""

    def varying(axis: int) -> tuple[bool, ...]:
        return tuple(bool(own) and own[axis] != 1 for own in shapes.values())

    axes = groupby((axis for axis, n in enumerate(shape) if n != 1), varying)
    merged = [(math.prod(shape[axis] for axis in group), flags) for flags, group in axes]
    sizes, flags = zip(*merged or [(1, (True,) * len(shapes))], strict=True)
    return sizes, dict(zip(shapes, zip(*flags, strict=True), strict=True))


def _added(kind: str, name: str, term: Node) -> Node:
    """A reduction across the innermost axis, as an array that is read and written."""
    if kind == "reduce_sum":
        wide = node("cast", "int64", (term,), ("int64",))
        return node("add", "int64", (input_node(name, "int64", Level.ELEMENT), wide))
    so_far = input_node(name, term.dtype, Level.ELEMENT)
    return node("where", term.dtype, (node("less", "bool", (so_far, term)), term, so_far))


def _without_shapes(function: Function) -> Function:
    """Within a loop, a broadcast is a cast to the same dtype."""
    code = (
        step._replace(op="cast", attrs=(step.dtype,)) if step.op == "broadcast" else step
        for step in function.code
    )
    return Function(tuple(code), function.results)


def _placed(steps: list[Loop | Call]) -> tuple[dict[Node, int], int]:
    """Each temporary goes to the lowest gap, and is freed after its last use."""
    last = {x: at for at, step in enumerate(steps) for x in step.arrays}
    offsets: dict[Node, int] = {}
    live: list[tuple[int, int, int]] = []
    size = 0
    for at, step in enumerate(steps):
        live = [span for span in live if span[2] >= at]
        for x in step.arrays:
            if isinstance(x, Node) and x not in offsets:
                length = math.prod(x.shape) * to_numpy(x.dtype).itemsize
                length, start = length + -length % _ALIGNMENT, 0
                for begin, end, _ in sorted(live):
                    if start + length <= begin:
                        break
                    start = max(start, end)
                offsets[x], size = start, max(size, start + length)
                live.append((start, start + length, last[x]))
    return offsets, size
