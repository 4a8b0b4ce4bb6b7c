"""optax's schedules. They are closures, so their arguments are read from there, and then tried."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import accumulate
from typing import Any

from lion_core import Schedule
from lion_core._compile.schedule import factor_at
from lion_core._util.checks import MAX_COUNT

from .building import Scheduled, exponential, joined, reading, relative, segment, stepped

#: Of the peak. optax computes in float32.
_TOLERANCE = 1e-4


def from_optax(function: Callable[[Any], Any]) -> Scheduled:
    with reading("this optax schedule"):
        lr, schedule = relative(_read(function))
        for index in sorted(set(_landmarks(schedule))):
            ours, theirs = lr * factor_at(schedule, index), float(function(index))
            if not abs(ours - theirs) <= _TOLERANCE * lr:
                raise ValueError(f"at step {index} it gives {theirs}, and its arguments {ours}")
        return lr, schedule


def closed_over(function: Any) -> dict[str, Any]:
    """Unlike `inspect.getclosurevars`, it passes over a variable that was never assigned."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            found[name] = cell.cell_contents
    return found


def _read(function: Any) -> Schedule:
    if not (inspect.isfunction(function) and function.__module__.startswith("optax.")):
        raise ValueError("it is not made by one of optax's own functions")
    name, held = function.__qualname__.partition(".")[0], closed_over(function)
    if name == "join_schedules":
        count = min(len(held["boundaries"]), len(held["schedules"]) - 1)
        return joined([*map(_read, held["schedules"][: count + 1])], held["boundaries"][:count])
    if function.__name__ == "<lambda>" and held.keys() in ({"value"}, {"init_value"}):
        return Schedule(peak=function(0))
    lr = float(held["init_value"])
    if name == "polynomial_schedule":
        options = {"power": held["power"], "stable_steps": held["transition_begin"]}
        return segment("linear", held["transition_steps"], lr, held["end_value"], **options)
    if name == "cosine_decay_schedule":
        end = lr * held["alpha"]
        return segment("cosine", held["decay_steps"], lr, end, power=held["exponent"])
    if name == "exponential_decay":
        options = {"stable_steps": held["transition_begin"], "end": held["end_value"] or 0.0}
        steps = held["transition_steps"]
        return exponential(lr, held["decay_rate"], steps, held["staircase"], **options)
    if name == "piecewise_constant_schedule":
        return stepped(lr, held["boundaries_and_scales"] or {})
    if name != "piecewise_interpolate_schedule":
        raise ValueError(f"{name} is not known")
    kind = "cosine" if "cosine" in held["interpolate_fn"].__name__ else "linear"
    at, lrs = (
        (0, *held["boundaries"]),
        [*accumulate(held["scales"], lambda a, b: a * b, initial=lr)],
    )
    parts = [
        segment(kind, max(at[n + 1] - at[n], 1), lrs[n], lrs[n + 1]) for n in range(len(at) - 1)
    ]
    return joined([*parts, Schedule(peak=lrs[-1])], at[1:])


def _landmarks(schedule: Schedule, offset: int = 0) -> Iterator[int]:
    """Steps at and between the places where a schedule changes."""
    begin = int(schedule.warmup_steps) + schedule.stable_steps
    ends = (schedule.warmup_steps, begin + schedule.timescale, schedule.total_steps)
    for end in map(int, (*ends, *schedule.boundaries)):
        yield from (min(offset + at, MAX_COUNT) for at in (end // 3, max(end - 1, 0), end))
    for part, start in zip(schedule.parts, (0, *schedule.boundaries), strict=False):
        yield from _landmarks(part, offset + start)
