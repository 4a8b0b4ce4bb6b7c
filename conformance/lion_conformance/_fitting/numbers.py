"""The best numbers for one choice of switches: coarse grids, then damped least squares."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from lion_core import SGD, Adagrad, Lion
from lion_core._clip import kind_and_limit

from .model import Model

#: Numbers between 0 and 1. They are searched by their logit, and all others by their logarithm.
RATES = ("beta1", "beta2", "alpha", "momentum", "dampening", "caution_factor")

#: A loss that is float64's own rounding.
EXACT = 1e-13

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
_LR_FACTORS = np.logspace(-1, 1, 9)

_NUDGE = 1e-6  # For derivatives, on the scale of the search.
_LONGEST_STRIDE = 3.0
_DAMPINGS = np.array([1e-13, 1e-7, 1e-4, 1e-2, 1.0, 30.0])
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


def solve(start: Point, rounds: int) -> Point:
    """Alternate the grids and the descent, for as long as that helps."""
    names = free_names(start.model)
    best = start
    for _ in range(rounds):
        before = best.loss
        for name in names:
            best = scan(best, name)
        best = descend(best, names)
        if best.loss <= EXACT or best.loss > 0.9 * before:
            break
    return best


def scan(start: Point, name: str) -> Point:
    """The best of one number's grid, or the point itself."""
    if name == "dampening" and isinstance(start.model.rule, SGD) and not start.numbers["momentum"]:
        return start.at(dampening=0.0)
    grid = _grid(start, name)
    losses = start.model.losses({**start.numbers, name: grid})
    best = int(np.argmin(losses))
    if losses[best] >= start.loss:
        return start
    return Point(start.model, {**start.numbers, name: float(grid[best])}, float(losses[best]))


def _grid(start: Point, name: str) -> np.ndarray:
    rule, sample = start.model.rule, start.model.sample
    if name == "lr":
        return start.numbers["lr"] * _LR_FACTORS
    if name == "clip_limit" and rule.clip:
        sizes = {
            "value": np.abs(sample.grads),
            "norm": sample.tensor_norms,
            "global_norm": sample.global_norms,
        }[kind_and_limit(rule.clip)[0]]
        limits = np.quantile(sizes, [0, 0.1, 0.3, 0.5, 0.7, 0.8, 0.9, 0.97, 0.995])
        return np.maximum([*limits, limits[0] / 3, limits[0] / 10], 1e-30)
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
        errors = np.broadcast_to(errors, (len(errors), len(nudged), errors.shape[-1]))
        errors = errors.swapaxes(0, 1).reshape(len(nudged), -1)
        tried = _decode(names, place + _strides((errors[1:] - errors[0]) / _NUDGE, errors[0]))
        losses = best.model.losses(best.numbers | tried)
        at, before = int(np.argmin(losses)), best.loss
        if losses[at] < before:
            numbers = best.numbers | {name: float(values[at]) for name, values in tried.items()}
            best = Point(best.model, numbers, float(losses[at]))
        if best.loss > _PROGRESS * before:
            break
    return best


def _strides(slopes: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """One step for each damping. `slopes` has a row for each number."""
    sizes = np.linalg.norm(slopes, axis=1)
    sizes[sizes == 0] = 1
    scaled = slopes / sizes[:, None]
    damped = scaled @ scaled.T + _DAMPINGS[:, None, None] * np.eye(len(sizes))
    strides = -(np.linalg.inv(damped) @ (scaled @ errors)) / sizes
    return np.clip(strides, -_LONGEST_STRIDE, _LONGEST_STRIDE)


def _encode(name: str, value: float) -> float:
    return float(np.log(value / max(1 - value, 1e-7) if name in RATES else value))


def _decode(names: list[str], places: np.ndarray) -> dict[str, np.ndarray]:
    """Within what a rule accepts: a rate stays below 1 in float32."""
    values = np.exp(np.clip(places, -80, 60)).T
    return {
        name: np.minimum(x / (1 + x), 1 - 1e-7) if name in RATES else x
        for name, x in zip(names, values, strict=True)
    }
