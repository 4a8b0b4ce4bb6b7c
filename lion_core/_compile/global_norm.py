"""The norm over all gradients, for clipping by the global norm."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial, reduce
from typing import Any

from .._ir.graph import REDUCTIONS, Function, Level, Node, ordered
from .._ir.ops import Ops
from .._ir.storage import load, store
from .._ir.value import sqrt, symbol
from .program import gradient_norm

#: A real gradient, its dtype, and the working precision of its parameter.
Gradient = tuple[Any, str, str]
#: `norm_in`, or a backend's own way to its value.
Measure = Callable[[Ops, Sequence[Gradient], str], Any]


def norm_in(ops: Ops, gradients: Sequence[Gradient], work: str) -> Any:
    """The norm of the gradients of one working precision."""
    totals: dict[str, Any] = {}
    for kind in REDUCTIONS:
        parts = [
            ops.call(_measure(dtype, work, kind, ops.guarded), {**totals, "grad": grad})
            for grad, dtype, _ in gradients
        ]
        totals |= {
            x: reduce(partial(combine, ops, kind), [own[x] for own in parts]) for x in parts[0]
        }
    return ops.norm_of(ops.call(_finish(work), totals)["norm"], *(x[0] for x in gradients))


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


def _totals(result: Node) -> dict[Node, str]:
    found = (x for x in ordered([result]) if x.op in REDUCTIONS)
    return {x: f"_t{at}" for at, x in enumerate(found)}


@cache
def _measure(dtype: str, work: str, kind: str, guarded: bool) -> Function:
    """One pass of the norm over a whole tensor: its maximum, or its sums."""
    totals = _totals(gradient_norm(dtype, work))
    earlier = {x: name for x, name in totals.items() if x.op != kind}
    return Function.cut({name: x for x, name in totals.items() if x.op == kind}, earlier, guarded)


@cache
def _finish(work: str) -> Function:
    return Function.cut({"norm": (result := gradient_norm(work, work))}, _totals(result))


@cache
def _hypotenuse() -> Function:
    narrow, wide = (load(symbol(n, n, Level.STEP), "float64") for n in ("float32", "float64"))
    both = sqrt(narrow * narrow + wide * wide)
    return Function.cut({"float32": store(both, "float32").node, "float64": both.node})
