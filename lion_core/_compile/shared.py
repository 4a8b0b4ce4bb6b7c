"""Shared slots: scalars that all tensors of a rule read, and that advance once in a step."""

from collections.abc import Iterable, Mapping
from typing import Any

from .._define.definition import Definition
from .._ir.graph import call_on_scalars
from .._ir.ops import Ops
from .._util.dtypes import working
from .program import Program
from .tracing import programs_of_parts


class SharedSlots:
    """Those of a rule, or of each part of a partition under its prefix.

    Attributes:
        work: Their dtype: the widest working precision in the model.
    """

    def __init__(self, rule: Definition, dtypes: Iterable[str]) -> None:
        self.work = max(map(working, dtypes), default="float32")
        self.programs: list[Program] = [x for x in programs_of_parts(rule, self.work) if x.shared]
        self.names = [name for program in self.programs for name in program.shared]

    def initial(self, ops: Ops, hypers: Mapping[str, Any]) -> dict[str, Any]:
        starts = (call_on_scalars(ops, x.shared_initial, hypers) for x in self.programs)
        return {name: value for start in starts for name, value in start.items()}

    def advanced(self, ops: Ops, numbers: Mapping[str, Any]) -> dict[str, Any]:
        """Their values after a step with these `step_numbers`, which hold those from before it."""
        new = {name: numbers[name] for name in self.names}
        for program in self.programs:
            if program.can_advance(numbers):
                new |= call_on_scalars(ops, program.advance, numbers)
        return new
