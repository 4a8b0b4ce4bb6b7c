"""Schedules: what describes one, and its checks."""

from dataclasses import KW_ONLY, dataclass, fields, replace
from itertools import pairwise
from typing import Any

from ._util.checks import (
    MAX_COUNT,
    OneOf,
    Several,
    brief,
    checked,
    non_negative,
    positive,
    record,
    whole_number,
)

#: The kinds that reach `end` at `total_steps`, and those that fall without an end in time.
DECAYS = ("cosine", "linear", "polynomial", "1-sqrt")
ENDLESS = ("inverse_sqrt", "exponential", "staircase")
_SINGLE = ("constant", *DECAYS, *ENDLESS, "piecewise")
_WARMUPS = ("linear", "cosine", "1-sqrt")

#: The kinds in which each field has a meaning.
_APPLIES = {
    "total_steps": DECAYS,
    "warmup_steps": _SINGLE,
    "end": DECAYS + ENDLESS,
    "boundaries": ("piecewise", "joined"),
    "factors": ("piecewise",),
    "peak": _SINGLE,
    "stable_steps": DECAYS + ENDLESS,
    "power": ("polynomial", "cosine"),
    "cycles": DECAYS,
    "restart_growth": DECAYS,
    "rate": (*DECAYS, "exponential", "staircase"),
    "timescale": ENDLESS,
    "parts": ("joined",),
}
#: JSON has these always, and the others only where they are used.
_BASIC = ("kind", "total_steps", "warmup_steps", "start", "end", "boundaries", "factors")


@dataclass(frozen=True)
class Schedule:
    """A factor or a setting, by the number of updates so far (0 for the first).

    It rises from `start` to `peak` over `warmup_steps`, stays there for `stable_steps`, and then
    follows `kind`.

    As a rule's `schedule` it multiplies the lr. It can also stand in place of any float setting,
    or of one of the `betas`: its value is then the setting, and must stay in that one's range.
    `lr=Schedule(..., peak=3e-4)` is short for `lr=3e-4` and that `schedule`, divided by its peak.

    Args:
        kind: "constant" stays at `peak`. "cosine", "linear", "polynomial" and "1-sqrt" fall to
            `end` and stay there. "inverse_sqrt", "exponential" and "staircase" fall for ever, but
            not below `end`. "piecewise" jumps at each boundary. "joined" runs its `parts` in turn.
        total_steps: The index at which a decay reaches `end`. It includes the warm-up and the
            stable steps.
        warmup_steps: The index at which the factor reaches `peak`. It may lie between two steps.
        start: The factor of the first update, if there is a warm-up.
        end: The factor from `total_steps` on.
        boundaries: Increasing indices. From `boundaries[i]` on, the factor is `factors[i]`, or
            that of `parts[i + 1]`, which counts from 0 there.
        factors: One for each boundary. They do not accumulate.
        warmup: Its shape, which is that decay backwards: "linear", "cosine" or "1-sqrt".
        peak: The factor between the warm-up and the decay.
        stable_steps: The steps between the warm-up and the decay.
        power: The exponent of a polynomial decay, or of a cosine.
        cycles: The decay runs this many times before `total_steps`, each from `peak`.
        restart_growth: If not 0, the decay starts again whenever it ends, this many times as long.
        rate: Multiplies the factor in each `timescale` of an "exponential", after each of a
            "staircase", and the height above `end` at each restart of `restart_growth`.
        timescale: A number of steps. "inverse_sqrt" is `sqrt(timescale / (timescale + steps))`,
            and there it defaults to `warmup_steps`.
        parts: One more schedule than there are boundaries.

    Example:
        >>> cosine = Schedule("cosine", 1000, warmup_steps=100)
        >>> wsd = Schedule("linear", 1000, warmup_steps=100, stable_steps=700)
        >>> steps = Schedule("piecewise", boundaries=(30, 60), factors=(0.1, 0.01))
        >>> again = Schedule("joined", parts=(cosine, wsd), boundaries=(1000,))
        >>> momentum = Schedule(warmup_steps=300, start=0.85, peak=0.95)
    """

    kind: str = "constant"
    total_steps: int = 0
    _: KW_ONLY
    warmup_steps: float = 0
    start: float = 0.0
    end: float = 0.0
    boundaries: tuple[int, ...] = ()
    factors: tuple[float, ...] = ()
    warmup: str = "linear"
    peak: float = 1.0
    stable_steps: int = 0
    power: float = 1.0
    cycles: int = 1
    restart_growth: int = 0
    rate: float = 1.0
    timescale: int = 0
    parts: tuple["Schedule", ...] = ()

    def __repr__(self) -> str:
        return brief(self)

    def __post_init__(self) -> None:
        checked(
            self,
            "schedule",
            kind=OneOf((*_SINGLE, "joined")),
            total_steps=whole_number,
            warmup_steps=_steps,
            start=non_negative,
            end=non_negative,
            boundaries=Several(whole_number),
            factors=Several(non_negative),
            warmup=OneOf(_WARMUPS),
            peak=non_negative,
            stable_steps=whole_number,
            power=positive,
            cycles=whole_number,
            restart_growth=whole_number,
            rate=positive,
            timescale=whole_number,
            parts=Several(as_schedule),
        )
        used = given(self)
        for name, kinds in _APPLIES.items():
            if name in used and self.kind not in kinds:
                raise ValueError(f"schedule.{name} has no meaning in a {self.kind} schedule")
        for name in ("start", "warmup"):
            if name in used and not self.warmup_steps:
                raise ValueError(f"schedule.{name} has no meaning without warmup_steps")
        if self.rate > 1:
            raise ValueError(f"schedule.rate must be at most 1, got {self.rate}")
        if self.kind in DECAYS:
            _check_decay(self)
        elif self.kind in ENDLESS:
            _check_endless(self)
        elif self.kind != "constant":
            _check_boundaries(self)


def given(schedule: Schedule) -> dict[str, Any]:
    """The fields that do not have their default."""
    values = {field: getattr(schedule, field.name) for field in fields(schedule)}
    return {field.name: value for field, value in values.items() if value != field.default}


def to_dict(schedule: Schedule) -> dict[str, Any]:
    """The JSON form, which `Schedule(**form)` reads."""
    found = {name: getattr(schedule, name) for name in _BASIC} | given(schedule)
    return found | ({"parts": list(map(to_dict, schedule.parts))} if schedule.parts else {})


def levels(schedule: Schedule) -> list[float]:
    """The values that it reaches or tends to. All others lie between them."""
    if schedule.parts:
        return [level for part in schedule.parts for level in levels(part)]
    used = {
        "start": schedule.warmup_steps,
        "peak": schedule.boundaries[:1] != (0,),
        "end": schedule.kind in _APPLIES["end"],
    }
    return [*(getattr(schedule, name) for name in used if used[name]), *schedule.factors]


def divided(schedule: Schedule, unit: float) -> Schedule:
    if schedule.parts:
        return replace(schedule, parts=tuple(divided(part, unit) for part in schedule.parts))
    scaled: Any = {name: getattr(schedule, name) / unit for name in ("start", "peak", "end")}
    return replace(schedule, **scaled, factors=tuple(x / unit for x in schedule.factors))


def _steps(name: str, value: Any) -> float:
    """torch's one-cycle peaks between two steps."""
    between = isinstance(value, float) and 0 < value < MAX_COUNT and value % 1
    return float(value) if between else whole_number(name, value)


def as_schedule(name: str, value: Any) -> Schedule:
    if value is None:
        raise TypeError(f"{name} must be a lion_core.Schedule, got None")
    return record(Schedule, 'Schedule("cosine", 1000)')(name, value)


def _check_decay(schedule: Schedule) -> None:
    begin = schedule.warmup_steps + schedule.stable_steps
    if schedule.total_steps <= begin:
        raise ValueError(
            f"schedule.total_steps ({schedule.total_steps}) includes the warm-up, so it must "
            f"exceed warmup_steps{' + stable_steps' * bool(schedule.stable_steps)} ({begin})"
        )
    if not 0 < schedule.cycles * (schedule.total_steps - begin) <= MAX_COUNT:
        raise ValueError(
            f"schedule.cycles must be at least 1, and times the decay's steps at most {MAX_COUNT}, "
            f"got {schedule.cycles}"
        )
    if schedule.restart_growth and schedule.cycles > 1:
        raise ValueError("a schedule restarts by cycles or by restart_growth, not by both")
    if begin % 1 and (schedule.restart_growth or schedule.cycles > 1):
        raise ValueError(
            "schedule.warmup_steps must be a whole number before a decay that restarts"
        )
    if schedule.rate != 1 and not schedule.restart_growth:
        raise ValueError("schedule.rate has no meaning without restart_growth")


def _check_endless(schedule: Schedule) -> None:
    whole_number("schedule.warmup_steps", schedule.warmup_steps)
    whole_number(
        "schedule.warmup_steps + stable_steps", schedule.warmup_steps + schedule.stable_steps
    )
    if schedule.kind == "inverse_sqrt":
        if not (schedule.timescale or schedule.warmup_steps):
            raise ValueError("an inverse_sqrt schedule needs warmup_steps or a timescale")
    elif not schedule.timescale or schedule.rate == 1:
        raise ValueError(f"a {schedule.kind} schedule needs a timescale, and a rate below 1")


def _check_boundaries(schedule: Schedule) -> None:
    boundaries = schedule.boundaries
    if schedule.kind == "piecewise" and not 0 < len(boundaries) == len(schedule.factors):
        raise ValueError("a piecewise schedule needs boundaries, and one factor for each")
    if schedule.kind == "joined" and not 0 < len(boundaries) == len(schedule.parts) - 1:
        raise ValueError("a joined schedule needs boundaries, and one more of parts")
    if boundaries[0] < schedule.warmup_steps or any(a >= b for a, b in pairwise(boundaries)):
        raise ValueError(
            f"schedule.boundaries must increase and not lie within the warm-up, got {boundaries}"
        )
