"""The norm over all gradients, for clipping by the global norm."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial, reduce
from typing import Any

from .._ir.graph import Function, Level
from .._ir.ops import Ops
from .._ir.storage import load, store
from .._ir.value import sqrt, symbol
from .program import norm_program

#: A real gradient, its dtype, and the working precision of its parameter.
Gradient = tuple[Any, str, str]
#: `norm_in`, or a backend's own way to its value.
Measure = Callable[[Ops, Sequence[Gradient], str], Any]


def norm_in(ops: Ops, gradients: Sequence[Gradient], work: str) -> Any:
    """The norm of the gradients of one working precision."""
    program = norm_program(work, work)
    totals: dict[str, Any] = {}
    for stage, sweep in enumerate(program.passes):
        parts = [
            ops.call(_measure(dtype, work, stage, ops.guarded), {**totals, "grad": grad})
            for grad, dtype, _ in gradients
        ]
        for name, kind in sweep.totals:
            totals[name] = reduce(partial(combine, ops, kind), [part[name] for part in parts])
    return ops.norm_of(ops.call(program.finish, totals)["norm"], *(x[0] for x in gradients))


def global_norm(
    ops: Ops, gradients: Sequence[Gradient], measure: Measure = norm_in
) -> dict[str, Any]:
    """The norm over whole tensors, in each working precision that occurs among them."""
    precisions = dict.fromkeys(work for _, _, work in gradients)
    norms = {x: measure(ops, [each for each in gradients if each[2] == x], x) for x in precisions}
    return join_precisions(ops, norms)


def join_precisions(ops: Ops, norms: Mapping[str, Any]) -> dict[str, Any]:
    """From the norm of each working precision's own tensors to the norm of all, in each."""
    return dict(norms) if len(norms) < 2 else ops.call(_hypotenuse(), norms)


def combine(ops: Ops, kind: str, a: Any, b: Any) -> Any:
    """Two parts of a reduction as one."""
    return ops.add(a, b) if kind == "reduce_sum" else ops.where(ops.less(a, b), b, a)


@cache
def _measure(dtype: str, work: str, stage: int, guarded: bool) -> Function:
    """One pass of the norm over a whole tensor, with its reductions."""
    program = norm_program(dtype, work)
    due = dict(program.passes[stage].totals)
    earlier = {node: name for node, name in program.totals.items() if name not in due}
    outputs = {name: node for node, name in program.totals.items() if name in due}
    return Function.cut(outputs, earlier, guarded)


@cache
def _hypotenuse() -> Function:
    narrow, wide = (load(symbol(n, n, Level.STEP), "float64") for n in ("float32", "float64"))
    both = sqrt(narrow * narrow + wide * wide)
    return Function.cut({"float32": store(both, "float32").node, "float64": both.node})
