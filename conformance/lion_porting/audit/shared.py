"""A run's shared slots, against those that the whole model's totals give."""

from collections.abc import Iterator
from itertools import pairwise

from lion_core import Rule
from lion_core._frontend import program_for
from lion_core._util.dtypes import working

from ..fit.candidates import changed
from ..totals import advanced
from .watching import Start, Watched

#: What a run may lose by keeping a shared slot in 16 bits, and otherwise, as a share.
_HALF_SLACK, _SLACK = 2.0**-6, 1e-5


def fault(tensor: Watched) -> str | None:
    """Each step is judged from the run's own values before it, so no error builds up."""
    steps = [(a, b) for a, b in pairwise(tensor.starts) if a and b]
    work = working(tensor.dtype)
    for name, found, expected in _misses(steps, work):
        rule = steps[-1][0].rule
        for setting, value in _scaled(rule, found / expected) if expected else ():
            other = {setting: value}
            if changed(rule, **other) and not any(_misses(steps, work, **other)):
                own = getattr(rule, setting)
                return f"its shared {name!r} fits {setting}={value!r} in place of {own!r}"
        source = "sums over the whole model give" * bool(program_for(rule, work).totals)
        return (
            f"its shared {name!r} became {found:.3g}, "
            f"where {source or 'its formula gives'} {expected:.3g}"
        )
    return None


def _misses(
    steps: list[tuple[Start, Start]], work: str, **settings: float
) -> Iterator[tuple[str, float, float]]:
    for (rule, lr, updates, numbers, in_half), after in steps:
        rule = rule.replace(**settings) if settings else rule
        expected = advanced(program_for(rule, work), rule, lr, updates, numbers)
        for name in (name for name in expected if name in after.numbers):
            found, (value, error, _) = after.numbers[name].value, expected[name]
            if abs(found - value) > error + (_HALF_SLACK if in_half else _SLACK) * abs(value):
                yield name, found, value


def _scaled(rule: Rule, factor: float) -> Iterator[tuple[str, float]]:
    """Each number of the rule, if that were the cause of a slot that is off by this factor."""
    for name in rule._settings():
        if name != "lr" and isinstance(own := getattr(rule, name), float) and own:
            yield name, float(f"{own * factor:.3g}")
