"""A schedule's factor, in the spec's arithmetic."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from .._backends.numpy_ops import NUMPY
from .._ir.graph import Function, Level, call_on_scalars
from .._ir.ops import COUNT_BITS
from .._ir.powers import exp, log, polynomial, power
from .._ir.value import Value, clamp_max, clamp_min, sqrt, symbol, where
from .._schedule import DECAYS, ENDLESS, Schedule
from .._util.checks import MAX_COUNT

# The Taylor series of sin(pi/2 * x). Only x <= 1/2 is needed, where five terms exhaust float32,
# and nine float64. They are written out because `pow` differs between platforms.
_SINE = [
    1.5707963267948966,
    -0.6459640975062462,
    0.07969262624616703,
    -0.004681754135318687,
    0.00016044118478735975,
    -3.598843235212084e-06,
    5.692172921967924e-08,
    -6.688035109811464e-10,
    6.066935731106192e-12,
]
_SINE_TERMS = {"float32": 5, "float64": 9}

#: One of a schedule's `numbers` by name, as a float, or in the dtype that is given.
_Read = Callable[..., Value]


def numbers(schedule: Schedule, of: str = "lr") -> dict[str, float]:
    """What `factor` reads at run time, so that another schedule of its form compiles nothing."""
    return _numbers(schedule, _prefix(of))


def _prefix(of: str) -> str:
    return "schedule_" if of == "lr" else f"schedule_of_{of}_"


def _numbers(schedule: Schedule, prefix: str) -> dict[str, float]:
    risen = math.ceil(schedule.warmup_steps)
    found = {name: getattr(schedule, name) for name in ("warmup_steps", "start", "peak", "end")}
    found |= {"risen": risen, "lead": risen - schedule.warmup_steps}
    found["begin"] = risen + schedule.stable_steps
    if schedule.kind in DECAYS:
        found |= {name: getattr(schedule, name) for name in ("total_steps", "power", "cycles")}
        found["length"] = schedule.total_steps - schedule.stable_steps - schedule.warmup_steps
    if schedule.kind in ENDLESS:
        found["timescale"] = schedule.timescale or schedule.warmup_steps
    if growth := schedule.restart_growth:
        found |= {"growth": growth, "growth_limit": MAX_COUNT // growth}
    if schedule.rate != 1:  # A rate such as 0.99999 has too few digits in float32.
        found["log_rate"] = _number(log(symbol("x", "float64", Level.STEP)), {"x": schedule.rate})
    found |= {f"boundary{at}": boundary for at, boundary in enumerate(schedule.boundaries)}
    found |= {f"factor{at}": value for at, value in enumerate(schedule.factors)}
    found = {prefix + name: number for name, number in found.items()}
    for at, part in enumerate(schedule.parts):
        found |= _numbers(part, f"{prefix}{at}_")
    return found


def form(schedule: Schedule) -> tuple[Any, ...]:
    """All that decides the graph of `factor`."""
    return (
        (schedule.kind, schedule.warmup, len(schedule.boundaries), min(schedule.restart_growth, 2)),
        tuple(map(bool, (schedule.warmup_steps, schedule.stable_steps))),
        tuple(x == 1 for x in (schedule.power, schedule.cycles, schedule.rate)),
        *map(form, schedule.parts),
    )


def factor(schedule: Schedule, dtype: str, of: str = "lr") -> Value:
    """The value of the schedule `of` a hyperparameter, from its `numbers` and the int32 "index"."""
    return _factor(schedule, symbol("index", "int32", Level.STEP), dtype, _prefix(of))


@lru_cache(maxsize=256)
def factor_at(schedule: Schedule, index: int, dtype: str = "float64") -> float:
    """The factor as a number."""
    return _number(factor(schedule, dtype), {**numbers(schedule), "index": index})


def _number(value: Value, inputs: dict[str, float]) -> float:
    return float(call_on_scalars(NUMPY, Function.cut({"y": value.node}), inputs)["y"])


def _factor(schedule: Schedule, index: Value, dtype: str, prefix: str) -> Value:
    def read(name: str, kind: str = dtype) -> Value:
        return symbol(prefix + name, kind, Level.STEP).flushed()

    peak = read("peak")
    result = _factor(schedule.parts[0], index, dtype, f"{prefix}0_") if schedule.parts else peak
    for at in range(len(schedule.boundaries)):
        since = index - read(f"boundary{at}", "int32")
        if schedule.parts:
            later = _factor(
                schedule.parts[at + 1], clamp_min(since, 0), dtype, f"{prefix}{at + 1}_"
            )
        else:
            later = read(f"factor{at}")
        result = where(since >= 0, later, result)
    since = index - read("begin", "int32")
    if schedule.kind in DECAYS:
        result = _between(read("end"), peak, _decay(schedule, clamp_min(since, 0), read))
    elif schedule.kind in ENDLESS:
        result = clamp_min(peak * _endless(schedule.kind, clamp_min(since, 0), read), read("end"))
    if schedule.stable_steps:
        result = where(since < 0, peak, result)
    if schedule.warmup_steps:
        length, to_go = read("warmup_steps"), read("risen", "int32") - index
        rest = (clamp_min(to_go, 1).cast(dtype) - read("lead")) / length
        height = _shape(schedule.warmup, index.cast(dtype) / length, rest)
        result = where(to_go > 0, _between(read("start"), peak, height), result)
    return result


def _decay(schedule: Schedule, done: Value, read: _Read) -> Value:
    """From 1 to 0, by the whole steps of the decay that are `done`."""
    steps, length = read("total_steps", "int32") - read("begin", "int32"), read("length")
    dtype, restarts = length.dtype, done.like(0)
    if schedule.cycles > 1:
        _, within = _divmod(clamp_max(done, steps) * read("cycles", "int32"), steps)
        done = where(done < steps, within, steps)
    elif schedule.restart_growth == 1:
        restarts, done = _divmod(done, steps)
    elif schedule.restart_growth:
        growth, limit = read("growth", "int32"), read("growth_limit", "int32")
        for _ in range(COUNT_BITS):
            over = done >= steps
            grown = where(steps <= limit, steps * growth, MAX_COUNT)
            restarts, done = where(over, restarts + 1, restarts), where(over, done - steps, done)
            steps = where(over, grown, steps)
        length = steps.cast(dtype)
    left = clamp_min(steps - done, 0).cast(dtype) / length
    height = _shape(schedule.kind, left, (done.cast(dtype) + read("lead")) / length)
    if schedule.power != 1:
        height = power(height, read("power"))
    return height if schedule.rate == 1 else height * exp(restarts.cast(dtype) * read("log_rate"))


def _endless(kind: str, done: Value, read: _Read) -> Value:
    if kind == "staircase":
        stairs, _ = _divmod(done, read("timescale", "int32"))
        return exp(stairs.cast(read("log_rate").dtype) * read("log_rate"))
    scale = read("timescale")
    if kind == "exponential":
        return exp(done.cast(scale.dtype) / scale * read("log_rate"))
    return sqrt(scale / (scale + done.cast(scale.dtype)))


def _shape(kind: str, left: Value, gone: Value) -> Value:
    """The height of a decay, from two shares that add up to 1. Each is exact where it is small."""
    if kind == "cosine":
        return where(left < gone, _sine_squared(left), 1 - _sine_squared(gone))
    return left / (1 + sqrt(gone)) if kind == "1-sqrt" else left


def _between(low: Value, high: Value, x: Value) -> Value:
    """`low` at 0, and `high` at 1."""
    return high * x + low * (1 - x)


def _divmod(n: Value, divisor: Value) -> tuple[Value, Value]:
    """Exact, from estimates that are a little low. No backend need divide integers."""
    quotient = n.like(0)
    for _ in range(2):
        ratio = n.cast("float32") / divisor.cast("float32")
        estimate = (ratio * (1 - 2.0**-20)).cast("int32")
        quotient, n = quotient + estimate, n - estimate * divisor
    return where(n < divisor, quotient, quotient + 1), where(n < divisor, n, n - divisor)


def _sine_squared(x: Value) -> Value:
    """`sin(pi/2 * x)**2` for x in [0, 1/2]."""
    series = polynomial(x * x, _SINE[: _SINE_TERMS[x.dtype]])
    return (series * x) * (series * x)
