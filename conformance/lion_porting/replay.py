"""A run's own gradients through a rule's reference, with a bound on what rounding may do.

Each step starts from the run's own weights, so an error does not feed on itself. Only the slots are
the reference's. A rule that treats each element apart is replayed on a sample of them, given what
`totals.py` has of the whole model.
"""

import copy
import math
import zlib
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple, Self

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
from lion_core._backend import NUMPY, Program
from lion_core._frontend import Form, as_reals, converted, filled, program_for
from lion_core._util.dtypes import COMPLEX, HALF, real

from .totals import Number, inputs_of

#: The size of a tensor's sample.
ELEMENTS = 4096
#: A stock optimizer rounds each of its operations on 16-bit weights to 16 bits.
_HALF_ROUNDINGS = 8


def sample(size: int, elements: int = ELEMENTS) -> np.ndarray:
    """Flat places in rising order: one in each of equal stretches, with the first and the last."""
    if size <= elements:
        return np.arange(size)
    edges = np.arange(elements + 1) * size // elements
    random = np.random.default_rng(zlib.crc32(str(size).encode()))
    places = random.integers(edges[:-1], edges[1:])
    places[0], places[-1] = 0, size - 1
    return places


def needs_whole(rule: Rule, dtype: str, form: Form) -> bool:
    """Whether an element's step depends on others of its tensor: by a norm, an axis or a block."""
    program = program_for(rule, dtype, form=form)
    return bool(program.coded) or not program.is_elementwise


class Prediction(NamedTuple):
    """What a rule makes of some elements, as flat float64 reals.

    Attributes:
        after: The weights after the step, in their own dtype, with how far off they may be.
        update: The step before it is rounded into the weights.
    """

    before: np.ndarray
    after: Bounded
    update: np.ndarray

    def misses(self, actual: np.ndarray) -> np.ndarray:
        """Where the run's own weights after the step are further out than rounding explains."""
        with np.errstate(all="ignore"):
            return beyond(self.after, wide(actual))


class Replay:
    """The reference's slots for one tensor of one run.

    Attributes:
        places: The flat places of the elements that are followed. None for all.
        slots: Flat, at those places.
    """

    def __init__(self, form: Form, places: np.ndarray | None) -> None:
        self.form, self.places = form, places
        self.slots: dict[str, Bounded] = {}

    @classmethod
    def of(cls, form: Form, dtype: str, rules: Iterable[Rule], elements: int = ELEMENTS) -> Self:
        """One that follows as few elements as serve for all of these rules."""
        size = math.prod(form.shape)
        whole = size <= elements or any(needs_whole(rule, dtype, form) for rule in rules)
        return cls(form, None if whole else sample(size, elements))

    def pick(self, array: np.ndarray) -> np.ndarray:
        """From an array of the tensor's size, the followed elements. A small slot stays whole."""
        if self.places is None or array.size != math.prod(self.form.shape):
            return array.reshape(-1)
        return array.flat[self.places]

    def load(self, slots: Mapping[str, np.ndarray]) -> None:
        """Take over the run's own slots, as `pick` gives them, with our names and signs."""
        self.slots = {slot: Bounded(as_reals(array)) for slot, array in slots.items()}

    def fork(self) -> Self:
        """A replay that goes on from here by itself, as with another rule."""
        return copy.copy(self)

    def step(
        self,
        rule: Rule,
        before: np.ndarray,
        grad: np.ndarray,
        *,
        lr: float,
        updates: int,
        numbers: Mapping[str, Number] = {},
    ) -> Prediction:
        """Advance the slots by one step.

        Args:
            rule: The tensor's own: no Partition, and with the outcome of `no_decay`. A slot that
                the last step's rule lacked starts afresh.
            before: The run's weights, as `pick` gives them. So is `grad`.
            lr: In place of the rule's, with any schedule applied.
            updates: The tensor's earlier updates, for bias correction.
            numbers: The step's totals, and the shared slots before it.
        """
        rule, dtype = unscheduled(rule), before.dtype.name
        program = program_for(rule, dtype, grad.dtype.name, self.form)
        inputs: dict[str, Any] = operands(before, grad, self._slots_for(program, rule, before.size))
        ops, scalars = (
            RoundingOps(flips=True),
            _scalars(program, rule, lr, updates, *numbers.items()),
        )
        result = ops.call(program.dense(ops.guarded), inputs | scalars)
        self.slots = {slot: result[slot] for slot in program.slots}
        after, update = result["param"], result["update"].value
        if dtype in HALF:
            slack = spacing(after.value, dtype) + _HALF_ROUNDINGS * spacing(update, dtype)
            after = after._replace(error=after.error + slack)
        return Prediction(wide(before), after, wide(update))

    def unbounded_step(
        self,
        rule: Rule,
        before: np.ndarray,
        grad: np.ndarray,
        *,
        lr: float,
        updates: int,
        numbers: Mapping[str, Number] = {},
    ) -> np.ndarray:
        """As `step`, but only the flat update, in a fraction of the time and memory."""
        rule = unscheduled(rule)
        program = program_for(rule, before.dtype.name, grad.dtype.name, self.form)
        return self.run(program, rule, before, grad, lr, updates, numbers)["update"].reshape(-1)

    def run(
        self, program: Program, rule: Rule, before: np.ndarray, grad: np.ndarray, *step: Any
    ) -> dict[str, np.ndarray]:
        """The same with this program, given the `lr`, `updates` and `numbers`."""
        lr, updates, numbers = step
        scalars = _scalars(program, rule, lr, updates, *numbers.items())
        values = self.operands(program, rule, before, grad)
        values |= {name: x.value for name, x in scalars.items()}
        result = NUMPY.call(program.dense(NUMPY.guarded), values)
        self.slots = {slot: Bounded(result[slot].reshape(-1)) for slot in program.slots}
        return result

    def operands(
        self, program: Program, rule: Rule, before: np.ndarray, grad: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Flat, and in the program's dtypes."""
        given = operands(before, grad, self._slots_for(program, rule, before.size))
        return {name: x.value for name, x in given.items()}

    def _slots_for(self, program: Program, rule: Rule, elements: int) -> dict[str, Bounded]:
        """Another rule's slot serves if it has the same name and size."""
        slots = {}
        for slot, kind in program.slots.items():
            is_small = slot in program.axes
            size = math.prod(rule._slot_shape(slot, self.form.shape)) if is_small else elements
            size *= 2 if kind in COMPLEX else 1
            if (held := self.slots.get(slot)) is not None and held.value.size == size:
                slots[slot] = held._replace(value=converted(held.value, real(kind)))
            else:
                start = program.initial_values(NUMPY, rule._hypers)[slot]
                slots[slot] = Bounded(filled((size,), real(kind), start))
        return slots


@lru_cache(maxsize=64)
def unscheduled(rule: Rule) -> Rule:
    return rule.replace(schedule=None) if rule.schedule else rule


@lru_cache(maxsize=64)
def _scalars(
    program: Program, rule: Rule, lr: float, updates: int, *numbers: tuple[str, Number]
) -> dict[str, Bounded]:
    """Tensors share them, and so do two runs with one rule."""
    if program.totals.keys() - dict(numbers).keys():
        raise ValueError(f"{rule._name} needs a sum over the model that has not been measured")
    return step_scalars(program, inputs_of(program, rule, lr, updates, dict(numbers)), updates)
