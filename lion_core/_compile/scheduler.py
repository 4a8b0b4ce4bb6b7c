"""The scheduler: it cuts any graph into fused loops, between its sums and its products.

A value's stage is the number of sums and calls that must come before it. Each stage has a loop for
each shape, the smaller first. A value is computed again in each loop that needs it, so a rule that
only reduces keeps no temporary of its parameter's size.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cache, reduce
from itertools import groupby
from typing import Any, NamedTuple

from .._ir.graph import (
    ALONG,
    REDUCTIONS,
    Extent,
    Extents,
    Function,
    Level,
    Node,
    input_node,
    node,
    ordered,
    rewritten,
)
from .._ir.shapes import extents
from .._ir.value import Value, constant, where
from .._util.dtypes import FORMATS, HALF
from .kernel import KNOWN, Array, Call, Exchange, Kernel, KernelSchedule, Loop

_CALLS = ("permute", "slice", "join", "iota", "matmul")
_SUMS = {kind: kind for kind in REDUCTIONS} | ALONG

#: Named outputs without "either", whose scalars are inputs. A name that starts with an underscore
#: is a temporary's, which a later graph may read.
Graph = tuple[tuple[str, Node], ...]
#: A loop's stage, and the shape that it runs over.
_Place = tuple[int, Extents]


class Options(NamedTuple):
    """What a schedule may rely on, and must allow for.

    Attributes:
        rank: The number of the parameter's axes, if the graph has shapes.
        ones: The axes of length 1.
        split: The axes along which ranks hold shards.
        speculate: Take a norm's sums in the loop that finds its scale, with a guess of that scale.
    """

    rank: int | None = None
    ones: tuple[int, ...] = ()
    split: tuple[int, ...] = ()
    speculate: bool = False


@cache
def schedule(graphs: tuple[Graph, ...], options: Options) -> KernelSchedule:
    """For graphs that run one after the other."""
    scheduler = _Scheduler(options)
    steps = tuple(step for graph in graphs for step in scheduler.cut(dict(graph)))
    arrays = scheduler.arrays
    results = tuple(name for name, _ in graphs[-1] if arrays[name].is_shared)
    return KernelSchedule(
        steps, arrays, options.rank, options.split, scheduler.guesses, results, dict(graphs[-1])
    )


def setup_and_body(
    outputs: Mapping[str, Node], read: Mapping[Node, str], early: Mapping[str, Node] | None = None
) -> tuple[Function, Function]:
    """Those of a kernel that takes the `read` nodes as inputs. The setup also gives the `early`."""
    names = {x: f"_u{at}" for at, x in enumerate(_uniform(outputs.values(), read))}
    setup = Function.cut({**{name: x for x, name in names.items()}, **(early or {})}, read)
    return _unshaped(setup), _unshaped(Function.cut(outputs, {**read, **names}))


class _Scheduler:
    def __init__(self, options: Options) -> None:
        self.arrays: dict[str, Array] = {}
        self.guesses: dict[str, str] = {}
        self._options, self._full = options, extents(options.rank or 1)

    def cut(self, outputs: dict[str, Node]) -> list[Loop | Call | Exchange]:
        self._graph = ordered(outputs.values())
        self._names: dict[Node, str] = {}
        self._homes: dict[Node, _Place] = {}
        self._results: dict[_Place, dict[str, Node]] = defaultdict(dict)
        self._place_values(outputs)
        places = sorted(self._results, key=lambda place: (place[0], _rank(place[1])))
        known = {place: self._speculate(place) for place in places if self._options.speculate}

        steps: list[tuple[int, Loop | Call | Exchange]] = []
        for place in places:
            steps.append((place[0], self._loop(place, known.get(place, {}))))
            if due := {n: _SUMS[x.op] for n, x in self._results[place].items() if self._is_part(x)}:
                steps.append((place[0], Exchange(tuple(due), tuple(due.values()))))
        for x in self._graph:
            if x.op in _CALLS:
                stage = self._stages[x] - 1 if x.args else -1  # Not between two loops, if it can.
                steps.append((stage, Call(x, tuple(map(self._name, (*x.args, x))))))
        return [step for _, step in sorted(steps, key=lambda pair: pair[0])]

    def _place_values(self, outputs: dict[str, Node]) -> None:
        """Choose the values that are stored, and the loop that is the home of each."""
        stages = self._stages = _stages(self._graph)
        last, readers = max(stages.values()), defaultdict[Node, set[_Place]](set)
        early = {x: name for name, x in outputs.items() if _may_be_early(name, outputs)}
        for name, x in outputs.items():  # A small slot comes after the loops that read the old one.
            shape = _shape(x)
            place = last + max(len(self._full) - _rank(shape), shape != self._full), shape
            self.arrays.setdefault(name, self._array(name, x))
            readers[x].add(place)
            if early.get(x) != name:
                self._results[place][name] = x

        kept = {arg for x in self._graph if x.op in (*_CALLS, "reshape") for arg in x.args}
        costly = _costly(self._graph)
        for x in reversed(self._graph):
            places, shape, home = readers[x], _shape(x), None
            if x.op in _SUMS:
                home = stages[x] - 1, _shape(x.args[0])
            elif not _is_elementwise(x):
                continue
            elif x in kept or not all(_is_inlined(x, other) for _, other in places):
                home = stages[x], shape
            elif x in early or (len(places) > 1 and x in costly and x.dtype != "bool"):
                home = min(places)
            if home:
                self._names |= {x: early[x]} if x in early else {}
                self._homes[x], self._results[home][self._name(x)] = home, x
            for arg in x.args:
                readers[arg] |= {home} if home else places

    def _speculate(self, place: _Place) -> dict[str, Node]:
        """Have the last stage take this loop's sums too, if all that it lacks is their scale.

        Returns those sums, and whether they are right. A scale is the power of two below a maximum,
        so the last step's maximum mostly gives it.
        """
        before, sums = (place[0] - 1, place[1]), self._results[place]
        if not all(_SUMS.get(x.op) == "reduce_sum" and not _shape(x) for x in sums.values()):
            return {}
        terms = {name: x.args[0] for name, x in sums.items()}
        read = self._read(place, terms.values())
        late = [x for x in read if self._stages[x] == place[0]]
        if not late or not all(self._homes.get(x) == before and _is_maximum(x) for x in late):
            return {}
        guesses = {x: input_node(f"_guess{self._name(x)}", x.dtype, Level.TENSOR) for x in late}
        for x, guess in guesses.items():
            self.arrays[guess.attrs[0]] = self.arrays[self._name(x)]._replace(role="guess")
            self.guesses[guess.attrs[0]] = self._name(x)
        scales = [x for x in _uniform(terms.values(), read) if self._stages[x] == place[0]]
        nodes = {**terms, **{str(at): x for at, x in enumerate(scales)}}
        guessed = rewritten(nodes, given={x: x for x in read} | guesses)

        same = [_bits(x) == _bits(guessed[str(at)]) for at, x in enumerate(scales)]
        count = reduce(lambda n, x: where(x, n, 0), same, constant(1, "int32"))
        known = {KNOWN: (count == 1).node}
        for name, x in sums.items():
            total = known[name] = node(x.op, x.dtype, (guessed[name],), x.attrs)
            self._names[total], self._homes[total] = f"_early{name}", before
            self.arrays[f"_early{name}"] = self.arrays[name]._replace(is_shared=False)
            self._results[before][f"_early{name}"] = total
        return known

    def _loop(self, place: _Place, known: Mapping[str, Node]) -> Loop:
        found = self._results[place]
        results = {name: found[name] for name in self.arrays if name in found}  # Slots first.
        is_sum = {n: x.op in _SUMS and self._homes[x] == place for n, x in results.items()}
        terms = {name: x.args[0] if is_sum[name] else x for name, x in results.items()}
        arguments: dict[tuple[str, Extents], str] = {}

        def argument(name: str, x: Node) -> str:
            own = name if self.arrays[name].role == "operand" else f"_a{len(arguments)}"
            return arguments.setdefault((name, _shape(x)), own)

        edge = self._read(place, [*terms.values(), *known.values()])
        read = {x: argument(self._name(x), x) for x in edge}
        written = {name: argument(name, x) for name, x in results.items()}
        setup, body = setup_and_body(
            {written[name]: x for name, x in terms.items()},
            read,
            {written.get(name, name): x for name, x in known.items()},
        )
        sums = tuple((written[n], _SUMS[x.op]) for n, x in results.items() if is_sum[n])
        sizes, spans = self._merged_axes(place[1], [shape for _, shape in arguments])
        if not place[1]:  # The single numbers that it stores are its elements.
            stored = {own for name, own in written.items() if not is_sum[name]}
            spans = [(own in stored,) for own in arguments.values()]
        kernel = Kernel(setup, body, sums, tuple(zip(arguments.values(), spans, strict=True)))
        return Loop(kernel, sizes, tuple(name for name, _ in arguments), place[1] == self._full)

    def _merged_axes(
        self, shape: Extents, shapes: list[Extents]
    ) -> tuple[tuple[Extent, ...], list[tuple[bool, ...]]]:
        """Neighbours along which the same arrays vary count as one axis."""
        ones, split = self._options.ones, self._options.split
        is_mixed = shape == self._full and any(own not in (shape, ()) for own in shapes)

        def key(axis: int) -> tuple[tuple[bool, ...], int]:
            """A shard of a whole array is not dense across an axis that is split."""
            cuts = sum(at <= axis for at in split) if is_mixed else 0
            return tuple(bool(own) and own[axis] != 1 for own in shapes), cuts

        axes = [at for at, n in enumerate(shape) if n != 1 and not {*n.axes} <= {*ones}]
        merged = [(math.prod(shape[at] for at in own), k[0]) for k, own in groupby(axes, key)]
        sizes, flags = zip(*merged or [(Extent(), tuple(map(bool, shapes)))], strict=True)
        return sizes, list(zip(*flags, strict=True))

    def _read(self, place: _Place, outputs: Iterable[Node]) -> list[Node]:
        """The values that a loop takes from memory."""

        def is_read(x: Node) -> bool:
            return self._homes[x] != place if x in self._homes else not _is_elementwise(x)

        return list(filter(is_read, ordered(outputs, _Where(is_read))))

    def _is_part(self, x: Node) -> bool:
        """Whether it is a sum to which other tensors or ranks add."""
        if x.op not in _SUMS or self._names[x].startswith("_early"):
            return False
        is_split = bool(self._options.split) and _shape(x.args[0]) == self._full != _shape(x)
        return is_split or self.arrays[self._names[x]].is_shared

    def _name(self, x: Node) -> str:
        """Of the array that holds a stored value."""
        if x.op == "reshape" and x.args[0].op != "input":
            return self._name(x.args[0])
        if x not in self._names:
            source = x.args[0] if x.op == "reshape" else x
            is_named = source.op == "input" or _is_over_model(source)
            self._names[x] = source.attrs[0] if is_named else f"_t{len(self.arrays)}"
            array = self._array(self._names[x], x)
            if x.op == "constant":
                array = Array("extent", x.dtype, x.attrs[0])
            elif x.op in _SUMS:
                array = array._replace(role="sum")
            elif x.level == Level.STEP and x.op == "input":
                array = array._replace(role="scalar", is_shared=True)
            self.arrays.setdefault(self._names[x], array)
        return self._names[x]

    def _array(self, name: str, x: Node) -> Array:
        is_shared = x.level == Level.TENSOR and any(map(_is_over_model, ordered([x])))
        role: Any = "temporary" if name.startswith("_") or is_shared else "operand"
        length = math.prod(_shape(x), start=Extent())
        return Array(role, x.dtype, length, _shape(x) == self._full, is_shared)


class _Where:
    """The nodes for which a function is true, as a container."""

    def __init__(self, holds: Callable[[Node], bool]) -> None:
        self._holds = holds

    def __contains__(self, x: Node) -> bool:
        return self._holds(x)


def _shape(x: Node) -> Extents:
    """Empty for a single number. In a graph without shapes, a tensor is one row."""
    if x.shape:
        return x.shape if _rank(x.shape) else ()
    return extents(1) if x.level == Level.ELEMENT else ()


def _rank(shape: Extents) -> int:
    return len(shape) - shape.count(1)


def _is_elementwise(x: Node) -> bool:
    if x.op == "constant":
        return not isinstance(x.attrs[0], Extent)
    return x.op not in ("input", "reshape", *_CALLS, *_SUMS)


def _is_inlined(x: Node, shape: Extents) -> bool:
    """Whether a loop over that shape computes it. Conditions are never stored."""
    return _shape(x) in (shape, ()) or x.dtype == "bool"


def _is_over_model(x: Node) -> bool:
    """Such a reduction has the name of the array that all tensors share."""
    return x.op in REDUCTIONS and bool(x.attrs)


def _is_maximum(x: Node) -> bool:
    return _SUMS.get(x.op) == "reduce_max" and not _shape(x)


def _bits(x: Node) -> Value:
    return Value(x).bitcast(FORMATS[x.dtype].integer) if x.dtype in FORMATS else Value(x)


def _stages(graph: list[Node], floor: int = 0) -> dict[Node, int]:
    """The maxima over the model wait for each other, so that all programs exchange them at once."""
    stages: dict[Node, int] = defaultdict(int)
    for x in graph:
        waits = x.op in (*_SUMS, *_CALLS) or (x.op == "reshape" and _is_elementwise(x.args[0]))
        stage = max((stages[arg] for arg in x.args), default=0) + waits
        stages[x] = max(stage, floor) if _is_over_model(x) else stage
    maxima = {stages[x] for x in graph if _is_over_model(x) and _is_maximum(x)}
    return _stages(graph, max(maxima)) if len(maxima) > 1 else stages


def _may_be_early(name: str, outputs: Mapping[str, Node]) -> bool:
    """Whether later loops can read a slot's new value from the slot, in place of computing it."""
    new = outputs[name]
    if name in ("param", "update") or not _shape(new) or not _is_elementwise(new):
        return False
    others = ordered(outputs.values(), stop={new})
    is_read = any(x.op == "input" and x.attrs == (name,) for x in others)
    is_passed = any(new in x.args for x in others if x.op in (*_CALLS, "reshape"))
    return not is_read and not is_passed


def _costly(graph: list[Node]) -> set[Node]:
    """The values that come from a library's result, or another temporary of their own size.

    What comes from 16-bit results alone is read faster from those than from a copy.
    """
    found: set[Node] = set()
    for x in graph:
        is_stored = x.op in _CALLS or (x.op == "reshape" and x.args[0].op != "input")
        if (is_stored and x.dtype not in HALF) or (
            _shape(x) and any(arg in found and arg.shape == x.shape for arg in x.args)
        ):
            found.add(x)
    return found


def _uniform(outputs: Iterable[Node], read: Iterable[Node]) -> list[Node]:
    """The single numbers that the elements need."""
    stop = {*read}
    found = ordered(outputs, _Where(lambda x: x in stop or not _shape(x)))
    return [x for x in found if not _shape(x) and (x.op != "constant" or x in stop)]


def _unshaped(function: Function) -> Function:
    """Within a loop, a broadcast is a cast to the same dtype."""
    code = (
        step._replace(op="cast", attrs=(step.dtype,)) if step.op == "broadcast" else step
        for step in function.code
    )
    return Function(tuple(code), function.results)
