"""An audit of steps that a compiled function hands over, as arrays thinned to a sample."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from lion_core import Rule
from lion_core._frontend import Form, converted
from lion_core._util.dtypes import HALF

from ..replay import sample
from ..totals import shared_in, with_norm
from .report import Audit
from .watching import (
    ELEMENTS,
    MOST_CANDIDATES,
    UNGROUPED,
    Source,
    Step,
    is_elementwise,
    sums_over_model,
    with_totals,
)


def can_thin(rule: Rule | str) -> bool:
    """Whether a sample of a tensor will do in its place."""
    if isinstance(rule, str):
        return True
    rules = rule._parts.values() or [rule]
    return all(is_elementwise(x) and not (x._has_int8 or sums_over_model(x)) for x in rules)


def thinned(x: Any, take: Any) -> Any:
    """A sample with the tensor's rank, since rules choose by that.

    Args:
        take: The framework's function from a tensor and flat places to the elements there.
    """
    size = math.prod(x.shape)
    if size <= ELEMENTS:
        return x
    places = sample(size, min(max(size // 512, ELEMENTS), MOST_CANDIDATES))
    return take(x, places.reshape(-1, *[1] * (len(x.shape) - 1)))


class Update(NamedTuple):
    """One tensor's update. `Step` explains the fields, and `is_finite` is of the whole tensor."""

    before: np.ndarray
    grad: np.ndarray | None
    after: np.ndarray
    is_finite: bool
    rule: Rule | str
    lr: float = 0.0
    updates: int = 0
    slots: Mapping[str, np.ndarray] | None = None
    carry_after: np.ndarray | None = None
    rounds_to_nearest: bool | None = False


class ArrayAudit(Audit):
    def _add(self, updates: Mapping[str, Update], grad_norm: float) -> None:
        begun = {name: _step(x) for name, x in updates.items()}
        for name, step in with_totals(begun, with_norm(grad_norm)).items():
            x, (_, form, dtype) = updates[name], begun[name]
            watched, after = self._watched(name, form, dtype), _source(x.after, form)
            watched.begin(step)
            watched.end(after, None if x.carry_after is None else _source(x.carry_after, form))
            if x.rule == UNGROUPED and x.grad is not None and x.grad.any():
                watched.follows_gradient |= np.array_equal(x.after, x.before + x.grad)
            watched.is_finite &= x.is_finite
            watched.rounds_to_nearest = x.rounds_to_nearest
        self._count_step()


def _step(x: Update) -> tuple[Step, Form, str]:
    form, held = Form(x.before.shape, -1), x.slots or {}
    shared = shared_in(held, x.rule) if isinstance(x.rule, Rule) else {}
    own = {name: slot for name, slot in held.items() if name not in shared}
    is_coarse = any(slot.dtype.name in (*HALF, "int8") for slot in own.values())
    slots = None if x.slots is None else {name: _source(slot, form) for name, slot in own.items()}
    sources = _source(x.before, form), None if x.grad is None else _source(x.grad, form)
    step = Step(*sources, x.rule, x.lr, x.updates, slots, is_coarse, shared=shared)
    return step, form, x.before.dtype.name


def _source(array: np.ndarray, form: Form) -> Source:
    def read(places: np.ndarray | None) -> np.ndarray:
        flat = (converted(array, "float32") if array.dtype == np.int8 else array).reshape(-1)
        return flat.copy() if places is None or flat.size != math.prod(form.shape) else flat[places]

    return read
