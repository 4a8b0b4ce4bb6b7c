"""Keras's accumulation of gradients and moving average of weights, in the spec's arithmetic.

Each operation rounds to the variable's dtype, as it does eagerly in Keras, unless a 16-bit average
is rounded stochastically. Left to a compiler, a division would become a product, and a product
would be fused with a sum.
"""

from collections.abc import Callable
from functools import cache
from inspect import signature
from typing import Any

from lion_core._backend import Function, Level, Value, load, stochastic, store, symbol, where
from lion_core._util.dtypes import real, working

from .._backends import BACKEND
from .variables import dtype_of

Round = Callable[[Value], Value]


def accumulated(accumulator: Any, grad: Any) -> Any:
    return _run(_sum, dtype_of(accumulator), total=accumulator, x=grad)


def mean(total: Any, steps: int) -> Any:
    return _run(_mean, dtype_of(total), total=total, number=steps)


def moved(average: Any, variable: Any, momentum: float, count: Any, calls: Any = None) -> Any:
    """The first update starts the average. The count of `calls` seeds stochastic rounding."""
    values = {"total": average, "x": variable, "number": momentum, "count": count}
    return _run(_moved, dtype_of(average), **values | ({} if calls is None else {"calls": calls}))


def _sum(rounded: Round, total: Value, x: Value) -> Value:
    return x + total


def _mean(rounded: Round, total: Value, number: Value) -> Value:
    return total / rounded(number)


def _moved(rounded: Round, total: Value, x: Value, number: Value, count: Value) -> Value:
    momentum = where(count < 1, count, rounded(number))
    return rounded(momentum * total) + rounded(rounded(1 - momentum) * x)


def _run(formula: Callable[..., Value], dtype: str, **values: Any) -> Any:
    return BACKEND.elementwise(_traced(formula, dtype, "calls" in values), dtype, values)


@cache
def _traced(formula: Callable[..., Value], dtype: str, is_stochastic: bool) -> Function:
    """The inputs "total" and "x" are tensors of that dtype, and the others are scalars."""
    work, stored = working(dtype), real(dtype)
    inputs = [
        symbol(name, *((stored, Level.ELEMENT) if name in ("total", "x") else (work, Level.STEP)))
        for name in list(signature(formula).parameters)[1:]
    ]
    between = work if is_stochastic else stored
    result = formula(lambda x: load(store(x, between), work), *(load(x, work) for x in inputs))
    rounding = stochastic(symbol("calls", "int32", Level.STEP), result) if is_stochastic else None
    return Function.cut(
        {"result": store(result, stored, rounding).node}, guarded=BACKEND.ops.guarded
    )
