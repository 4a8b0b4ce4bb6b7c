"""A torch optimizer's groups and state, and its scheduler's, as their state_dicts have them."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lion_core import Rule
from lion_core._frontend import Form, converted, foreign, program_for
from lion_core._util.dtypes import to_numpy, working
from lion_core._util.lazy import Stored
from lion_porting.snapshot import (
    LossScale,
    Reading,
    Run,
    Scheduled,
    checked_schedule,
    in_train_mode,
)

from .rules import Group, has_carry, is_ours, plain

State = Mapping[str, Any]

PLATEAU_COUNTS = ("num_bad_epochs", "cooldown_counter")
_PLATEAU_NUMBERS = ("factor", "patience", "threshold", "cooldown")


class Trained(NamedTuple):
    """A parameter, with the number of its group."""

    group: int
    rule: Rule
    weight: Stored
    state: State


def decode(
    groups: Sequence[tuple[Group, Rule]],
    trained: Mapping[str, Trained],
    scheduler: State | None,
    schedule_of: Callable[[int, Group], Scheduled],
    updates: int | None = None,
    loss_scale: LossScale | None = None,
) -> Run:
    """The run of these groups, each with its rule.

    Args:
        schedule_of: Our equal of the scheduler for a group and its number, or a ValueError.
        updates: The trainer's count, which serves if the optimizer has none.
    """
    counters = None if scheduler is None else counters_of(scheduler)
    count = _count(groups, [x.state for x in trained.values()], counters, updates, loss_scale)

    found, lacks = {}, {}
    for at, (group, rule) in enumerate(groups):
        try:
            if "initial_lr" in group or scheduler is not None:
                found[at] = _schedule(group, rule, partial(schedule_of, at), counters, count)
        except ValueError as error:
            lacks["schedule"] = f"the schedule is not known ({error})"

    readings, base_lrs, schedules = {}, {}, {}
    for name, each in trained.items():
        group = groups[each.group][0]
        step = step_of(each.state, group, count)
        readings[name] = Reading(each.rule._alone(), step, each.weight, slots_of(each, group))
        if group.get("train_mode") is False:
            readings[name] = in_train_mode(readings[name], each.state.get("train_weights"))
        # In version 0.1 a Partition's lr was a factor on each part's.
        unit = next((part.lr for part in each.rule._parts.values()), 1.0)
        if "initial_lr" in group:
            base_lrs[name] = group["initial_lr"] * unit
        if each.group in found:
            lr, schedule = found[each.group]
            schedules[name] = lr * unit, schedule
    run = Run("torch", count, readings, {}, base_lrs, schedules, counters, lacks)
    return run._replace(loss_scale=loss_scale)


def step_of(state: State, group: Group, count: int | None) -> int:
    """One tensor's updates. Without a count, a buffer still shows that the first is over."""
    return int(plain(state.get("step", group.get("step", count or 1)))) if state else 0


def slots_of(trained: Trained, group: Group) -> dict[str, Stored]:
    """Those that exist. The group has the shared ones."""
    _, rule, weight, state = trained
    names = (*rule._all_slots, *["carry"] * has_carry(group))
    held = {slot: state[slot] for slot in names if state.get(slot) is not None}
    found = {slot: _as_stored(x, slot, rule._alone(), weight.shape) for slot, x in held.items()}
    work = to_numpy(working(weight.dtype.name))
    for slot in (x for x in rule._shared if x in group):
        found[slot] = Stored((), work, partial(np.array, group[slot], work))
    return found


def counters_of(scheduler: State) -> dict[str, Any]:
    while "last_epoch" not in scheduler:  # A ChainedScheduler counts in its parts.
        scheduler = scheduler["_schedulers"][0]
    found: dict[str, Any] = {"steps": max(int(scheduler["last_epoch"]), 0)}
    if "num_bad_epochs" in scheduler:
        best = float(plain(scheduler["best"]))
        found["plateau"] = {
            "best": best if math.isfinite(best) else None,
            **{name: scheduler[name] for name in (*PLATEAU_COUNTS, "mode", "threshold_mode")},
            **{name: float(scheduler[name]) for name in _PLATEAU_NUMBERS},
        }
    return found


def loss_scale_of(scaler: State) -> LossScale:
    """Of a `GradScaler`."""
    keys = ("scale", "_growth_tracker", "growth_interval", "growth_factor", "backoff_factor")
    return LossScale(*(plain(scaler[key]) for key in keys))


def own_count(groups: Sequence[tuple[Group, Rule]], states: Iterable[State]) -> int | None:
    """The optimizer's count of updates, if it keeps one. Ours is the one that a schedule needs."""
    first, rule = groups[0]
    if is_ours(first) or ("rule_id" not in first and first.keys() >= {"schedule", "updates"}):
        return int(first["updates"])
    holders = [*(group for group, _ in groups), *states]
    if steps := [int(plain(x["step"])) for x in holders if x.get("step") is not None]:
        return max(steps)
    return 0 if rule.dialects[rule.like or "torch"].counts else None


def _count(
    groups: Sequence[tuple[Group, Rule]],
    states: Iterable[State],
    counters: Any,
    updates: int | None,
    loss_scale: LossScale | None,
) -> int | None:
    """Where the schedule is: the optimizer's count, else the trainer's or the scheduler's."""
    steps = counters["steps"] if counters and "plateau" not in counters else None
    count = own_count(groups, states)
    count = updates if count is None else count
    if count is None or steps is None:
        return steps if count is None else count
    is_scheduled = any(rule._has_schedule for _, rule in groups)
    return steps if not is_scheduled and _were_skipped(steps, count, loss_scale) else count


def _were_skipped(steps: int, count: int, loss_scale: LossScale | None) -> bool:
    """Whether the scheduler went on through updates that a loss scaler left out.

    One that steps with each batch of an accumulated gradient takes at least 3 steps in 2 updates.
    Early on a larger share overflows, and the scale has then backed off once for each.
    """
    if steps <= count or 2 * steps < 3 * count:
        return steps > count
    backoff = loss_scale and loss_scale.backoff_factor
    return bool(loss_scale and backoff and loss_scale.scale == 2**16 * backoff ** (steps - count))


def _as_stored(slot: Stored, name: str, rule: Rule, parameter: tuple[int, ...]) -> Stored:
    """A file has the values of 8-bit codes, a sharded carry in float32, and axes of length 1."""
    shape, dtype = rule._slot_shape(name, parameter), slot.dtype.name
    is_flat = name in foreign.flat_slots(type(rule))
    if is_flat and not slot.shape:
        return Stored(shape, slot.dtype, lambda: np.full(shape, slot.read()))
    if (len(slot.shape) <= len(shape) and not is_flat) or math.prod(slot.shape) != math.prod(shape):
        shape = slot.shape
    if name == "carry" and dtype == "float32":
        dtype = "int16"
    elif rule._has_int8 and name in program_for(rule, "float32", form=Form(parameter)).coded:
        dtype = "int8"
    if (shape, dtype) == (slot.shape, slot.dtype.name):
        return slot
    return Stored(shape, to_numpy(dtype), lambda: converted(slot.read(), dtype).reshape(shape))


def _schedule(
    group: Group, rule: Rule, schedule_of: Callable[[Group], Scheduled], counters: Any, count: Any
) -> Scheduled:
    """The scheduler must move only the lr, and once for each update."""
    scheduled = schedule_of(group)
    if counters["steps"] != count:
        raise ValueError(f"the scheduler took {counters['steps']} steps in {count} updates")
    if "max_momentum" in group:
        raise ValueError("the scheduler also moves the momentum")
    try:
        return checked_schedule(scheduled, rule, count or 0)
    except ValueError:
        if not group.get("lr_factor"):
            raise
    _, unit, factors = group["lr_factor"]  # Its scheduler may be one of version 0.1.
    factor, schedule = schedule_of({**group, **factors})
    return checked_schedule((factor * unit, schedule), rule, count or 0)
