"""Dropping the instructions that a step's scalars make needless, with no change to any value.

In plain operations each instruction is a sweep over memory, and nearly half of them are flushes.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from lion_core._backend import NUMPY, Function
from lion_core._util.dtypes import FORMATS

_TINY = FORMATS["float32"].tiny


class _Facts(NamedTuple):
    """About a scalar. Nothing else of it is looked at, so that most steps share their code."""

    true: bool
    shrinks: bool
    grows: bool
    positive: bool

    @classmethod
    def of(cls, number: float) -> "_Facts":
        return cls(bool(number), -1 <= number <= 1, number > 1, number > _TINY)


def simplified(function: Function, numbers: Mapping[str, float]) -> Function:
    """An equal of the function, for as long as some of its inputs are these numbers."""
    return _simplified(function, tuple((name, _Facts.of(x)) for name, x in numbers.items()))


@lru_cache(maxsize=256)
def _simplified(function: Function, facts: tuple[tuple[str, _Facts], ...]) -> Function:
    inputs = dict(facts)
    for find in (_decided_selects, _idle_flushes, _early_flushes):
        known = {
            at: _Facts.of(NUMPY.constant(*attrs)) if op == "constant" else inputs[attrs[0]]
            for at, (op, _, _, attrs) in enumerate(function.code)
            if op == "constant" or (op == "input" and attrs[0] in inputs)
        }
        function = _replaced(function, find(function, known))
    return function


def _decided_selects(function: Function, known: Mapping[int, _Facts]) -> dict[int, int]:
    return {
        at: args[1 if known[args[0]].true else 2]
        for at, (op, _, args, _) in enumerate(function.code)
        if op == "where" and args[0] in known
    }


def _idle_flushes(function: Function, known: Mapping[int, _Facts]) -> dict[int, int]:
    """Those of a value that is +0, NaN, or larger than the smallest normal number."""
    code = function.code

    def is_flushed(at: int) -> bool:
        return code[at].op == "flush"

    def is_root(at: int) -> bool:
        return is_flushed(at) and code[code[at].args[0]].op == "sqrt"

    def is_normal(at: int) -> bool:
        op, _, args, _ = code[at]
        pairs = [(x, known[c]) for x in args for c in args if c in known and c != x]
        if op == "multiply":
            return any(is_flushed(x) and c.grows for x, c in pairs)
        if op == "add":
            return any(is_root(x) and c.positive for x, c in pairs)
        return op == "sqrt" and is_flushed(args[0])

    return {at: x.args[0] for at, x in enumerate(code) if is_flushed(at) and is_normal(x.args[0])}


def _early_flushes(function: Function, known: Mapping[int, _Facts]) -> dict[int, int]:
    """Those whose input, where it is too small, would only shrink until a product is flushed."""
    code, exact = function.code, {place for _, place in function.results}
    for at, (op, _, args, attrs) in reversed(list(enumerate(code))):
        shrinks = op == "negative" or (
            op == "multiply"
            and (args[0] == args[1] or any(x in known and known[x].shrinks for x in args))
        )
        if not ((op == "flush" and attrs[1]) or (shrinks and at not in exact)):
            exact.update(args)
    return {at: x.args[0] for at, x in enumerate(code) if x.op == "flush" and at not in exact}


def _replaced(function: Function, equals: Mapping[int, int]) -> Function:
    """With earlier instructions in place of their `equals`, and none that is then unused."""
    used = {place for _, place in function.results}
    for at, step in reversed(list(enumerate(function.code))):
        if at in used:
            used.update([equals[at]] if at in equals else step.args)
    code, places = [], dict[int, int]()
    for at in sorted(used):
        if at not in equals:
            step = function.code[at]
            code.append(step._replace(args=tuple(places[arg] for arg in step.args)))
        places[at] = places[equals[at]] if at in equals else len(code) - 1
    return Function(tuple(code), tuple((name, places[at]) for name, at in function.results))
