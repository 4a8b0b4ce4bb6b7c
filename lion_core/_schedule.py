"""Learning-rate schedules, in the spec's arithmetic."""

from dataclasses import KW_ONLY, dataclass
from functools import lru_cache
from itertools import pairwise

from ._backends.numpy_ops import NUMPY
from ._ir.graph import Function, Level, call_on_scalars
from ._ir.powers import polynomial
from ._ir.value import Value, clamp_min, constant, symbol, where
from ._util.checks import OneOf, Several, brief, checked, non_negative, whole_number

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


@dataclass(frozen=True)
class Schedule:
    """A factor on the learning rate, by the number of updates so far (0 for the first).

    The factor rises in a line from `start` to 1 over `warmup_steps`, and then follows `kind`.

    Args:
        kind: "constant" stays at 1. "cosine" and "linear" fall to `end` and stay there.
            "piecewise" jumps at each boundary.
        total_steps: The index at which a cosine or linear decay reaches `end`. It includes the
            warm-up.
        warmup_steps: The index at which the factor reaches 1.
        start: The factor of the first update, if there is a warm-up.
        end: The factor from `total_steps` on.
        boundaries: Increasing indices. From `boundaries[i]` on, the factor is `factors[i]`.
        factors: One for each boundary. They do not accumulate.

    Example:
        >>> cosine = Schedule("cosine", 1000, warmup_steps=100)
        >>> steps = Schedule("piecewise", boundaries=(30, 60), factors=(0.1, 0.01))
    """

    kind: str = "constant"
    total_steps: int = 0
    _: KW_ONLY
    warmup_steps: int = 0
    start: float = 0.0
    end: float = 0.0
    boundaries: tuple[int, ...] = ()
    factors: tuple[float, ...] = ()

    def __repr__(self) -> str:
        return brief(self)

    def __post_init__(self) -> None:
        checked(
            self,
            "schedule",
            kind=OneOf(("constant", "cosine", "linear", "piecewise")),
            total_steps=whole_number,
            warmup_steps=whole_number,
            start=non_negative,
            end=non_negative,
            boundaries=Several(whole_number),
            factors=Several(non_negative),
        )
        decays, jumps = self.kind in ("cosine", "linear"), self.kind == "piecewise"
        applies = {"total_steps": decays, "end": decays, "boundaries": jumps, "factors": jumps}
        for name, used in applies.items():
            if getattr(self, name) and not used:
                raise ValueError(f"schedule.{name} has no meaning in a {self.kind} schedule")
        if self.start and not self.warmup_steps:
            raise ValueError("schedule.start has no meaning without warmup_steps")
        if decays and self.total_steps <= self.warmup_steps:
            raise ValueError(
                f"schedule.total_steps ({self.total_steps}) includes the warm-up, "
                f"so it must exceed warmup_steps ({self.warmup_steps})"
            )
        if jumps and not 0 < len(self.boundaries) == len(self.factors):
            raise ValueError("a piecewise schedule needs boundaries, and one factor for each")
        if any(a >= b for a, b in pairwise((self.warmup_steps - 1, *self.boundaries))):
            raise ValueError(
                "schedule.boundaries must increase and not lie within the warm-up, "
                f"got {self.boundaries}"
            )


def numbers(schedule: Schedule | None) -> dict[str, float]:
    """What `factor` reads at run time, so that another schedule of its form compiles nothing."""
    if schedule is None:
        return {}
    found = {
        name: getattr(schedule, name) for name in ("total_steps", "warmup_steps", "start", "end")
    }
    for at, pair in enumerate(zip(schedule.boundaries, schedule.factors, strict=True)):
        found[f"boundary{at}"], found[f"factor{at}"] = pair
    return {f"schedule_{name}": number for name, number in found.items()}


def form(schedule: Schedule) -> tuple[str, bool, int]:
    """All that decides the graph of `factor`."""
    return schedule.kind, bool(schedule.warmup_steps), len(schedule.boundaries)


def factor(schedule: Schedule, dtype: str) -> Value:
    """The schedule's factor, from its `numbers` and the int32 "index"."""

    def number(name: str, kind: str = dtype) -> Value:
        return symbol(f"schedule_{name}", kind, Level.STEP).flushed()

    index = symbol("index", "int32", Level.STEP)
    total, warmup = number("total_steps", "int32"), number("warmup_steps", "int32")
    result = constant(1, dtype)
    for at in range(len(schedule.boundaries)):
        result = where(index >= number(f"boundary{at}", "int32"), number(f"factor{at}"), result)
    if schedule.total_steps:
        length = (total - warmup).cast(dtype)
        left = clamp_min(total - index, 0).cast(dtype) / length
        if schedule.kind == "cosine":
            gone = (index - warmup).cast(dtype) / length
            left = where(left < gone, _sine_squared(left), 1 - _sine_squared(gone))
        result = _between(number("end"), left)
    if schedule.warmup_steps:
        risen = index.cast(dtype) / warmup.cast(dtype)
        result = where(index < warmup, _between(number("start"), risen), result)
    return result


@lru_cache(maxsize=256)
def factor_at(schedule: Schedule, index: int) -> float:
    """The factor as a number, computed in float64."""
    function = Function.cut({"factor": factor(schedule, "float64").node})
    return float(call_on_scalars(NUMPY, function, {**numbers(schedule), "index": index})["factor"])


def _between(low: Value, x: Value) -> Value:
    """`low` at 0, and 1 at 1."""
    return x + low * (1 - x)


def _sine_squared(x: Value) -> Value:
    """`sin(pi/2 * x)**2` for x in [0, 1/2]."""
    series = polynomial(x * x, _SINE[: _SINE_TERMS[x.dtype]])
    return (series * x) * (series * x)
