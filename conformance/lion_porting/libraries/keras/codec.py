"""A Keras optimizer's config and variables, with the rule of each weight."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lion_core import Rule
from lion_core._frontend import Form, converted, program_for
from lion_core._util.dtypes import to_numpy, working
from lion_core._util.lazy import Stored
from lion_porting.schedules import from_keras
from lion_porting.snapshot import Reading, Run

#: A weight's rule and array, and its slots by our names, as the optimizer has them.
Trained = tuple[Rule, Stored, Mapping[str, Stored]]


def decode(
    config: Mapping[str, Any], iterations: int, trained: Mapping[str, Trained], is_stock: bool
) -> Run:
    """A "learning_rate" that is a dict is a serialized schedule.

    Args:
        iterations: The gradients that it has taken, accumulated ones too.
        is_stock: Whether it keeps its slots as Keras's own class does, as our drop-ins do too.
    """
    per_update = config["gradient_accumulation_steps"] or 1
    count, pending = divmod(iterations, per_update)
    if pending:
        raise ValueError(
            f"the optimizer has accumulated {pending} of {per_update} gradients: "
            "save right after an update"
        )
    run = Run("keras", count, {})
    if isinstance(schedule := config["learning_rate"], dict):
        try:
            if per_update > 1:
                raise ValueError("it counts accumulated gradients")
            scheduled = from_keras(schedule)
            if any(rule.schedule for rule, _, _ in trained.values()):
                raise ValueError("the optimizer has a schedule of its own")
            schedules = dict.fromkeys(trained, scheduled)
            run = run._replace(base_lrs=dict.fromkeys(trained, scheduled[0]), schedules=schedules)
        except ValueError as error:
            lacks = {"schedule": f"the schedule is not known ({error})"}
            run = run._replace(base_lrs=dict.fromkeys(trained), lacks=lacks)
    for name, (rule, weight, slots) in trained.items():
        ours = {slot: decoded(x, slot, rule, weight, is_stock) for slot, x in slots.items()}
        run.readings[name] = Reading(rule, count, weight, ours)
    return run


def decoded(array: Any, slot: str, rule: Rule, weight: Any, is_stock: bool) -> Stored:
    """With our sign and dtype. A drop-in saves the numbers that its codes stand for."""
    dtype, about = array.dtype.name, rule._all_slots.get(slot)
    is_coded = slot in program_for(rule, weight.dtype.name, form=Form(weight.shape, -1)).coded
    is_small = is_stock and about is not None and about.axes is not None
    dtype = "int8" if is_coded else working(weight.dtype.name) if is_small else dtype

    def read() -> np.ndarray:
        found = signed(np.asarray(array), slot, rule, is_stock)
        if is_small:
            return found.real.astype(dtype)
        return found if found.dtype.name == dtype else converted(found, dtype)

    return Stored(array.shape, to_numpy(dtype), read)


def signed(array: np.ndarray, slot: str, rule: Rule, is_stock: bool) -> np.ndarray:
    """From the optimizer's sign to ours, or back. 8-bit codes always have ours."""
    held = rule.dialects["keras"].slots if is_stock and "keras" in rule.dialects else {}
    is_negated = held.get(slot, "").startswith("-") and array.dtype != np.int8
    return np.asarray(-array) if is_negated else array
