"""A rule's graph for one dtype, and the functions that backends run of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import count
from typing import Any, NamedTuple

from .._ir import int8
from .._ir.dtypes import FORMATS, real
from .._ir.graph import (
    Function,
    Level,
    Node,
    Shape,
    call_on_scalars,
    input_node,
    ordered,
    rewritten,
)
from .._ir.listing import listing
from .._ir.ops import Ops
from .._ir.reductions import norm
from .._ir.shapes import reshape
from .._ir.storage import load
from .._ir.value import symbol
from .blocks import encoded_in
from .passes import SCALAR, Pass, cut_passes, name_totals


@dataclass(frozen=True, eq=False)
class Program:
    """A rule for tensors of one dtype. Complex tensors are passed to it as pairs of reals.

    Attributes:
        work: The working precision.
        grad_dtype: The dtype of the gradient's reals.
        slots: The dtype of each slot, in stored order; complex for a complex parameter.
        axes: For the small slots, which lack some of the parameter's axes, those that they have.
        initial: From hyperparameters to each slot's (real) starting value: a float32 for int8.
        outputs: The graph of the new "param", the new slots, and the "update".
        shape: The parameter's, if the graph works along axes. Then it has shapes, takes operands
            in any, and has no `passes`. Otherwise it serves any tensor.
    """

    work: str
    grad_dtype: str
    slots: dict[str, str]
    axes: dict[str, tuple[int, ...]]
    initial: Function
    outputs: dict[str, Node]
    shape: Shape | None = None

    @cached_property
    def scalars(self) -> Function:
        """What is computed once per step: from hyperparameters and counts to working floats.

        The int32 "count" of a tensor's earlier updates corrects bias, and the "index" of the
        optimizer's earlier updates drives the schedule. It is guarded for every backend, which
        among scalars only marks each `exp` and `log`, for derivatives and error bounds.
        """
        return Function.cut({name: node for node, name in self._scalars.items()}, guarded=True)

    @cached_property
    def passes(self) -> tuple[Pass, ...]:
        """The step as sweeps between reductions, for kernels and for tensors held in parts."""
        return self._passes(self.stored)

    @cached_property
    def update_passes(self) -> tuple[Pass, ...]:
        """As `passes`, but they store the "update" and leave the parameter as it is."""
        return self._passes({name: node for name, node in self.outputs.items() if name != "param"})

    @cached_property
    def small(self) -> Function:
        """What `passes` leave out: the new scalar slots.

        They read the step's scalars, "grad_norm", all totals, and the old scalar slots.
        """
        outputs = {name: self.outputs[name] for name in self.axes}
        return Function.cut(outputs, self._scalars | self._totals)

    @cache  # noqa: B019 - Programs are cached for good in any case.
    def dense(self, guarded: bool) -> Function:
        """The step of a whole tensor, from the step's scalars, "grad_norm" and the operands."""
        return Function.cut(self.outputs, self._scalars, guarded)

    @property
    def stored(self) -> dict[str, Node]:
        """The outputs that are written back."""
        return {name: node for name, node in self.outputs.items() if name != "update"}

    @cached_property
    def graph(self) -> dict[str, Node]:
        """What is `stored`, without "either", and with the step's scalars as inputs."""
        inputs = {x: input_node(name, x.dtype, Level.STEP) for x, name in self._scalars.items()}
        return rewritten(self.stored, given=inputs)

    @cached_property
    def coded(self) -> tuple[str, ...]:
        """The slots that are stored as 8-bit codes, in blocks."""
        return tuple(name for name, dtype in self.slots.items() if dtype == "int8")

    @cached_property
    def decoded_graph(self) -> dict[str, Node]:
        """`graph`, with float32 operands in place of the `coded` slots."""
        shape, given = self.shape or (), {}
        for name in self.coded:
            codes, values = (symbol(name, x, Level.ELEMENT) for x in ("int8", "float32"))
            given[int8.decode(reshape(codes, shape)).node] = reshape(values, shape).node
        new = {name: encoded_in(self.graph[name]) for name in self.coded}
        return rewritten(self.graph | new, given=given)

    @cached_property
    def phase(self) -> str:
        """The scalar that dithers the `coded` slots."""
        return self._scalars[int8.phase_of(symbol("count", "int32", Level.STEP), self.work).node]

    @property
    def is_elementwise(self) -> bool:
        """Whether each element's step, given any global norm, is independent of the others.

        How `coded` slots are rounded is apart from that.
        """
        return len(self.passes) == 1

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
        lines, numbers = [], count()

        def add(heading: str, function: Function, totals: Mapping[str, str]) -> None:
            body = listing(function, numbers, known)
            for name in function.outputs:
                if name in totals:
                    number = f"%{next(numbers)}"
                    body.append(f"{number} = {totals[name]}({known[name]})")
                    known[name] = number
                elif name in self.outputs:
                    body.append(f"{name} <- {known.pop(name)}")
            lines.extend([f"{heading}:", *(f"  {line}" for line in body)] if body else [])

        add("once a step", self.scalars, {})
        if self.shape:
            add(f"for a tensor of shape {self.shape}", Function.cut(self.stored, self._scalars), {})
            return "\n".join(lines)
        for at, sweep in enumerate(self.passes, 1):
            add(f"pass {at}, for each tensor", sweep.setup, {})
            add(f"pass {at}, for each element", sweep.body, dict(sweep.totals))
        add("slots with axes=()", self.small, {})
        return "\n".join(lines)

    def _passes(self, stored: dict[str, Node]) -> tuple[Pass, ...]:
        if self.shape:
            return ()
        full = {name: node for name, node in stored.items() if name not in self.axes}
        early = {n for n in self.slots if n in full and _can_be_stored_early(n, stored, self.work)}
        return cut_passes(full, self._totals, self._scalars, early)

    @cached_property
    def _inputs(self) -> frozenset[str]:
        rest = [node for name, node in self.outputs.items() if name != "param"]
        return frozenset(node.attrs[0] for node in ordered(rest) if node.op == "input")

    @cached_property
    def _totals(self) -> dict[Node, str]:
        return name_totals(self.outputs.values())

    @cached_property
    def _scalars(self) -> dict[Node, str]:
        """Names for the per-step floats that the rest of the graph reads."""
        graph = ordered(self.outputs.values())
        floats = {node for node in graph if node.level == Level.STEP and node.dtype in FORMATS}
        read = [node for node in ordered(self.outputs.values(), floats) if node in floats]
        return {node: f"{SCALAR}{at}" for at, node in enumerate(read)}


class NormProgram(NamedTuple):
    """The norm of gradients of one dtype: passes whose totals add up over any number of tensors."""

    passes: tuple[Pass, ...]
    finish: Function  # From the totals to the "norm".
    totals: dict[Node, str]


@cache
def norm_program(grad_dtype: str, work: str) -> NormProgram:
    result = norm(load(symbol("grad", real(grad_dtype), Level.ELEMENT), work)).node
    totals = name_totals([result])
    finish = Function.cut({"norm": result}, totals)
    return NormProgram(cut_passes({}, totals, {}, set())[:-1], finish, totals)


def _can_be_stored_early(slot: str, outputs: dict[str, Node], work: str) -> bool:
    """Whether later passes can read the slot's new value in place of computing it again."""
    elsewhere = ordered(outputs.values(), stop={outputs[slot]})
    old_value_is_read = any(node.op == "input" and node.attrs == (slot,) for node in elsewhere)
    return outputs[slot].dtype == work and not old_value_is_read
