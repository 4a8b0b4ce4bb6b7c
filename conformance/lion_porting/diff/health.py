"""What no optimizer's rule excuses: weights that are not finite, and steps lost to rounding."""

import numpy as np

from lion_conformance._common.arrays import wide
from lion_core._util.dtypes import HALF

from ..replay import sample
from .optimizers import Pair
from .pairing import Pairing
from .report import SIDES, Finding

#: A side has lost its steps if it has moved less than this share of the other's way, over enough
#: elements that chance cannot do that.
_KEPT, _ENOUGH = 0.5, 100


class Health:
    def __init__(self, pairing: Pairing) -> None:
        self._pairing = pairing
        self._ways = np.zeros((2, 2))  # By side: the sum of the moves' sizes, and their number.

    def judge(self, pair: Pair) -> Finding | None:
        """Call it for each step in which all else agrees."""
        a, b = pair
        groups = a.before, a.after, self._pairing.as_a(b.before), self._pairing.as_a(b.after)
        for name in filter(groups[3].__contains__, a.after):
            places = sample(a.after[name].size)
            weights = np.array([wide(x[name].flat[places]) for x in groups])
            before, after = weights[::2], weights[1::2]
            if (np.isnan(after) | (np.isinf(after) & np.isfinite(before))).any(1).all():
                summary = f"{name!r} is not finite in both runs"
                return Finding(
                    "nonfinite", a.step.number, name, summary, "Nothing is left to compare."
                )
            with np.errstate(invalid="ignore"):
                moves = np.nan_to_num(np.abs(after - before), posinf=0)
            self._ways += np.stack([moves.sum(1), np.count_nonzero(moves, 1)], 1)
        for side, loaded in enumerate(pair):
            (own, _), (other, count) = self._ways[side], self._ways[1 - side]
            if own >= _KEPT * other or count < _ENOUGH:
                continue
            for name, (rule, _, _) in loaded.step.entries.items():
                dtype = loaded.after[name].dtype.name
                if dtype in HALF and (not rule or (not rule.kahan and rule.rounding == "nearest")):
                    who = SIDES[side]
                    summary = f"{who}'s steps are lost to rounding in {dtype}"
                    message = f"Its weights have moved {own / other:.0%} as far as the other's."
                    return Finding("formula", a.step.number, None, summary, message, who)
        return None
