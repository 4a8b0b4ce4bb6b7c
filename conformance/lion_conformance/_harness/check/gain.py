"""How long an optimizer's orthogonal steps are over a whole run, against the reference's.

An iteration in bfloat16 leaves each element uncertain by a sixteenth of the largest, which would
hide a wrong lr. But those errors do not agree in sign, and a wrong lr's do.
"""

import math

import numpy as np

from ..._common.rounding import spacing
from .outcome import Differs

#: The share by which bfloat16 may shift all singular values, and by which it may scatter each.
_SHIFT, _SCATTER = 0.02, 0.1
#: A step counts if it is so many times the spacing of its weights.
_VISIBLE = 1000


class Gain:
    """Each step weighs as much as its matrix has singular values."""

    def __init__(self) -> None:
        self._products, self._values = np.zeros((2, 2)), 0

    def add(
        self, before: np.ndarray, expected: np.ndarray, actual: np.ndarray, like: np.ndarray
    ) -> None:
        """One step of a tensor `like` that, from its weights as flat float64s."""
        steps = np.stack([expected - before, actual - before])
        length, least = (np.linalg.norm(x) for x in (steps[0], spacing(before, like.dtype.name)))
        if np.isfinite(steps).all() and _VISIBLE * least < length < math.inf:
            values = min(like.shape[0], like.size // like.shape[0])
            self._products += values * (steps / length) @ (steps / length).T
            self._values += values

    def check(self) -> None:
        """Noise on either side biases a regression, so the gain lies between the two that exist."""
        (ours, both), (_, theirs) = self._products
        if both <= 0:
            return
        low, high = both / ours, theirs / both
        allowed = _SHIFT + _SCATTER / math.sqrt(self._values)
        if low > 1 + allowed or high < 1 - allowed:
            raise Differs(
                f"all steps together: they are {low if low > 1 else high:.3f} times as long as "
                f"they should be, where rounding explains {allowed:.1%}"
            )
