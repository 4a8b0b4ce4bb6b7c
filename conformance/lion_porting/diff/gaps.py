"""How far apart two tensors, or two sets of them, are."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import ml_dtypes
import numpy as np

from lion_conformance._common.arrays import same, wide
from lion_core._ir.dtypes import real, to_numpy

Arrays = Mapping[str, np.ndarray]

#: No relative gap is larger: it is that of `x` and `-x`. A NaN on one side alone counts as this.
FARTHEST = 2.0
#: A tensor is measured against at least this share of the size of all of them. The gradient of a
#: bias in front of a batch norm is nothing but rounding error, and so differs entirely.
_FLOOR = 1e-2
_SAFE_SQUARES = 1e-200


class Gap(NamedTuple):
    """Root mean squares, over the elements that are finite on both sides.

    Attributes:
        apart: Of the difference. Infinite if the two differ in an element that is not finite.
        size: Of the larger tensor.
    """

    apart: float
    size: float
    elements: int

    def relative(self, floor: float = 0.0) -> float:
        size = max(self.size, floor)
        return min(self.apart / size, FARTHEST) if size else FARTHEST * bool(self.apart)


def gap(a: np.ndarray, b: np.ndarray) -> Gap:
    a, b = wide(a), wide(b)
    if a.size != b.size:  # One is complex.
        return Gap(np.inf, 0.0, a.size)
    finite, odd = np.isfinite(a) & np.isfinite(b), False
    if not finite.all():
        odd = not same(a[~finite], b[~finite]).all()
        a, b = a[finite], b[finite]
    with np.errstate(over="ignore"):
        return Gap(np.inf if odd else rms(a - b), max(rms(a), rms(b)), a.size)


def rms(x: np.ndarray) -> float:
    """Of flat float64 numbers. They are scaled if their squares overflow or underflow."""
    with np.errstate(all="ignore"):
        if _SAFE_SQUARES < (squares := float(x @ x)) < np.inf:
            return math.sqrt(squares / x.size)
    top = float(np.max(np.abs(x), initial=0))
    return top * float(np.sqrt(np.mean(np.square(x / top)))) if 0 < top < np.inf else top


class Gaps:
    """The gaps of the tensors that two sets share."""

    def __init__(self, a: Arrays, b: Arrays) -> None:
        self.each = {name: gap(a[name], b[name]) for name in a if name in b}
        total = sum(found.elements for found in self.each.values())
        shares = np.sqrt([found.elements / max(total, 1) for found in self.each.values()])
        apart = [found.apart for found in self.each.values()]
        sizes = [found.size for found in self.each.values()]
        with np.errstate(all="ignore"):
            norms = (np.hypot.reduce(x * shares, initial=0.0) for x in (apart, sizes))
            distance, size = (math.inf if np.isnan(x) else float(x) for x in norms)
        self.overall = Gap(distance, size, total)

    def relative(self, size: float = 0.0) -> dict[str, float]:
        """`size` stands for that of all tensors, if it is the larger."""
        floor = _FLOOR * max(size, self.overall.size)
        return {name: found.relative(floor) for name, found in self.each.items()}

    def significant(self, size: float = 0.0) -> list[str]:
        """The tensors that are large enough to be measured against themselves."""
        floor = _FLOOR * max(size, self.overall.size)
        return [name for name, found in self.each.items() if found.size > floor]


def epsilon(*arrays: np.ndarray) -> float:
    """The relative spacing of the coarsest dtype."""
    return max(float(ml_dtypes.finfo(to_numpy(real(x.dtype.name))).eps) for x in arrays)


def worst(gaps: Mapping[str, float]) -> str:
    return max(gaps, key=gaps.__getitem__)


def percent(relative: float) -> str:
    return f"{100 * relative:.3g}%" if relative >= 1e-3 else f"{relative:.1e} of their size"
