"""Observed steps against the reference's: two factors, what they leave over, and rounding."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import ml_dtypes
import numpy as np

from lion_core._util.dtypes import HALF, to_numpy

#: An estimate's uncertainty is this many standard errors.
_SIGMAS = 5
#: A step that is within this share of the reference's is never held against a formula.
_SLACK = 0.005
#: Stochastic rounding must be due to move so many weights before their standing still means much.
_DUE_MOVES = 12


class Reading(NamedTuple):
    """One step of some elements, as flat float64 reals.

    Attributes:
        moved: What the run added to the weights.
        update: What the reference adds without weight decay.
        decay: What its weight decay adds to that. If it has none, what a decay of 1 would.
        error: How far another correct implementation may be from the reference.
    """

    before: np.ndarray
    moved: np.ndarray
    update: np.ndarray
    decay: np.ndarray
    error: np.ndarray

    @classmethod
    def joined(cls, readings: Sequence[Self]) -> Self:
        """Without the elements that are not finite, or that rounding leaves wholly open."""
        columns = np.concatenate(readings, axis=1)
        return cls(*columns[:, np.isfinite(columns).all(axis=0)])


class Estimate(NamedTuple):
    """A factor, which lies within `reach` of `value`."""

    value: float
    reach: float

    def differs(self, expected: float, margin: float) -> bool:
        return abs(self.value - expected) > self.reach + margin

    def is_within(self, expected: float, margin: float) -> bool:
        return abs(self.value - expected) + self.reach < margin


def ulp(x: np.ndarray, dtype: str) -> np.ndarray:
    """The gap to the next larger number of that dtype."""
    about = ml_dtypes.finfo(to_numpy(dtype))
    return np.ldexp(float(about.eps), np.frexp(np.maximum(abs(x), float(about.tiny)))[1] - 1)


def factors(
    reading: Reading, dtype: str, is_stochastic: bool, bias: float
) -> tuple[Estimate, Estimate]:
    """The least-squares factors on the update and on the decay.

    Args:
        is_stochastic: Whether 16-bit weights were seen to be rounded without bias.
        bias: The share by which correct arithmetic may scale a whole update.
    """
    before, moved, update, decay, error = reading
    weights = 1 / (error + 1e-4 * np.sqrt(np.mean(update**2)) + 1e-100)
    columns = np.stack([update, decay]) * weights
    sizes = np.linalg.norm(columns, axis=1)
    columns /= np.where(sizes > 0, sizes, 1)[:, None]
    # The ridge leaves a large uncertainty where the columns are alike, or one is 0.
    solver = np.linalg.inv(columns @ columns.T + 1e-12 * np.eye(2))
    values = solver @ columns @ (moved * weights)
    spare = len(moved) - np.count_nonzero(sizes)
    misfit = np.linalg.norm(moved * weights - values @ columns) / max(int(spare), 1) ** 0.5
    random = np.sqrt(np.diag(solver)) * max(1 + (dtype in HALF), _SIGMAS * misfit)

    # Rounding to nearest is alike for weights that are alike, so no sample averages it away.
    influence = solver @ columns * weights
    worst = abs(influence) @ ulp(before, dtype) * (not is_stochastic)
    if dtype not in HALF:  # All that remains for a decay is the rounding of `1 - lr * decay`.
        worst[1] = abs(influence[1]) @ abs(before) * ulp(np.ones(1), dtype)[0] / 2
    worst += bias * sizes[0] * np.array([1, 3 * abs(columns[0] @ columns[1])])
    lr, shrink = (
        Estimate(float(value / size), float(reach / size)) if size else Estimate(0.0, np.inf)
        for value, reach, size in zip(values, random + worst, sizes, strict=True)
    )
    return lr, shrink


def fits(reading: Reading, dtype: str, lr: float, decay: float) -> bool:
    """Whether those two factors explain all but a few stray elements."""
    expected = lr * reading.update + decay * reading.decay
    allowed = reading.error * max(1, abs(lr)) + _SLACK * abs(expected)
    misses = np.count_nonzero(abs(reading.moved - expected) > allowed)
    active = np.count_nonzero(reading.update) or len(expected)
    return bool(misses <= (0.05 * active + 1 if dtype in HALF else 0.01 * active))


def is_stochastic(readings: Sequence[tuple[Reading, str, float]]) -> bool | None:
    """Whether steps far below an ulp move 16-bit weights now and then. None if too few were.

    Each reading comes with its dtype and its factor on the decay.
    """
    due = moves = 0.0
    for reading, dtype, decay in readings:
        share = abs(reading.update + decay * reading.decay) / ulp(reading.before, dtype)
        due += share[share < 0.25].sum()
        moves += np.count_nonzero(reading.moved[share < 0.25])
    return None if due < _DUE_MOVES else bool(moves > due / 4)


def lost_share(reading: Reading, decay: float) -> float:
    """Of the reference's steps, by their size, those that left their weight where it was."""
    sizes = abs(reading.update + decay * reading.decay)
    is_lost = (reading.moved == 0) & (sizes <= reading.error)
    return float(sizes[is_lost].sum() / (sizes.sum() or 1))
