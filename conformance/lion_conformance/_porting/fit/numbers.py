"""The best numbers for one choice of switches: coarse grids, then damped least squares."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from lion_core import SGD, Adagrad, Lion

from .model import Model

#: Numbers between 0 and 1. They are searched by their logit, and all others by their logarithm.
RATES = ("beta1", "beta2", "alpha", "momentum", "dampening", "caution_factor")

#: A loss that is float64's own rounding.
EXACT = 2e-13

_RATE_GRID = [0, 0.01, 0.2, 0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.999, 0.9999]
_GRIDS = {
    **dict.fromkeys(RATES, _RATE_GRID),
    "weight_decay": [0, *np.logspace(-8, 2, 11)],
    "eps": [0, *np.logspace(-18, 0, 13)],
    "eps_root": [0, *np.logspace(-24, 0, 9)],
    "initial_accumulator_value": [0, *np.logspace(-12, 1.5, 10)],
    "lr_decay": [0, 1e-6, 1e-4, 1e-2, 1],
    "clip_eps": [0, 1e-9, 1e-6, 1e-3],
}
_SMALL_TERMS = frozenset(_GRIDS).difference(RATES)
_FACTORS = np.logspace(-1, 1, 8)  # For the numbers that have no natural scale.

_NUDGE = 1e-6  # For derivatives, on the scale of the search.
_LONGEST_STRIDE = 3.0
_DAMPINGS = np.array([1e-14, 1e-8, 1e-4, 1e-2, 1.0, 30.0])
_LINEAR = 3  # The first dampings, whose strides are also tried on a linear scale.
_OVERSHOOTS = (1.3, 2.5)
_WALKS = 8
_ITERATIONS = 40
_PROGRESS = 0.98  # An iteration that leaves more of the loss is the last.


class Point(NamedTuple):
    """A formula with its numbers, and their loss."""

    model: Model
    numbers: dict[str, float]
    loss: float

    def at(self, **changes: float) -> "Point":
        return point(self.model, self.numbers | changes)


def point(model: Model, numbers: dict[str, float]) -> Point:
    return Point(model, numbers, float(model.losses(numbers)[0]))


def free_names(model: Model) -> list[str]:
    """The numbers to search for: all that the formula reads, less those that only come in sums."""
    rule, sample = model.rule, model.sample
    in_root = getattr(rule, "eps_in_root", False)
    held = {
        "lr": sample.varying_lr or not np.isnan(sample.lrs).any(),
        "clip_eps": rule.clip is None or rule.clip.value is not None,
        "eps_root": in_root,
        "eps": in_root and isinstance(rule, Adagrad),
        "caution_factor": isinstance(rule, Lion) and not rule.caution,
        "caution_floor": True,
        "reference_lr": True,
    }
    return [name for name in rule._hypers if not held.get(name)]


def solve(start: Point, rounds: int, rates_first: bool = False) -> Point:
    """Alternate the grids and the descent, for as long as that helps."""
    names = sorted(free_names(start.model), key=lambda name: (name in RATES) != rates_first)
    best = start
    for turn in range(rounds):
        before = best.loss
        for name in names:
            # A second eps would stand in for a first one that has not been found yet.
            if turn or name != "eps_root":
                best = scan(best, name)
        if isinstance(best.model.rule, Lion):
            best = _walk_valley(best)
        best = descend(best, names)
        if turn and best.loss > EXACT:
            best = min(best, descend(_woken(best, names), names), key=lambda x: x.loss)
        if best.loss <= EXACT or (turn and best.loss > 0.9 * before):
            break
    return best


def scan(start: Point, name: str) -> Point:
    """The best of one number's grid, or the point itself."""
    if name == "dampening" and isinstance(start.model.rule, SGD) and not start.numbers["momentum"]:
        return start.at(dampening=0.0)
    return best_of(start, {name: _grid(start, name)})


def best_of(start: Point, grids: dict[str, np.ndarray]) -> Point:
    """The best of some changes to a point, or the point itself."""
    losses = start.model.losses(start.numbers | grids)
    best = int(np.argmin(losses))
    if losses[best] >= start.loss:
        return start
    changes = {name: float(grid[best]) for name, grid in grids.items()}
    return Point(start.model, start.numbers | changes, float(losses[best]))


def _woken(start: Point, names: list[str]) -> Point:
    """With each small term as large as it can be unnoticed: at 0, a descent cannot move it."""
    numbers = dict(start.numbers)
    for name in _SMALL_TERMS.intersection(names):
        grid = _grid(start, name)
        harmless = grid[start.model.losses({**start.numbers, name: grid}) <= 1.1 * start.loss]
        numbers[name] = float(np.max(harmless, initial=numbers[name]))
    return point(start.model, numbers)


def _walk_valley(start: Point) -> Point:
    """Lion's betas without derivatives, since caution makes every wrong sign a step in the loss.

    The signs depend mostly on `b1/(1-b1) * (1-b2)`, so move along its level lines, and across.
    """
    shifts = np.outer([-1, 1], np.logspace(-4, 0.3, 12)).reshape(-1, 1)
    best = start
    for _ in range(_WALKS if getattr(start.model.rule, "caution", False) else 1):
        before = best.loss
        first, second = (_encode(x, max(best.numbers[x], 1e-3)) for x in ("beta1", "beta2"))
        beta2 = _decode(["beta2"], second + shifts)["beta2"]
        gain = np.log(max(1 - best.numbers["beta2"], 1e-7) / (1 - beta2))
        best = best_of(best, {"beta2": beta2, **_decode(["beta1"], first + gain[:, None])})
        first = _encode("beta1", max(best.numbers["beta1"], 1e-3))
        best = best_of(best, _decode(["beta1"], first + shifts))
        if best.loss == before:
            break
    return best


def _grid(start: Point, name: str) -> np.ndarray:
    if name in ("lr", "clip_limit"):
        return start.numbers[name] * _FACTORS
    return np.array(_GRIDS[name], float)


def descend(start: Point, names: Collection[str]) -> Point:
    """Levenberg-Marquardt on the numbers that are not 0, with all dampings tried in one batch."""
    names = [name for name in names if start.numbers[name] > 0]
    best = start
    for _ in range(_ITERATIONS if names else 0):
        if best.loss <= EXACT:
            break
        place = np.array([_encode(name, best.numbers[name]) for name in names])
        nudged = place + _NUDGE * np.eye(len(names) + 1, len(names), -1)
        errors = best.model.errors(best.numbers | _decode(names, nudged))
        errors = errors.swapaxes(0, 1).reshape(len(nudged), -1)
        tried = _decode(names, place + _strides((errors[1:] - errors[0]) / _NUDGE, errors[0]))
        before, best = best.loss, best_of(best, tried)
        if best.loss > _PROGRESS * before:
            break
    return best


def _strides(slopes: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Steps for each damping. `slopes` has a row for each number."""
    sizes = np.linalg.norm(slopes, axis=1)
    sizes[sizes == 0] = 1
    scaled = slopes / sizes[:, None]
    damped = scaled @ scaled.T + _DAMPINGS[:, None, None] * np.eye(len(sizes))
    strides = -(np.linalg.inv(damped) @ (scaled @ errors)) / sizes
    # Where numbers act through their sum, the valley is straight without the logarithm.
    linear = np.log(np.maximum(1 + strides[:_LINEAR], np.exp(-_LONGEST_STRIDE)))
    # A full stride ends exactly at the tie of a wrong sign, and the sign turns only beyond it.
    beyond = np.outer(_OVERSHOOTS, strides[1])
    plain = np.clip([*strides[1:], *beyond], -_LONGEST_STRIDE, _LONGEST_STRIDE)
    return np.concatenate([linear, plain])


def _encode(name: str, value: float) -> float:
    return float(np.log(value / max(1 - value, 1e-7) if name in RATES else value))


def _decode(names: list[str], places: np.ndarray) -> dict[str, np.ndarray]:
    """Within what a rule accepts: a rate stays below 1 in float32."""
    values = np.exp(np.clip(places, -80, 60)).T
    return {
        name: np.minimum(x / (1 + x), 1 - 1e-7) if name in RATES else x
        for name, x in zip(names, values, strict=True)
    }
