"""What a replay reads of the whole model: totals, from all tensors, and the shared slots."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from lion_conformance._common.rounding import Bounded, RoundingOps
from lion_core import Rule
from lion_core._backend import (
    GRAD_NORM,
    NUMPY,
    REDUCTIONS,
    Function,
    Program,
    call_on_scalars,
    kind_of,
    ordered,
    round_numbers,
)

#: What a sum may be off by, as a share of its terms' sizes. Each library has an order of its own.
_SUM_ERROR = {"float32": 1e-4, "float64": 1e-12}
#: The same, where the terms may have been computed in 16 bits.
_HALF_ERROR = 2.0**-6
_CHUNK = 2**16


class Number(NamedTuple):
    """It may be off by its `error`, and by the rounding of a sum whose terms have this `size`."""

    value: float
    error: float = 0.0
    size: float = 0.0

    def bounded(self, work: str) -> Bounded:
        with np.errstate(over="ignore"):
            value = NUMPY.constant(self.value, work)
        return Bounded(value, self.error + _SUM_ERROR[work] * self.size)


#: Totals and shared slots, by name.
Numbers = Mapping[str, Number]


class Terms(NamedTuple):
    """A tensor that has a gradient.

    Attributes:
        shared: Its shared slots before the step. One that is missing has its first value.
        operands: Gives those of these names, whole and flat.
        in_half: Whether the run may have computed in 16 bits.
    """

    rule: Rule
    program: Program
    lr: float
    updates: int
    shared: Numbers
    operands: Callable[[Sequence[str]], Mapping[str, np.ndarray]]
    in_half: bool


def with_norm(norm: float) -> Numbers:
    """The norm of all gradients, which frameworks measure without handing over whole tensors."""
    return {GRAD_NORM: Number(norm, size=norm)}


def needs_model(program: Program) -> bool:
    """Whether it has another total than that one."""
    return bool(program.totals.keys() - {GRAD_NORM})


@cache
def for_terms(program: Program) -> Program:
    """Its step of only those slots that its terms read, or that those need in turn."""
    names, graph = set[str](), list(program.totals.values())
    while (
        new := {x.attrs[0] for x in ordered(graph) if x.op == "input"}
        & program.slots.keys() - names
    ):
        names |= new
        graph = [program.outputs[name] for name in new]
    slots = {name: kind for name, kind in program.slots.items() if name in names}
    outputs = {name: program.outputs[name] for name in slots}
    return replace(program, slots=slots, outputs=outputs, source=None, whole=program)


def measured(tensors: Sequence[Terms], known: Numbers) -> Numbers:
    """The `known` totals and all others of these tensors' programs."""
    totals = dict(known)
    for number in round_numbers(x.program.rounds for x in tensors):
        parts = defaultdict(list)
        for x in tensors:
            if (own := x.program.rounds.get(number)) and own.terms.keys() - totals.keys():
                numbers = inputs_of(x.program, x.rule, x.lr, x.updates, {**totals, **x.shared})
                values = {k: v.value if isinstance(v, Bounded) else v for k, v in numbers.items()}
                given = call_on_scalars(NUMPY, own.scalars, values) | dict(x.operands(own.operands))
                for name in own.terms:
                    for term in _in_chunks(own.term(name, NUMPY.guarded), given):
                        parts[name].append(_reduced(kind_of(name), term, x.in_half))
        totals |= {name: _joined(kind_of(name), own) for name, own in parts.items()}
    return totals


def inputs_of(
    program: Program, rule: Rule, lr: float, updates: int, numbers: Numbers
) -> dict[str, Bounded | float]:
    """All that the program's scalars are made from."""
    given = {name: x.bounded(program.work) for name, x in numbers.items()}
    if program.shared.keys() - given.keys():
        ops = RoundingOps(flips=True)
        given = call_on_scalars(ops, program.shared_initial, rule._hypers) | given
    return {**rule._hypers, **given, "lr": lr, "count": updates, "index": updates}


def advanced(program: Program, rule: Rule, lr: float, updates: int, numbers: Numbers) -> Numbers:
    """The shared slots after a step with these totals, and these shared slots before it."""
    return _advanced(program, rule, lr, updates, tuple(numbers.items())) if program.shared else {}


def shared_in(slots: Mapping[str, np.ndarray], rule: Rule) -> Numbers:
    """Of a run's own slots."""
    held = {name: np.asarray(slots[name]).reshape(()) for name in rule._shared if name in slots}
    return {name: Number(float(x)) for name, x in held.items()}


@lru_cache(maxsize=64)
def _advanced(
    program: Program, rule: Rule, lr: float, updates: int, numbers: tuple[tuple[str, Number], ...]
) -> Numbers:
    inputs = inputs_of(program, rule, lr, updates, dict(numbers))
    new = call_on_scalars(RoundingOps(flips=True), program.advance, inputs)
    return {name: Number(float(x.value), float(x.error)) for name, x in new.items()}


def _in_chunks(term: Function, given: Mapping[str, np.ndarray]) -> Iterator[np.ndarray]:
    """Every value in a formula is an array of its operands' size."""
    size = given["grad"].size
    length = size if any(step.op in REDUCTIONS for step in term.code) else _CHUNK
    for start in range(0, size, length or 1):
        part = {k: x[start : start + length] if np.size(x) > 1 else x for k, x in given.items()}
        (result,) = NUMPY.call(term, part).values()
        yield np.broadcast_to(result, part["grad"].shape).astype(np.float64)


def _reduced(kind: str, term: np.ndarray, in_half: bool) -> Number:
    with np.errstate(all="ignore"):
        value = float({"sum": np.sum, "norm": np.linalg.norm, "max": np.max}[kind](term))  # type: ignore[operator]
        size = float(abs(term).sum()) if kind == "sum" else abs(value)
    return Number(value, _HALF_ERROR * size * in_half, size)


def _joined(kind: str, parts: Sequence[Number]) -> Number:
    with np.errstate(all="ignore"):
        if kind == "max":
            return parts[int(np.argmax([x.value for x in parts]))]
        columns = zip(*parts, strict=True)
        return Number(*(math.hypot(*x) if kind == "norm" else float(np.sum(x)) for x in columns))
