"""From fitted values to the ones that someone wrote: the shortest that fit as well."""

from collections.abc import Iterator

import numpy as np

from .sample import TOLERANCE
from .solving import EXACT, Point, descend

_FLOAT32_GAP = 2.0**-23
_FLOAT32_TRACE = 1e-10  # No fit to numbers that went through float32 has a smaller loss.
_DIGITS = range(1, 9)


def allowance(loss: float) -> float:
    """The largest loss that is as good as the best one, `loss`.

    A fit absorbs much of a small systematic error, such as Keras's mix of float32 and float64
    betas, so the true numbers can have many times the least loss.
    """
    absorbed = 100 if loss > _FLOAT32_TRACE else 5
    return max(1.05 * loss, min(absorbed * loss, TOLERANCE / 10), 5 * EXACT)


def tidy(best: Point, allowed: float) -> tuple[Point, dict[str, float]]:
    """The point with one number after another fixed, and those numbers as they are written.

    The two differ where the optimizer holds a number in float32.
    """
    names = best.model.free
    summed = "eps" in best.model.summed
    if summed:
        best = _split_sum(best)
    for name in reversed(names):
        if name not in ("lr", "clip_limit", "eps") and best.hypers[name]:
            best = _fixed(best, name, 0.0, names, allowed) or best
    if summed or "eps" in names:
        # Unlike a weight decay, an eps that does not show is likelier to be a default than 0.
        others = [] if summed else names
        tried = (
            _fixed(start, "eps", eps, others, allowed)
            for eps in [*_defaults(best, "eps"), 0.0]
            for start in _starts(best, eps)
        )
        usual = next(filter(None, tried), None)
        best, names = usual or best, [name for name in names if name != "eps"]
        names += [] if usual else ["eps"]

    written = dict(best.hypers)
    left = sorted((name for name in names if written[name]), key=lambda x: -_weight(best, x))
    while left:
        name = left.pop(0)
        value = written[name] = best.hypers[name]
        for short in _shorter(best, name):
            if abs(short - value) <= _FLOAT32_GAP * value:
                written[name] = short
                break
            if found := _fixed(best, name, short, left, allowed):
                best, written[name] = found, short
                break
    return best, written


def _fixed(best: Point, name: str, value: float, free: list[str], allowed: float) -> Point | None:
    """The point with one number set, if the free ones can make up for that."""
    if not value and name in best.model.scales and best.model.scales[name].grid[0]:
        return None  # It must be positive.
    moved = best.at(**{name: value})
    if allowed < moved.loss < 1e3 * allowed:
        moved = descend(moved, [other for other in free if other != name])
    return moved if moved.loss <= allowed else None


def _starts(best: Point, eps: float) -> Iterator[Point]:
    """Where every step is clipped, the runs show only the ratio of eps to the clip's limit."""
    yield best
    if eps and best.hypers["eps"] and "clip_limit" in best.model.free:
        yield best.at(clip_limit=best.hypers["clip_limit"] * eps / best.hypers["eps"])


def _weight(best: Point, name: str) -> float:
    """How sharply the runs determine a number."""
    return best.at(**{name: best.hypers[name] * 0.99}).loss


def _defaults(best: Point, name: str) -> list[float]:
    """The libraries' defaults for a number, nearest first."""
    rule = best.model.rule
    found = {type(rule)(like=like)._hypers.get(name, 0.0) for like in [None, *rule.dialects]}
    value = best.hypers[name] or 1e-30
    return sorted((x for x in found if x * value > 0), key=lambda x: abs(np.log(x / value)))


def _shorter(best: Point, name: str) -> Iterator[float]:
    """The defaults, and then the number with more and more digits."""
    yield from _defaults(best, name)
    value = best.hypers[name]
    for digits in _DIGITS:
        if name in best.model.rates and value > 0.5:
            yield round(1 - shortened(1 - value, digits), 12)
        else:
            yield shortened(value, digits)


def shortened(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")


def _split_sum(best: Point) -> Point:
    """Inside Adagrad's root, eps and the accumulator's start only count as their sum."""
    total = best.hypers["initial_accumulator_value"] + best.hypers["eps"]
    start = shortened(total, 3) if total > 1e-5 else 0.0
    if start and not 0 <= total - start < 1e-2 * total:
        start = total
    return best.at(initial_accumulator_value=start, eps=total - start)
