"""What a formula reduces over the whole model. To the formula, each result is an input."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from .graph import Level, Node, ordered, rewritten
from .value import Value, symbol

_TERMS: ContextVar[tuple[str, dict[str, Value]]] = ContextVar("terms")


@contextmanager
def collected(prefix: str) -> Iterator[dict[str, Value]]:
    """By each total's name, its term. Tensors of one rule count its calls of each kind alike."""
    token = _TERMS.set((prefix, terms := dict[str, Value]()))
    try:
        yield terms
    finally:
        _TERMS.reset(token)


def total(kind: str, term: Value) -> Value:
    if term.node.level < Level.AXES:
        raise TypeError(f"ex.{kind} takes a tensor, not one number")
    if (found := _TERMS.get(None)) is None:
        raise TypeError("only update can reduce over the model: keep the result in a shared slot")
    prefix, terms = found
    name = f"{prefix}_{sum(x.endswith(kind) for x in terms)}_{kind}"
    terms[name] = flattened(term)
    return symbol(name, term.dtype, Level.STEP).flushed()


def flattened(term: Value) -> Value:
    """Without shapes, so that tensors of any shape add to a total in one loop."""
    graph = ordered([term.node], guarded=None)
    whole = (x for x in graph if x.op == "reshape" and _is_operand(x.args[0]))
    flat = rewritten({"": term.node}, plain=False, given={x: x.args[0] for x in whole})[""]
    if flat.shape or any(x.op.endswith("_along") for x in graph):
        raise TypeError(
            "in a rule that works along axes, over='model' takes only what is computed element by "
            "element: no small slot, no product, and no other reduction of one tensor"
        )
    return Value(flat)


def _is_operand(x: Node) -> bool:
    return x.op == "input" and x.level == Level.ELEMENT
