"""Whether a step leaves alone what has no gradient, so that a sparse one need touch only its rows.

The rule's graph is run on intervals, with a gradient of 0. What that cannot prove counts as false.
"""

from collections.abc import Mapping
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from .._backends.numpy_ops import NUMPY
from .._define.definition import Definition
from .._ir.graph import Function, Instruction
from .._util.checks import MAX_COUNT
from .._util.dtypes import working
from .program import Program
from .tracing import program_for

_LARGEST_LR = 2.0**64
# Their extremes lie where each operand is at an end of its interval, or at 0.
_MONOTONIC = {"add", "subtract", "multiply", "divide", "negative", "absolute", "sqrt", "flush"}
_MONOTONIC |= {"sign", "less", "less_equal"}


class _Interval(NamedTuple):
    """The values from `low` to `high`. None stands for any value, even NaN.

    Attributes:
        input: The input that it is equal to, if it is.
    """

    low: Any
    high: Any
    input: str | None = None

    @property
    def points(self) -> list[Any]:
        zero = [type(self.low)(0)] if self.low < 0 < self.high else []
        return [self.low, self.high, *zero]

    @property
    def is_zero(self) -> bool:
        return self.low == self.high == 0


def is_row_local(rule: Definition, dtype: str) -> bool:
    """Whether elements are independent, and a gradient of 0 changes neither weight nor slots.

    It holds for any count, any lr up to 2**64 in size, and any weights and slots that steps can
    lead to, NaN apart. Subnormals are zero, as everywhere. Of `rule`, `no_decay` is not read.
    """
    if rule._has_int8 or rule._alone()._scheduled:  # A row shares its int8 blocks with others.
        return False
    plain = rule._alone().replace(lr=1.0, schedule=None, no_decay=None, slot_dtype=None)
    return _is_row_local(plain, working(dtype))  # Storing what was loaded changes nothing.


@lru_cache(maxsize=256)
def _is_row_local(rule: Definition, work: str) -> bool:
    program = program_for(rule, work)
    if not program.is_elementwise or program.axes or program.totals or program.shared:
        return False
    step = Function.cut(program.outputs)
    inputs = {name: (x, x) for name, x in rule._hypers.items()}
    inputs |= {"lr": (-_LARGEST_LR, _LARGEST_LR), "count": (0, MAX_COUNT)}
    inputs |= dict.fromkeys(("param", "grad"), (-np.inf, np.inf))
    inputs |= _slot_bounds(program, step, rule, inputs)
    new = _run(step, inputs | {"grad": (0, 0)})
    return all((x := new[name]) and x.input == name for name in ("param", *program.slots))


def _slot_bounds(
    program: Program, step: Function, rule: Definition, inputs: Mapping[str, tuple[Any, Any]]
) -> dict[str, tuple[Any, Any]]:
    """By induction: a slot is never negative if it starts so, and no step can make it so."""
    starts = program.initial_values(NUMPY, rule._hypers)
    signed = {name for name in program.slots if not starts[name] >= 0}
    while True:
        bounds = {name: (-np.inf if name in signed else 0, np.inf) for name in program.slots}
        new = _run(step, {**inputs, **bounds})
        found = {name for name in bounds if not ((x := new[name]) and x.low >= 0)}
        if found <= signed:
            return bounds
        signed |= found


def _run(function: Function, inputs: Mapping[str, tuple[Any, Any]]) -> dict[str, _Interval | None]:
    held: list[_Interval | None] = []
    with np.errstate(all="ignore"):
        for step in function.code:
            if step.op == "input":
                low, high = (NUMPY.constant(x, step.dtype) for x in inputs[step.attrs[0]])
                held.append(_Interval(low, high, step.attrs[0]))
            else:
                held.append(_apply(step, [held[place] for place in step.args]))
    return {name: held[place] for name, place in function.results}


def _apply(step: Instruction, args: list[Any]) -> _Interval | None:
    op = step.op
    if op == "where":
        return _where(*args)
    if None in args:
        return None
    if op == "constant":
        return _hull([NUMPY.constant(*step.attrs)])
    if op == "equal":
        a, b = args
        certain = step.args[0] == step.args[1] or a.low == a.high == b.low == b.high
        return _Interval(np.bool_(certain), np.bool_(a.low <= b.high and b.low <= a.high))
    if op in ("add", "subtract") and args[1].is_zero:
        return args[0]
    if op == "add" and args[0].is_zero:
        return args[1]
    if not _is_monotonic(step, args):
        return None
    points = [x.points for x in args]
    same = len(args) == 2 and step.args[0] == step.args[1] and op == "multiply"
    corners = zip(*points, strict=True) if same else product(*points)
    result = _hull([getattr(NUMPY, op)(*corner, *step.attrs) for corner in corners])
    if result and op == "flush" and not step.attrs[1]:
        return result._replace(input=args[0].input)
    return result


def _is_monotonic(step: Instruction, args: list[_Interval]) -> bool:
    if step.op == "divide" and args[1].low <= 0 <= args[1].high:
        return False
    if step.dtype.startswith("int"):  # Integers wrap around, but the count's next one does not.
        ends = sum(int(x.low) for x in args), sum(int(x.high) for x in args)
        return step.op == "add" and all(abs(end) < 2**31 for end in ends)
    if step.op == "cast":
        return step.dtype.startswith("float")
    return step.op in _MONOTONIC or (step.op, step.dtype) == ("bitwise_and", "bool")


def _where(condition: Any, a: Any, b: Any) -> _Interval | None:
    if condition and condition.low == condition.high:
        return a if condition.low else b
    if a is None or b is None:
        return None
    return _Interval(
        min(a.low, b.low), max(a.high, b.high), a.input if a.input == b.input else None
    )


def _hull(values: list[Any]) -> _Interval | None:
    return None if any(x != x for x in values) else _Interval(min(values), max(values))
