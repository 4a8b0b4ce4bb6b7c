"""Leaving the rounding of a 16-bit weight's step to the end of a chain.

A rounded step is 0 or a whole gap between two weights, which means nothing to what comes after it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import jax

from lion_core._backend import (
    HALF,
    Function,
    Job,
    Keys,
    Leaves,
    Level,
    Tensor,
    add_update,
    load,
    program_for,
    stochastic,
    store,
    symbol,
)
from lion_engines.jax.ops import JAX

from . import callers
from .trees import TREES, is_inexact_array, rule_of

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
    """The jobs, with float32 weights where a chain will round. Refuses a chain that will not."""
    fitted = {t.keys for t in tensors if rounds_to_weight(t)}
    if not fitted:
        return jobs
    if (unrounded := _UNROUNDED.get()) is None:
        check_nothing_follows(fitted)
        if any("carry" in program.slots and program.grad_dtype in HALF for program, _ in jobs):
            callers.check_updates_may_widen()
        return jobs
    unrounded |= fitted
    pairs = zip(tensors, jobs, strict=True)
    return [_widened(t, job) if t.keys in fitted else job for t, job in pairs]


def as_handed_on(steps: Leaves, grads: Leaves) -> Leaves:
    """Inside optax's conditional wrappers, unrounded steps must have their gradients' dtype."""
    if not (unrounded := _UNROUNDED.get()) or not callers.in_conditional():
        return steps
    return {k: x.astype(grads[k].dtype) if k in unrounded else x for k, x in steps.items()}


def check_nothing_follows(fitted: set[Keys]) -> None:
    """Refuses a chain of optax's whose later members compute with those tensors' updates."""
    for updates, rest in callers.later_members():
        arrays = {k: x for k, x in TREES.present(updates).items() if is_inexact_array(x)}
        if _computes_with(rest, updates, {k: arrays[k] for k in fitted & arrays.keys() or arrays}):
            raise ValueError(
                "the steps of 16-bit parameters are rounded to fit them, but optax's chain goes "
                "on to change those steps: use lion_jax.optax.chain, which rounds at its end, or "
                "put this transformation last"
            )


def _computes_with(rest: Callable[[Any], Any], updates: Any, own: Leaves) -> bool:
    """It does not if it hands each of `own` on as it is, or replaces it, as freezing does."""

    def after(*arrays: Any) -> list[Any]:
        with deferring(set()):
            new = rest(TREES.replaced(updates, dict(zip(own, arrays, strict=True))))
        return [x for keys, x in TREES.present(new).items() if keys in own or keys not in known]

    known = TREES.leaves(updates).keys()
    jaxpr = jax.make_jaxpr(after)(*own.values()).jaxpr
    inputs, derived = set(map(id, jaxpr.invars)), set[int]()
    for equation in jaxpr.eqns:
        if any(id(x) in inputs or id(x) in derived for x in equation.invars):
            derived.update(map(id, equation.outvars))
    return any(id(x) in derived for x in jaxpr.outvars)


def rounded(param: Any, update: Any, grad: Any, count: Any, carry: Any) -> dict[str, Any]:
    """The "update" and any "carry" that a rule would give, had it computed this step."""
    dtypes = (x.dtype.name for x in (param, update, grad))
    values = {"param": param, "update": update, "grad": grad, "count": count, "carry": carry}
    with jax.enable_x64(True):
        return JAX.call(_rounding(*dtypes, carry is not None), values)


def stored(values: Any, dtype: str, count: Any) -> Any:
    """float32 values, rounded stochastically."""
    return JAX.call(_storing(dtype), {"values": values, "count": count})["values"]


def _widened(tensor: Tensor, job: Job) -> Job:
    program = program_for(tensor.rule, "float32", job.program.grad_dtype, tensor.form)
    operands = {name: x for name, x in job.operands.items() if name != "carry"}
    return Job(program, operands | JAX.call(_loading(tensor.dtype), operands))


def _operand(name: str, dtype: str) -> Any:
    return load(symbol(name, dtype, Level.ELEMENT), "float32")


@cache
def _loading(dtype: str) -> Function:
    return Function.cut({"param": _operand("param", dtype).node}, guarded=True)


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
