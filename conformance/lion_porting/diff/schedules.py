"""How one run's lr over a few steps relates to the other's."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from .report import SIDES

#: The lr is followed for this many steps, and a shift is looked for this far.
STEPS, FARTHEST = 4, 16
#: A relation counts if it leaves no more than this share of the difference.
_LEFT = 0.02


def relation(
    side: int, lrs: Mapping[int, float], other: Callable[[int], float | None]
) -> tuple[str, dict[int, float]] | None:
    """A shift or a factor in words, and the side's lrs by it. `other` has the other's, by step."""

    def shifted(by: int) -> dict[int, float]:
        around = range(min(lrs) - 1, max(lrs) + 1)
        return {step: lr for step in around if (lr := other(step + by)) is not None}

    def error(guess: Mapping[int, float]) -> float:
        apart = [guess[step] - lr for step, lr in lrs.items() if step in guess]
        return float(np.max(np.abs(apart))) if len(apart) >= STEPS - 1 else np.inf

    def guesses() -> Iterator[tuple[str, dict[int, float]]]:
        who, whom = SIDES[side], SIDES[1 - side]
        if top := max(same.keys() & lrs.keys(), key=lambda step: abs(same[step]), default=None):
            factor = lrs[top] / same[top] if same[top] else 0
            words = f"{who}'s lr is {factor:.4g} times {whom}'s in steps {min(lrs)} to {max(lrs)}"
            yield words, {step: factor * lr for step, lr in same.items()}
        for by in range(1, FARTHEST + 1):
            steps = f"{by} step{'s' * (by > 1)}"
            yield f"{who}'s schedule is {steps} ahead of {whom}'s", shifted(by)
            yield f"{who}'s schedule is {steps} behind {whom}'s", shifted(-by)

    if not lrs or not 0 < (apart := error(same := shifted(0))) < np.inf:
        return None
    best = min(guesses(), key=lambda guess: error(guess[1]))
    return best if error(best[1]) <= _LEFT * apart else None
