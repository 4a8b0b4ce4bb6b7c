"""The best hyperparameters for one choice of options: coarse grids, then least squares."""

from collections.abc import Collection
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from lion_core import SGD, Lion

from .model import Model

#: A loss that is float64's own rounding.
EXACT = 2e-13
#: The key by which points are ranked.
LOSS = attrgetter("loss")

_FACTORS = np.logspace(-1, 1, 8)  # For the hyperparameters that have no natural scale.

_NUDGE = 1e-6  # For derivatives, on the scale of the search.
_WALKS = 8
_EVALUATIONS = 60
_PROGRESS = 0.04  # An iteration that gains a smaller share of the squared loss is the last.


class Point(NamedTuple):
    """A formula with its hyperparameters, and their loss."""

    model: Model
    hypers: dict[str, float]
    loss: float

    def at(self, **changes: float) -> "Point":
        return point(self.model, self.hypers | changes)


def point(model: Model, hypers: dict[str, float]) -> Point:
    return Point(model, hypers, float(model.losses(hypers)[0]))


def solve(start: Point, rounds: int, rates_first: bool = False) -> Point:
    """Alternate the grids and the descent, for as long as that helps."""
    names = sorted(start.model.free, key=lambda name: (name in start.model.rates) != rates_first)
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
            best = min(best, descend(_woken(best), names), key=LOSS)
        if best.loss <= EXACT or (turn and best.loss > 0.9 * before):
            break
    return best


def scan(start: Point, name: str) -> Point:
    """The best of one hyperparameter's grid, or the point itself."""
    if name == "dampening" and isinstance(start.model.rule, SGD) and not start.hypers["momentum"]:
        return start.at(dampening=0.0)
    about = start.model.scales.get(name)
    return best_of(start, {name: about.grid if about else start.hypers[name] * _FACTORS})


def best_of(start: Point, grids: dict[str, np.ndarray]) -> Point:
    """The best of some changes to a point, or the point itself."""
    losses = start.model.losses(start.hypers | grids)
    best = int(np.argmin(losses))
    if losses[best] >= start.loss:
        return start
    changes = {name: float(grid[best]) for name, grid in grids.items()}
    return Point(start.model, start.hypers | changes, float(losses[best]))


def _woken(start: Point) -> Point:
    """With each small term as large as it can be unnoticed: at 0, a descent cannot move it."""
    hypers = dict(start.hypers)
    for name, (grid, _, small) in start.model.scales.items():
        if small:
            harmless = grid[start.model.losses({**start.hypers, name: grid}) <= 1.1 * start.loss]
            hypers[name] = float(np.max(harmless, initial=hypers[name]))
    return point(start.model, hypers)


def _walk_valley(start: Point) -> Point:
    """Lion's betas without derivatives, since caution makes every wrong sign a step in the loss.

    The signs depend mostly on `b1/(1-b1) * (1-b2)`, so move along its level lines, and across.
    """
    shifts = np.outer([-1, 1], np.logspace(-4, 0.3, 12)).ravel()
    best = start
    for _ in range(_WALKS if getattr(start.model.rule, "caution", False) else 1):
        before = best.loss
        first, second = (_encode(max(best.hypers[x], 1e-3), True) for x in ("beta1", "beta2"))
        beta2 = _decode(second + shifts, True)
        gain = np.log(max(1 - best.hypers["beta2"], 1e-7) / (1 - beta2))
        best = best_of(best, {"beta2": beta2, "beta1": _decode(first + gain, True)})
        first = _encode(max(best.hypers["beta1"], 1e-3), True)
        best = best_of(best, {"beta1": _decode(first + shifts, True)})
        if best.loss == before:
            break
    return best


def descend(start: Point, names: Collection[str]) -> Point:
    """Least squares over those of the hyperparameters that are above 0."""
    from scipy.optimize import least_squares  # It takes longer to import than most commands run.

    names = [name for name in names if start.hypers[name] > 0]
    if not names or start.loss <= EXACT:
        return start
    rates = np.array([name in start.model.rates for name in names])
    origin = _encode(np.array([start.hypers[name] for name in names]), rates)

    def decoded(shifts: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(names, _decode(origin + shifts, rates).T, strict=True))

    def errors(shifts: np.ndarray) -> np.ndarray:
        found = start.model.errors(start.hypers | decoded(shifts))
        return found.swapaxes(0, 1).reshape(len(shifts), -1)

    def slopes(shift: np.ndarray) -> np.ndarray:
        """From one batch, which costs little more than one point."""
        nudged = errors(shift + _NUDGE * np.eye(len(names) + 1, len(names), -1))
        return (nudged[1:] - nudged[0]).T / _NUDGE

    found = least_squares(
        lambda shift: errors(shift[None])[0],
        np.zeros(len(names)),
        slopes,
        ftol=_PROGRESS,
        xtol=1e-15,
        gtol=1e-15,
        method="lm",
        x_scale=1.0,
        max_nfev=_EVALUATIONS,
    )
    return best_of(start, decoded(found.x[None]))


def _encode(values: Any, rates: Any) -> np.ndarray:
    return np.log(values / np.where(rates, np.maximum(1 - values, 1e-7), 1))


def _decode(places: np.ndarray, rates: Any) -> np.ndarray:
    """Within what a rule accepts: a rate stays below 1 in float32."""
    x = np.exp(np.clip(places, -80, 60))
    return np.where(rates, np.minimum(x / (1 + x), 1 - 1e-7), x)
