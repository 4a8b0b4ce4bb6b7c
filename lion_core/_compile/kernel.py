"""What the scheduler gives a backend: loops, calls of a library, and exchanges of sums."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, Literal, NamedTuple

from .._ir.graph import Extent, Function, Level, Node, ordered, sized
from .._ir.ops import Ops
from .._util.dtypes import FORMATS

#: In front of the number of one of a step's scalars. No slot's name starts with an underscore.
SCALAR = "_s"
#: An output of a kernel's setup. If it is true, the setup has the sums too, and no loop is needed.
KNOWN = "_known"


def scalar_names(outputs: Iterable[Node]) -> dict[Node, str]:
    """Names for the per-step floats that the rest of a graph reads."""
    graph = ordered(outputs := list(outputs))
    floats = {node for node in graph if node.level == Level.STEP and node.dtype in FORMATS}
    read = [node for node in ordered(outputs, floats) if node in floats]
    return {node: f"{SCALAR}{at}" for at, node in enumerate(read)}


class Array(NamedTuple):
    """Dense memory that loops read or write.

    Attributes:
        role: An "operand" is the "param", the "grad", a slot or the "update". A "scalar" is given
            for the step, and an "extent" is a count of elements. A "sum" starts at 0.
        length: Its elements for each tensor. Of an "extent", the value.
        is_local: It has the parameter's shape, so a rank holds only its shard. Others are whole.
        is_shared: There is one for all tensors.
    """

    role: Literal["operand", "scalar", "extent", "guess", "sum", "temporary"]
    dtype: str
    length: Extent
    is_local: bool = False
    is_shared: bool = False


@dataclass(frozen=True)
class Kernel:
    """All that decides a loop's code. It does not depend on any size.

    Attributes:
        setup: Runs once, from single numbers to the values that all elements share.
        body: Runs for each element, from those values and the other arrays' elements.
        sums: The body's outputs that are integer terms of a "reduce_sum" or a "reduce_max". Threads
            and ranks combine their parts in the same way. Other outputs are stored.
        spans: For each array, whether it varies along each of the loop's axes. An operand has its
            own name, and the others start with an underscore.
    """

    setup: Function
    body: Function
    sums: tuple[tuple[str, str], ...]
    spans: tuple[tuple[str, tuple[bool, ...]], ...] = ()

    @cached_property
    def reads(self) -> dict[str, str]:
        """The dtype of each array that the body reads."""
        return {k: v for k, v in self.body.inputs.items() if k not in self.setup.outputs}

    @cached_property
    def dtypes(self) -> dict[str, str]:
        """Of all its arrays."""
        wide = {name: "int64" for name, kind in self.sums if kind == "reduce_sum"}
        return self.setup.inputs | self.reads | self.body.outputs | wide

    @property
    def rank(self) -> int:
        return len(self.spans[0][1])


class Loop(NamedTuple):
    """A kernel over a nest of axes.

    Attributes:
        arrays: For each of the kernel's arrays, its name in the schedule.
        is_local: It runs over the parameter's elements, and so on a rank over its shard's.
    """

    kernel: Kernel
    sizes: tuple[Extent, ...]
    arrays: tuple[str, ...]
    is_local: bool

    @property
    def names(self) -> dict[str, str]:
        return {own: name for (own, _), name in zip(self.kernel.spans, self.arrays, strict=True)}


class Call(NamedTuple):
    """A primitive that a library computes, such as a matrix product.

    Attributes:
        arrays: The temporaries with the node's operands, and then its result. Those of tensors of
            one shape lie one after the other, as a batch.
    """

    node: Node
    arrays: tuple[str, ...]

    def run(self, ops: Ops, operands: Sequence[Any], shards: Sequence[Any]) -> Any:
        """For the tensors of a layout, as one batch."""
        count, shape = len(shards), shards[0].shape
        op, attrs = self.node.op, sized(self.node.attrs, shape)
        if op == "iota":
            return ops.broadcast(ops.iota(*attrs), (count, *attrs[0]))
        pairs = zip(operands, (sized(x.shape, shape) for x in self.node.args), strict=True)
        if op == "permute":
            (tensors,) = (ops.reshape(x, (count, *own)) for x, own in pairs)
            return ops.permute(tensors, (0, *(axis + 1 for axis in attrs[0])))
        matrices = (ops.reshape(x, (count * own[0], *own[1:])) for x, own in pairs)
        return getattr(ops, op)(*matrices, *attrs)


class Exchange(NamedTuple):
    """Sums that are complete only when those of other ranks, or other tensors, have been added."""

    arrays: tuple[str, ...]
    kinds: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class KernelSchedule:
    """A step as loops, calls and exchanges, in their order.

    Attributes:
        rank: The parameter's axes. None if it may be taken as one row of reals, in any order.
        split: The axes along which ranks hold shards.
        guesses: For each "guess", the maximum whose last value a backend should give for it.
        results: The shared arrays that are the schedule's purpose.
        uncut: The outputs that it was cut from.
    """

    steps: tuple[Loop | Call | Exchange, ...]
    arrays: dict[str, Array]
    rank: int | None
    split: tuple[int, ...]
    guesses: dict[str, str]
    results: tuple[str, ...]
    uncut: dict[str, Node]

    @cached_property
    def operands(self) -> list[str]:
        return [name for name, array in self.arrays.items() if array.role == "operand"]

    @cached_property
    def extents(self) -> dict[str, Array]:
        return {name: array for name, array in self.arrays.items() if array.role == "extent"}

    @cached_property
    def loops(self) -> list[Loop]:
        return [step for step in self.steps if isinstance(step, Loop)]

    @cached_property
    def segments(self) -> list[Any]:
        """The steps, with each run of those that are generated code as one tuple."""
        runs = groupby(self.steps, is_generated)
        return [x for generated, run in runs for x in ([tuple(run)] if generated else run)]


def is_generated(step: Loop | Call | Exchange) -> bool:
    """Whether it is a loop, or a product of int16, which the CPU kernels take themselves."""
    if isinstance(step, Call):
        return step.node.op == "matmul" and step.node.args[0].dtype == "int16"
    return isinstance(step, Loop)
