"""Leaving the rounding of a 16-bit weight's step to the end of a chain.

A rounded step is 0 or a whole gap between two weights, which means nothing to what comes after it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import jax

from lion_core._backend import Function, Job, Level, add_update, load, stochastic, store, symbol
from lion_core._frontend import Tensor, left_unrounded
from lion_core._util.dtypes import HALF
from lion_core._util.nest import Keys
from lion_engines.jax.ops import JAX

from .trees import rule_of

_COUNT = symbol("count", "int32", Level.STEP)
#: While a member of our chain runs that is not the last: the tensors that it has left unrounded.
_UNROUNDED: ContextVar[set[Keys] | None] = ContextVar("unrounded", default=None)


def is_active() -> bool:
    return _UNROUNDED.get() is not None


@contextmanager
def deferring(unrounded: set[Keys]) -> Iterator[None]:
    token = _UNROUNDED.set(unrounded)
    try:
        yield
    finally:
        _UNROUNDED.reset(token)


def rounds_to_weight(tensor: Tensor) -> bool:
    """Whether an update is fitted to its weight, so that it is right only if added as it is."""
    rule = rule_of(tensor)
    return tensor.dtype in HALF and (rule.kahan or rule.rounding == "stochastic")


def for_update(tensors: list[Tensor], jobs: list[Job]) -> list[Job]:
    """The jobs, with float32 updates where a chain will round."""
    if (unrounded := _UNROUNDED.get()) is None:
        return jobs
    unrounded |= (fitted := {t.keys for t in tensors if rounds_to_weight(t)})
    pairs = zip(tensors, jobs, strict=True)
    return [Job(left_unrounded(x.program), x.operands) if t.keys in fitted else x for t, x in pairs]


def rounded(param: Any, update: Any, grad: Any, count: Any, carry: Any) -> dict[str, Any]:
    """The "update" and any "carry" that a rule would give, had it computed this step."""
    dtypes = (x.dtype.name for x in (param, update, grad))
    values = {"param": param, "update": update, "grad": grad, "count": count, "carry": carry}
    with jax.enable_x64(True):
        return JAX.call(_rounding(*dtypes, carry is not None), values)


def stored(values: Any, dtype: str, count: Any) -> Any:
    """float32 values, rounded stochastically."""
    return JAX.call(_storing(dtype), {"values": values, "count": count})["values"]


def _operand(name: str, dtype: str) -> Any:
    return load(symbol(name, dtype, Level.ELEMENT), "float32")


@cache
def _storing(dtype: str) -> Function:
    values = _operand("values", "float32")
    return Function.cut(
        {"values": store(values, dtype, stochastic(_COUNT, values)).node}, None, True
    )


@cache
def _rounding(dtype: str, update_dtype: str, grad_dtype: str, has_carry: bool) -> Function:
    carry = symbol("carry", "int16", Level.ELEMENT) if has_carry else None
    noise = stochastic(_COUNT, _operand("grad", grad_dtype))
    p, u = _operand("param", dtype), _operand("update", update_dtype)
    new = add_update(p, u, dtype, carry, noise)
    return Function.cut({name: x.node for name, x in new.items() if name != "param"}, guarded=True)
