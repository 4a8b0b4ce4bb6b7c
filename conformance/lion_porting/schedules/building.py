"""From pieces whose heights are lrs, to one lr and the simplest schedule of factors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

from lion_core import Schedule
from lion_core._schedule import DECAYS, ENDLESS, given

Scheduled = tuple[float, Schedule]


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Says whose schedule it is that cannot be read."""
    try:
        yield
    except (KeyError, IndexError, TypeError, ValueError, ArithmeticError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        raise ValueError(f"{name} has no equal in lion_core.Schedule: {cause}") from error


def segment(kind: str, steps: float, start: float, end: float, **options: Any) -> Schedule:
    """A line or cosine from one lr to another. One that rises is a warm-up."""
    options = {name: x for name, x in options.items() if x != getattr(Schedule, name)}
    if start == end:
        return Schedule(peak=start)
    if start < end and not options:
        return Schedule(warmup_steps=steps, warmup=kind, start=start, peak=end)
    kind = "polynomial" if kind == "linear" and "power" in options else kind
    total: Any = steps + options.get("stable_steps", 0)
    return Schedule(kind, total, peak=start, end=end, **options)


def exponential(lr: float, rate: float, steps: int, stairs: bool, **options: Any) -> Schedule:
    if rate == 1:
        return Schedule(peak=lr)
    kind = "staircase" if stairs else "exponential"
    return Schedule(kind, peak=lr, rate=rate, timescale=steps, **options)


def stepped(lr: float, scales: dict[int, float]) -> Schedule:
    """The lr is multiplied at each boundary."""
    boundaries = sorted(scales)
    _, *lrs = accumulate((scales[at] for at in boundaries), lambda a, b: a * b, initial=lr)
    kind = "piecewise" if scales else "constant"
    return Schedule(kind, peak=lr, boundaries=tuple(boundaries), factors=tuple(lrs))


def joined(parts: Sequence[Schedule], boundaries: Sequence[float]) -> Schedule:
    """A warm-up or a constant becomes one schedule with what starts at its height."""
    if any(a > b for a, b in pairwise((0, *boundaries))):
        raise ValueError(f"its boundaries {list(boundaries)} do not increase")
    kept: list[tuple[Any, Schedule]] = []
    for begin, part in zip((0, *boundaries), parts, strict=True):
        if kept and kept[-1][0] == begin:
            kept.pop()
        if kept and (merged := _merged(kept[-1][1], part, begin - kept[-1][0])):
            kept[-1] = kept[-1][0], merged
        else:
            kept.append((begin, part))
    begins, rest = zip(*kept, strict=True)
    return Schedule("joined", parts=rest, boundaries=begins[1:]) if begins[1:] else rest[0]


def _merged(first: Schedule, then: Schedule, after: Any) -> Schedule | None:
    if then.kind == "joined" or then.warmup_steps:
        return None
    if first.kind in DECAYS and then.kind == "constant" and not first.restart_growth:
        return first if after >= first.total_steps and _same(first.end, then.peak) else None
    if first.kind != "constant" or after < first.warmup_steps or not _same(first.peak, then.peak):
        return None
    changes: dict[str, Any] = given(first) | {"boundaries": [after + at for at in then.boundaries]}
    if then.kind in DECAYS + ENDLESS:
        changes["stable_steps"] = then.stable_steps + after - first.warmup_steps
    if then.kind in DECAYS:
        changes["total_steps"] = then.total_steps + after
    return replace(then, **changes)


def _same(a: float, b: float) -> bool:
    return abs(a - b) <= 1e-14 * max(a, b)


def relative(schedule: Schedule, lr: float | None = None) -> Scheduled:
    """The lr is the highest peak, unless it is given."""
    lr = _rounded(_highest(schedule)) if lr is None else lr
    return lr, _divided(schedule, lr) if lr else Schedule()


def _highest(schedule: Schedule) -> float:
    if schedule.parts:
        return max(map(_highest, schedule.parts))
    return schedule.peak or max((schedule.start, schedule.end, *schedule.factors))


def _divided(schedule: Schedule, lr: float) -> Schedule:
    if schedule.parts:
        return replace(schedule, parts=tuple(_divided(part, lr) for part in schedule.parts))
    heights: Any = {x: _rounded(getattr(schedule, x) / lr) for x in ("start", "peak", "end")}
    return replace(schedule, **heights, factors=tuple(_rounded(x / lr) for x in schedule.factors))


def _rounded(x: float) -> float:
    """0.1, and not 0.09999999999999999."""
    return float(f"{x:.15g}")
