"""A rule's graph for one dtype, and the functions that backends run of it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import count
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
from .._ir.listing import listing
from .._ir.ops import Ops
from .._ir.products import Formats, in_formats
from .._ir.reductions import norm
from .._ir.shapes import reshape
from .._ir.storage import load
from .._ir.value import symbol
from .._util.dtypes import FORMATS, real
from .kernel import SCALAR, Call, KernelSchedule, Loop
from .scheduler import Graph, Options, schedule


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

    @cached_property
    def scalars(self) -> Function:
        """What is computed once per step: from hyperparameters and counts to working floats.

        The int32 "count" of a tensor's earlier updates corrects bias, and the "index" of the
        optimizer's earlier updates drives the schedule. It is guarded for every backend, which
        among scalars only marks each `exp` and `log`, for derivatives and error bounds.
        """
        return Function.cut({name: node for node, name in self._scalars.items()}, guarded=True)

    @cache  # noqa: B019
    def dense(self, guarded: bool) -> Function:
        """The step of a whole tensor, from the step's scalars, "grad_norm" and the operands."""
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
        """Whether each element's step, given any global norm, is independent of the others.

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
        """Whether the "update" or a slot depends on an input, such as "param" or "grad_norm"."""
        return name in self._inputs

    def step_scalars(
        self, ops: Ops, hypers: Mapping[str, Any], count: Any, index: Any
    ) -> dict[str, Any]:
        """Run `scalars`, on Python numbers or the backend's own scalars."""
        return call_on_scalars(ops, self.scalars, {**hypers, "count": count, "index": index})

    def initial_values(self, ops: Ops, hypers: Mapping[str, Any]) -> dict[str, Any]:
        """Run `initial`, on Python numbers or the backend's own scalars."""
        return call_on_scalars(ops, self.initial, hypers)

    def __str__(self) -> str:
        known: dict[str, str] = {}
        lines, numbers, passes = [], count(), count(1)

        def add(heading: str, body: list[str]) -> None:
            lines.extend([f"{heading}:", *(f"  {line}" for line in body)] if body else [])

        add("once a step", listing(self.scalars, numbers, known))
        steps = self.schedule(Target(flat_blocks=False))
        known |= {name: str(sized(x.length, self.shape)) for name, x in steps.extents.items()}
        for step in steps.steps:
            if isinstance(step, Call):
                *args, result = step.arrays
                known[result] = f"%{next(numbers)}"
                call = f"{step.node.op}({', '.join(known[name] for name in args)})"
                add("in a library", [f"{known[result]} = {call}"])
            elif isinstance(step, Loop):
                kernel, names, heading = step.kernel, step.names, f"pass {next(passes)}"
                own = {arg: known.get(name, name) for arg, name in names.items()}
                add(f"{heading}, for each tensor", listing(kernel.setup, numbers, own))
                body = listing(kernel.body, numbers, own)
                for arg in kernel.body.outputs:
                    if kind := dict(kernel.sums).get(arg):
                        body.append(f"{(number := f'%{next(numbers)}')} = {kind}({own[arg]})")
                        known[names[arg]] = number
                    elif arg in self.outputs:
                        body.append(f"{arg} <- {own[arg]}")
                    else:
                        known[names[arg]] = own[arg]
                shape = f" of {sized(step.sizes, self.shape)}" if self.shape else ""
                add(f"{heading}, for each element{shape}", body)
        return "\n".join(lines)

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
        return frozenset(node.attrs[0] for node in ordered(rest) if node.op == "input")

    @cached_property
    def _scalars(self) -> dict[Node, str]:
        """Names for the per-step floats that the rest of the graph reads."""
        if self.whole:
            return self.whole._scalars
        graph = ordered(self.outputs.values())
        floats = {node for node in graph if node.level == Level.STEP and node.dtype in FORMATS}
        read = [node for node in ordered(self.outputs.values(), floats) if node in floats]
        return {node: f"{SCALAR}{at}" for at, node in enumerate(read)}


def gradient_norm(grad_dtype: str, work: str) -> Node:
    return norm(load(symbol("grad", real(grad_dtype), Level.ELEMENT), work)).node


@cache
def norm_schedule(grad_dtype: str, work: str, speculate: bool) -> KernelSchedule:
    """From all gradients to the "grad_norm". The exchanges are alike for every dtype."""
    graph = rewritten({"grad_norm": gradient_norm(grad_dtype, work)})
    return schedule((tuple(graph.items()),), Options(speculate=speculate, over_model=True))
