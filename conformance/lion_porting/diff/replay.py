"""One run's own gradients through the reference, with a bound on what rounding may do.

As in `check_close`, each step starts from the run's own weights. Only slots are the reference's.
"""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from lion_conformance._common.arrays import wide
from lion_conformance._common.rounding import (
    Bounded,
    RoundingOps,
    beyond,
    operands,
    spacing,
    step_scalars,
)
from lion_core import Rule
from lion_core._backends.numpy_ops import NUMPY
from lion_core._compile.codes import converted
from lion_core._compile.driver import filled
from lion_core._compile.global_norm import global_norm
from lion_core._compile.layout import chunks
from lion_core._compile.program import Program
from lion_core._compile.tracing import program_for
from lion_core._ir.dtypes import COMPLEX, HALF, real
from lion_core._ir.shapes import Form
from lion_core._reference import as_reals

from ..trace import Entry, Loaded

#: A stock optimizer rounds each of its operations on 16-bit weights to 16 bits.
_HALF_ROUNDINGS = 8
#: Every value in a formula is an array with another for its error, so large tensors go in parts.
_PART = 2**15


class Miss(NamedTuple):
    """A step that the rule does not explain, at the element that is furthest out.

    Attributes:
        factor: If every tensor's update is one multiple of the rule's, that multiple.
    """

    step: int
    tensor: str
    element: tuple[int, ...]
    expected: float
    actual: float
    factor: float | None


class Replay:
    """The reference's slots along one run.

    Attributes:
        miss: The first step that went wrong, after which it follows no more.
    """

    def __init__(self, slots: Mapping[str, dict[str, Bounded]] | None = None) -> None:
        self.slots = dict(slots or {})
        self.miss: Miss | None = None

    def load(self, loaded: Loaded) -> None:
        """Take over the run's own slots, if this step has them."""
        for name in loaded.after if loaded.step.whole else ():
            held = {slot: group[name] for slot, group in loaded.step.slots.items() if name in group}
            self.slots[name] = {slot: Bounded(as_reals(array)) for slot, array in held.items()}

    def follow(self, loaded: Loaded, entries: Mapping[str, Entry]) -> None:
        """Take one step with these rules, for the tensors that have one."""
        if self.miss:
            return
        rules = {
            n: _unscheduled(e.rule) for n, e in entries.items() if e.rule and n in loaded.grads
        }
        programs = {
            name: program_for(
                rule, x.dtype.name, loaded.grads[name].dtype.name, Form(x.shape, loaded.output_axis)
            )
            for name, rule in rules.items()
            for x in [loaded.after[name]]
        }
        clipped = [
            (Bounded(as_reals(loaded.grads[name])), program.grad_dtype, program.work)
            for name, program in programs.items()
            if program.reads("grad_norm")
        ]
        # In a run without a rule, a tensor that has no partner counts towards the norm as well.
        others = [as_reals(grad) for name, grad in loaded.grads.items() if name not in rules]
        clipped += [(Bounded(x), x.dtype.name, clipped[0][2]) for x in others if clipped]
        ops = RoundingOps(flips=True)
        norms = global_norm(ops, clipped)
        predicted = {}
        for name, program in programs.items():
            param = loaded.before[name]
            slots = self._slots_for(name, program, rules[name], param)
            inputs: dict[str, Any] = operands(param, loaded.grads[name], slots)
            inputs |= {**_scalars(program, entries[name]), "grad_norm": norms.get(program.work)}
            result = _run(ops, program, inputs)
            self.slots[name] = {slot: result[slot] for slot in program.slots}
            predicted[name] = _with_half_roundings(result, loaded.after[name].dtype.name)
        for name in entries.keys() - loaded.grads.keys():  # These must stay where they are.
            if entries[name].rule:
                predicted[name] = Bounded(as_reals(loaded.before[name]))
        with np.errstate(all="ignore"):
            self.miss = _first_miss(loaded, predicted)

    def _slots_for(
        self, name: str, program: Program, rule: Rule, param: np.ndarray
    ) -> dict[str, Bounded]:
        """Another rule's slot serves if it has the same name and size."""
        held, slots = self.slots.get(name, {}), {}
        for slot, kind in program.slots.items():
            size = math.prod(rule._slot_shape(slot, param.shape)) * (2 if kind in COMPLEX else 1)
            if slot in held and held[slot].value.size == size:
                slots[slot] = held[slot]._replace(value=converted(held[slot].value, real(kind)))
            else:
                start = program.initial_values(NUMPY, rule._hypers)[slot]
                slots[slot] = Bounded(filled((size,), real(kind), start))
        return slots


@lru_cache(maxsize=64)
def _unscheduled(rule: Rule) -> Rule:
    return rule._with(schedule=None) if rule.schedule else rule


@lru_cache(maxsize=64)
def _scalars(program: Program, entry: Entry) -> dict[str, Bounded]:
    """Tensors share them, and so do two runs with one rule."""
    assert entry.rule is not None
    return step_scalars(program, {**entry.rule._hypers, "lr": entry.lr}, entry.updates)


def _run(ops: RoundingOps, program: Program, inputs: Mapping[str, Any]) -> dict[str, Bounded]:
    function, size = program.dense(ops.guarded), inputs["param"].value.size
    if size <= _PART or not program.is_elementwise:  # A norm needs the whole tensor.
        return ops.call(function, inputs)
    joined: dict[str, Bounded] = {}
    sliced = {"param", "grad", *program.slots} - program.axes.keys()
    for part in (slice(start, stop) for _, start, stop in chunks([size], _PART)):
        parts = {n: Bounded(*(x[part] if np.ndim(x) else x for x in inputs[n])) for n in sliced}
        result = ops.call(function, {**inputs, **parts})
        for name in result.keys() - program.axes.keys():
            if name not in joined:
                joined[name] = Bounded(np.empty(size, result[name].value.dtype), np.empty(size))
            joined[name].value[part], joined[name].error[part] = result[name]
    return result | joined


def _with_half_roundings(result: Mapping[str, Bounded], dtype: str) -> Bounded:
    param = result["param"]
    if dtype not in HALF:
        return param
    slack = spacing(param.value, dtype) + _HALF_ROUNDINGS * spacing(result["update"].value, dtype)
    return param._replace(error=param.error + slack)


def _first_miss(loaded: Loaded, predicted: Mapping[str, Bounded]) -> Miss | None:
    for name in filter(predicted.__contains__, loaded.after):
        expected, actual = predicted[name], wide(loaded.after[name])
        if (wrong := beyond(expected, actual)).any():
            apart = np.nan_to_num(np.abs(actual - wide(expected.value)), nan=np.inf)
            at, weight = int(np.argmax(np.where(wrong, apart, -1))), loaded.after[name]
            before = wide(loaded.before[name])[at]
            element = np.unravel_index(at * weight.size // actual.size, weight.shape)
            moves = float(wide(expected.value)[at] - before), float(actual[at] - before)
            factor = _common_factor(loaded, predicted)
            return Miss(loaded.step.number, name, tuple(map(int, element)), *moves, factor)
    return None


def _common_factor(loaded: Loaded, predicted: Mapping[str, Bounded]) -> float | None:
    """The lr scales every update, and little else does."""

    def moves(name: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        before, error = wide(loaded.before[name]), predicted[name].error
        ours, theirs = wide(predicted[name].value) - before, wide(loaded.after[name]) - before
        dtype = predicted[name].value.dtype.name
        return ours, theirs, error + spacing(wide(loaded.after[name]), dtype)

    product = square = 0.0
    for ours, theirs, error in map(moves, predicted):
        sure = error < np.abs(ours)
        product, square = product + ours[sure] @ theirs[sure], square + ours[sure] @ ours[sure]
    if not 0 < square < np.inf or not 0 <= (factor := float(product / square)) < np.inf:
        return None
    for ours, theirs, error in map(moves, predicted):
        if np.any(np.abs(theirs - factor * ours) > (1 + factor) * error + 1e-3 * np.abs(theirs)):
            return None
    return factor
