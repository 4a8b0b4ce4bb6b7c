"""A rule's graph for one dtype, and the functions that backends run of it."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

from .._ir import int8
from .._ir.graph import (
    REDUCTIONS,
    Function,
    Level,
    Node,
    Shape,
    call_on_scalars,
    input_node,
    ordered,
    rewritten,
    sized,
)
from .._ir.ops import Ops
from .._ir.products import Formats, in_formats
from .._ir.shapes import reshape
from .._ir.value import symbol
from .kernel import Call, KernelSchedule, scalar_names
from .report import Report
from .scheduler import Graph, Options, schedule
from .totals import Round, in_rounds


class Target(NamedTuple):
    """What a backend wants of a schedule.

    Attributes:
        output: Which of "param" and "update" it stores.
        speculate: See `Options`.
        flat_blocks: It can decode and encode 8-bit slots only in loops with one axis.
        products: The dtypes in which it multiplies matrices.
    """

    output: str = "param"
    speculate: bool = False
    flat_blocks: bool = True
    products: Formats = Formats()


class Stages(NamedTuple):
    """A step, cut around its `orthogonalize`, which alone needs whole matrices.

    Attributes:
        before: Its "update" is the tensor to orthogonalise. It writes nothing else.
        matrices: From that tensor as its "grad", to the orthogonal one as its "update".
        after: The whole step, given the orthogonal tensor as the operand "update".
        batch_axes: Those that count separate matrices.
    """

    before: "Program"
    matrices: "Program"
    after: "Program"
    batch_axes: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Program:
    """A rule for tensors of one dtype. Complex tensors are passed to it as pairs of reals.

    Attributes:
        work: The working precision.
        grad_dtype: The dtype of the gradient's reals.
        slots: The dtype of each slot, in stored order; complex for a complex parameter.
        axes: For the small slots, which lack some of the parameter's axes, those that they have.
        initial: From hyperparameters to each slot's (real) starting value: a float32 for int8.
        outputs: The graph of the new "param", the new slots, and the "update". It has no sizes.
        unrounded: The outputs that differ if a 16-bit weight's step is left for another to round.
        totals: For each sum, norm or maximum over the model, this tensor's term.
        shared: The new value of each shared slot. Those are none of the `slots`.
        shared_initial: From hyperparameters to their starting values.
        shape: The parameter's, if the graph works along axes. Then it takes operands in any shape.
        source: The program that this is, but for its `shape`.
        whole: The program whose scalars it reads, if it is one of the `stages` of that.
    """

    work: str
    grad_dtype: str
    slots: dict[str, str]
    axes: dict[str, tuple[int, ...]]
    initial: Function
    outputs: dict[str, Node]
    unrounded: dict[str, Node]
    totals: dict[str, Node]
    shared: dict[str, Node]
    shared_initial: Function
    shape: Shape = ()
    source: "Program | None" = None
    whole: "Program | None" = None

    @property
    def generic(self) -> "Program":
        """It is the same for all tensors that one call can update."""
        return self.source or self

    @cache  # noqa: B019 - Programs are cached for good in any case.
    def of_shape(self, shape: Shape) -> "Program":
        return replace(self, shape=shape, source=self) if shape else self

    def mapped(self, function: Callable[[dict[str, Node]], dict[str, Node]]) -> "Program":
        """With each of its graphs rewritten."""
        names = "outputs", "unrounded", "totals", "shared"
        graphs = {name: function(getattr(self, name)) for name in names}
        return replace(self, **graphs)  # type: ignore[arg-type]

    @cached_property
    def rounds(self) -> dict[int, Round]:
        """What is measured before the step."""
        return in_rounds(self.totals)

    @cached_property
    def advance(self) -> Function:
        """The new shared slots, from the same numbers as the `scalars`."""
        return Function.cut(self.shared, guarded=True)

    def can_advance(self, measured: Container[str]) -> bool:
        """Shared slots stay as they are if no tensor has added to a total that they need."""
        return all(name in measured for name in self.totals if name in self.advance.inputs)

    @cached_property
    def numbers(self) -> dict[str, str]:
        """The dtype of each hyperparameter, count and shared slot that it or a round reads."""
        functions = self.scalars, *(x.scalars for x in self.rounds.values())
        return {k: x for own in functions for k, x in own.inputs.items() if k not in self.totals}

    @cached_property
    def scalars(self) -> Function:
        """What is computed once per step: from the `numbers` and the totals to working floats.

        The int32 "count" of a tensor's earlier updates corrects bias, and the "index" of the
        optimizer's earlier updates drives the schedule. It is guarded for every backend, which
        among scalars only marks each `exp` and `log`, for derivatives and error bounds.
        """
        return Function.cut({name: node for node, name in self._scalars.items()}, guarded=True)

    @cache  # noqa: B019
    def dense(self, guarded: bool) -> Function:
        """The step of a whole tensor, from the step's scalars and the operands."""
        function = Function.cut(self.outputs, self._scalars, guarded)
        return sized(function, self.shape) if self.shape else function

    @cache  # noqa: B019
    def schedule(self, target: Target, split: tuple[int, ...] = ()) -> KernelSchedule:
        """The same step in loops, for ranks that hold shards along those axes."""
        graphs = self.generic._graphs(target.output, target.flat_blocks and bool(self.shape))
        if self.multiplies:
            graphs = tuple((*in_formats(dict(x), target.products).items(),) for x in graphs)
        ones = tuple(at for at, n in enumerate(self.shape) if n == 1 and at not in split)
        return schedule(graphs, Options(len(self.shape) or None, ones, split, target.speculate))

    @cached_property
    def coded(self) -> tuple[str, ...]:
        """The slots that are stored as 8-bit codes, in blocks."""
        return tuple(name for name, dtype in self.slots.items() if dtype == "int8")

    @cached_property
    def is_elementwise(self) -> bool:
        """Whether each element's step, given the totals, is independent of the others.

        How `coded` slots are rounded is apart from that.
        """
        return not any(x.shape or x.op in REDUCTIONS for x in ordered(self.outputs.values()))

    @cached_property
    def multiplies(self) -> bool:
        """Whether it has a matrix product."""
        if self.source:
            return self.source.multiplies
        return any(x.op == "matmul" for x in ordered(self.outputs.values()))

    @cached_property
    def is_shardable(self) -> bool:
        """Whether ranks can step their shards, given each other's sums. Small slots are whole."""
        output = "param" if "param" in self.outputs else "update"
        steps = (plain := self.schedule(Target(output, flat_blocks=False))).steps
        has_calls = any(isinstance(step, Call) for step in steps)
        return not has_calls and not any(plain.arrays[name].is_local for name in self.axes)

    @cached_property
    def stages(self) -> Stages | None:
        """If it orthogonalises one tensor, of its parameter's shape. They have no `shape`."""
        if self.source:
            return self.source.stages
        graph = ordered(self.outputs.values(), guarded=None)
        found = [x for x in graph if x.op == "either" and x.args[1].op == "matrices_of"]
        shape = self.outputs["update"].shape
        if len(found) != 1 or (start := found[0].args[1].args[1]).shape != shape:
            return None
        if self.coded and any(x.shape not in ((), shape) for x in ordered([start])):
            return None  # Only a loop with one axis can decode 8-bit slots.

        def operand(name: str) -> Node:
            return reshape(symbol(name, self.work, Level.ELEMENT), shape).flushed().node

        inner = rewritten({"update": found[0]}, plain=False, given={start: operand("grad")})
        after = rewritten(self.outputs, plain=False, given={found[0]: operand("update")})
        bare = replace(self, slots={}, axes={}, whole=self)
        return Stages(
            replace(bare, outputs={"update": start}),
            replace(bare, outputs=inner),
            replace(self, outputs=after, whole=self),
            *found[0].args[1].attrs,
        )

    def reads(self, name: str) -> bool:
        """Whether the "update" or a slot depends on an input, such as "param" or "count"."""
        return name in self._inputs

    def initial_values(self, ops: Ops, hypers: Mapping[str, Any]) -> dict[str, Any]:
        """Run `initial`, on Python numbers or the backend's own scalars."""
        return call_on_scalars(ops, self.initial, hypers)

    def __str__(self) -> str:
        report = Report(self.shape)
        for own in self.rounds.values():
            report.add(own.scalars, own.schedule(speculate=False), " of the model")
        report.add(self.scalars, self.schedule(Target(flat_blocks=False)))
        report.add_shared(self.advance)
        return "\n".join(report.lines)

    @cache  # noqa: B019
    def _graphs(self, output: str, decoded: bool) -> tuple[Graph, ...]:
        """What is stored. If `decoded`, 8-bit slots are temporaries between two other graphs."""
        inputs = {x: input_node(name, x.dtype, Level.STEP) for x, name in self._scalars.items()}
        graph = rewritten({x: self.outputs[x] for x in (*self.slots, output)}, given=inputs)
        graph |= {name: graph[name].args[0] for name in self.axes if graph[name].op == "reshape"}
        before, after, given = {}, dict[str, Node](), {}
        for name in self.coded if decoded else ():
            codes, shape = graph.pop(name), graph[output].shape
            values = reshape(symbol(f"_{name}_", "float32", Level.ELEMENT), shape).node
            stored = reshape(symbol(name, "int8", Level.ELEMENT), shape)
            before[f"_{name}_"] = int8.decode(stored).node
            graph[f"_{name}_"], given[before[f"_{name}_"]] = int8.encoded_in(codes), values
            after |= rewritten({name: codes}, given={graph[f"_{name}_"]: values})
        graphs = before, rewritten(graph, given=given), after
        return tuple(tuple(each.items()) for each in graphs if each)

    @cached_property
    def _inputs(self) -> frozenset[str]:
        rest = [node for name, node in self.outputs.items() if name != "param"]
        graph = ordered([*rest, *self.totals.values()])
        return frozenset(node.attrs[0] for node in graph if node.op == "input")

    @cached_property
    def _scalars(self) -> dict[Node, str]:
        return self.whole._scalars if self.whole else scalar_names(self.outputs.values())
