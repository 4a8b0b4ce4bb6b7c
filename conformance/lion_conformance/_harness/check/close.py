"""Comparing an optimizer with the reference up to rounding. `_common/rounding.py` has the bound.

The reference takes each step from the optimizer's own parameters, with slots of its own. So an
error is seen at the step that makes it, and a flipped sign is counted once.
"""

from typing import Any, NamedTuple

import numpy as np

from lion_core import Rule
from lion_core._backend import Job, Program, step_numbers
from lion_core._frontend import (
    Definition,
    Form,
    SharedSlots,
    as_reals,
    converted,
    program_for,
    resolve,
)
from lion_core._util.dtypes import FORMATS, to_numpy

from ..._common.arrays import Tensors, Values, wide
from ..._common.drivers.base import Driver
from ..._common.drivers.reference import Reference
from ..._common.rounding import Bounded, RoundingOps, beyond, operands, spacing, step_scalars
from ..vectors.streams import Stream
from .gain import Gain
from .identical import read
from .outcome import Difference, Differs

_Inputs = dict[str, Bounded]
_Scalars = dict[Program, _Inputs]


class Closeness(NamedTuple):
    flips: int
    error: float


def check_close(driver: Driver, rule: Rule, stream: Stream) -> Closeness:
    """Raises `Differs` at the first step with an error that rounding does not explain."""
    start = Reference(rule, stream.params).values()
    rules = resolve(rule, list(stream.params), [param.shape for param in stream.params.values()])
    tensors = [
        _Tensor(name, own, Form(x.shape, driver.output_axis), start)
        for (name, x), own in zip(stream.params.items(), rules, strict=True)
    ]
    gain = Gain()
    programs = [tensor.program for tensor in tensors]
    distinct = {*programs, *(tensor.unrounded for tensor in tensors)}
    slots = SharedSlots(rule, (param.dtype.name for param in stream.params.values()))
    shared = slots.initial(RoundingOps(flips=False), rule._hypers)
    for step, grads, lr in stream:
        hypers = rule._hypers if lr is None else {**rule._hypers, "lr": lr}
        inputs = [tensor.operands(grads) for tensor in tensors]
        jobs = list(map(Job, programs, inputs))
        with np.errstate(all="ignore"):
            numbers = step_numbers(RoundingOps(flips=False), jobs, hypers | shared, step - 1)
            scalars = {program: step_scalars(program, numbers, step - 1) for program in distinct}
            shared = slots.advanced(RoundingOps(flips=True), numbers)
        driver.step(grads, lr)
        actual = read(driver, step, start)
        with np.errstate(all="ignore"):
            for tensor, given in zip(tensors, inputs, strict=True):
                tensor.follow(step, given, scalars, actual, gain)
    gain.check()
    flips = sum(tensor.flips for tensor in tensors)
    return Closeness(flips, max(tensor.relative_error for tensor in tensors))


class _Tensor:
    """One tensor along a run: the optimizer's parameter, and the reference's slots."""

    def __init__(self, name: str, rule: Definition, form: Form, start: Values) -> None:
        self.name, self.param = name, start["param", name]
        dtype = self.param.dtype.name
        self.program = program = program_for(rule, dtype, form=form)
        self.slots = {slot: Bounded(as_reals(start[slot, name])) for slot in program.slots}
        # In place of a carry: where the sum of all updates puts the parameter.
        self.carry = self.slots.pop("carry", None)
        self.position = _maybe_flushed(wide(self.param), 0.0)
        # A 16-bit program's own update is the weight's rounded move, so the sum takes another's.
        is_carried = self.carry is not None
        self.unrounded = program_for(rule, program.work, dtype, form) if is_carried else program
        self.flips = 0
        self.errors = self.distance = 0.0

    @property
    def relative_error(self) -> float:
        return self.errors / self.distance if self.distance else 0.0

    def operands(self, grads: Tensors) -> dict[str, Any]:
        slots = self.slots if self.carry is None else {**self.slots, "carry": self.carry}
        return operands(self.param, grads[self.name], slots)

    def follow(
        self, step: int, inputs: _Inputs, scalars: _Scalars, actual: Values, gain: Gain
    ) -> None:
        """Check one step of the optimizer, and move on to where it went."""
        ops = RoundingOps(flips=False)
        strict = lenient = self._predict(ops, inputs, scalars)
        if ops.doubts.any():
            lenient = self._predict(RoundingOps(flips=True), inputs, scalars)
        for part in ("param", *self.slots):
            if (part, self.name) in actual:
                self._check(step, part, lenient[part], actual[part, self.name])

        before, self.param = wide(self.param), actual["param", self.name]
        after, expected = wide(self.param), wide(strict["param"].value)
        if self.program.multiplies:
            gain.add(before, expected, after, self.param)
        excused = beyond(strict["param"], after)
        self.flips += int(np.sum(excused & ops.doubts))
        counted = np.isfinite(expected - before) & ~excused
        self.errors += float(np.max(np.abs(after - expected), where=counted, initial=0))
        self.distance += float(np.max(np.abs(expected - before), where=counted, initial=0))
        self.slots = {slot: lenient[slot] for slot in self.slots}
        if self.carry is not None:
            self.position = lenient["position"]
        if ("carry", self.name) in actual:  # A formula may read it.
            self.carry = Bounded(as_reals(actual["carry", self.name]))

    def _predict(self, ops: RoundingOps, inputs: _Inputs, scalars: _Scalars) -> _Inputs:
        result = ops.call(self.program.dense(ops.guarded), inputs | scalars[self.program])
        if self.carry is None:
            return result
        widened = {
            name: inputs[name]._replace(value=inputs[name].value.astype(to_numpy(kind)))
            for name, kind in {"param": self.program.work, **self.unrounded.slots}.items()
        }
        given = inputs | widened | scalars[self.unrounded]
        update = ops.call(self.unrounded.dense(ops.guarded), given)["update"]
        # Each step may cost a float32 rounding, but the 16-bit one is paid only once.
        dtype = self.param.dtype.name
        value = self.position.value + wide(update.value)
        lost = np.where(np.isfinite(value), 2 * spacing(value, "float32"), 0)
        position = _maybe_flushed(value, self.position.error + update.error + lost)
        error = position.error + spacing(value, dtype)
        return {**result, "position": position, "param": Bounded(value.astype(dtype), error)}

    def _check(self, step: int, part: str, expected: Bounded, actual: np.ndarray) -> None:
        if part in self.program.coded:
            actual = converted(actual, "float32")
            expected = expected._replace(value=converted(expected.value, "float32"))
        if (wrong := beyond(expected, wide(actual))).any():
            allowed = np.broadcast_to(expected.error, wrong.shape)
            values = wide(expected.value), wide(actual), allowed
            raise Differs(Difference.first(step, (part, self.name), actual, wrong, *values))


def _maybe_flushed(value: np.ndarray, error: Any) -> Bounded:
    """A position whose subnormal float32s may have become 0."""
    return Bounded(value, error + np.where(abs(value) < FORMATS["float32"].tiny, abs(value), 0))
