"""Shared slots: scalars that all tensors of a rule read, and that advance once in a step."""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

from .._define.definition import Definition
from .._ir.graph import Function, call_on_scalars
from .._ir.ops import Ops
from .._util.dtypes import working
from .program import Program
from .tracing import programs_with_shared_slots


class SharedSlots:
    """Those of a rule, or of each part of a partition under its prefix.

    Attributes:
        work: Their dtype: the widest working precision in the model.
    """

    def __init__(self, rule: Definition, dtypes: Iterable[str]) -> None:
        self.rule, self.work = rule, max(map(working, dtypes), default="float32")
        self.programs = programs_with_shared_slots(rule, self.work)
        self.names = [name for program in self.programs for name in program.shared]

    def initial(self, ops: Ops, hypers: Mapping[str, Any]) -> dict[str, Any]:
        starts = (call_on_scalars(ops, x.shared_initial, hypers) for x in self.programs)
        return {name: value for start in starts for name, value in start.items()}

    def advance(self, measured: Iterable[Program]) -> Function:
        """To the new values of those that change, in a step of tensors with these programs."""
        totals = {name for x in measured for name in x.totals} if self.programs else set()
        return _advance(*(x for x in self.programs if x.can_advance(totals)))

    def advanced(self, ops: Ops, numbers: Mapping[str, Any]) -> dict[str, Any]:
        """Their values after a step with these `step_numbers`, which hold those from before it."""
        old = {name: numbers[name] for name in self.names}
        advance = _advance(*(x for x in self.programs if x.can_advance(numbers)))
        return old | call_on_scalars(ops, advance, numbers) if advance.code else old


@cache
def _advance(*programs: Program) -> Function:
    return Function.cut({k: new for x in programs for k, new in x.shared.items()}, guarded=True)
