"""Between the training weights and those to evaluate, as a step that reads no gradient."""

from collections.abc import Mapping

from .._define.definition import Definition
from .._ir.storage import carried, load, store
from .._ir.value import Value, where
from . import formula


def new_weights(
    rule: Definition,
    hypers: Mapping[str, Value],
    p: Value,
    kept: Value,
    slots: Mapping[str, Value],
    count: Value,
    carry: Value | None,
    dtype: str,
) -> Value:
    """For a rule of `_swap`'s. The weights that were `kept` come in the gradient's place."""

    def by(method: str, x: Value) -> Value:
        exact = x if carry is None else x + carried(x, carry, dtype)
        new = formula.weights(rule, formula.symbolic(rule, hypers), method, exact, slots, count)
        return load(store(where(count.cast(x.dtype) == 0, x, new), dtype), x.dtype)

    if rule._swapping != "restore":
        return by(rule._swapping or "", p)
    edited = where(p == by("evaluate", kept), kept, by("invert_evaluate", p))
    return where(p == kept, kept, where(p == p, edited, kept))
