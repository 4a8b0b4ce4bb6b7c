"""How far apart two tensors, or two sets of them, are."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache, partial
from typing import NamedTuple

import ml_dtypes
import numpy as np

from lion_conformance._common.arrays import flat_norm, same, wide
from lion_core._util.dtypes import real, to_numpy
from lion_core._util.lazy import Lazy
from lion_core._util.tiles import tiles

Arrays = Mapping[str, np.ndarray]

#: No relative gap is larger: it is that of `x` and `-x`. A NaN on one side alone counts as this.
FARTHEST = 2.0
#: A tensor is measured against at least this share of the size of all of them. The gradient of a
#: bias in front of a batch norm is nothing but rounding error, and so differs entirely.
FLOOR = 1e-2
FLOAT32 = float(np.finfo(np.float32).eps)


class Gap(NamedTuple):
    """Root mean squares, over the elements that are finite on both sides.

    Attributes:
        apart: Of the difference. Infinite if the two differ in an element that is not finite.
        size: Of the larger tensor.
        product: The inner product of the two. `square` is that of the first with itself.
    """

    apart: float
    size: float
    elements: int
    product: float = 0.0
    square: float = 0.0

    @property
    def factor(self) -> float:
        """The multiple of the first tensor that is nearest to the second."""
        return self.product / self.square if self.square else math.nan

    def relative(self, floor: float = 0.0) -> float:
        size = max(self.size, floor)
        return min(self.apart / size, FARTHEST) if size else FARTHEST * bool(self.apart)


def gap(a: np.ndarray, b: np.ndarray, known_only: bool = False) -> Gap:
    """Of arrays of one shape, piece by piece. Under `known_only`, NaN stands for not known."""
    if (a.dtype.kind == "c") != (b.dtype.kind == "c"):
        return Gap(np.inf, 0.0, a.size)
    parts = tiles(a.shape, square=a.strides != b.strides)
    return _joined([_flat_gap(wide(a[tile]), wide(b[tile]), known_only) for tile in parts])


def _flat_gap(a: np.ndarray, b: np.ndarray, known_only: bool) -> Gap:
    norms, odd = (flat_norm(a), flat_norm(b)), False
    if not math.isfinite(sum(norms)):
        finite = np.isfinite(a) & np.isfinite(b)
        odd = not known_only and not same(a[~finite], b[~finite]).all()
        a, b = a[finite], b[finite]
        norms = flat_norm(a), flat_norm(b)
    with np.errstate(all="ignore"):
        apart, root = math.inf if odd else flat_norm(a - b), math.sqrt(a.size or 1)
        return Gap(apart / root, max(norms) / root, a.size, float(a @ b), norms[0] * norms[0])


def _joined(gaps: Collection[Gap]) -> Gap:
    total = sum(x.elements for x in gaps)
    shares = [(x, math.sqrt(x.elements / total) if x.elements else 1) for x in gaps]
    apart, size = (math.hypot(*(x[at] * share for x, share in shares)) for at in (0, 1))
    return Gap(apart, size, total, sum(x.product for x in gaps), sum(x.square for x in gaps))


def mapped(arrays: Arrays, change: Callable[[str, np.ndarray], np.ndarray]) -> Arrays:
    """Each array is changed when it is asked for."""
    return Lazy({name: partial(lambda x: change(x, arrays[x]), name) for name in arrays})


def only(arrays: Arrays, names: Iterable[str]) -> Arrays:
    return Lazy({name: partial(arrays.__getitem__, name) for name in names if name in arrays})


class Gaps:
    """The gaps of the tensors that two sets share.

    Attributes:
        epsilon: That of their coarsest dtype.
    """

    def __init__(self, a: Arrays, b: Arrays, known_only: bool = False) -> None:
        self.each, self.epsilon = dict[str, Gap](), 0.0
        for name in filter(b.__contains__, a):
            self.each[name] = gap(ours := a[name], theirs := b[name], known_only)
            self.epsilon = max(self.epsilon, epsilon(ours, theirs))
        self.overall = _joined(self.each.values())

    def relative(self, size: float = 0.0) -> dict[str, float]:
        """`size` stands for that of all tensors, if it is the larger."""
        floor = FLOOR * max(size, self.overall.size)
        return {name: found.relative(floor) for name, found in self.each.items()}

    def significant(self, size: float = 0.0) -> list[str]:
        """The tensors that are large enough to be measured against themselves."""
        floor = FLOOR * max(size, self.overall.size)
        return [name for name, found in self.each.items() if found.size > floor]


def epsilon(*arrays: np.ndarray) -> float:
    """The relative spacing of the coarsest dtype."""
    return max((_epsilon(x.dtype) for x in arrays), default=0.0)


@cache
def _epsilon(dtype: np.dtype) -> float:
    return float(ml_dtypes.finfo(to_numpy(real(dtype.name))).eps)


def worst(gaps: Mapping[str, float]) -> str:
    return max(gaps, key=gaps.__getitem__, default="")


def percent(relative: float) -> str:
    return f"{100 * relative:.3g}%" if relative >= 1e-3 else f"{relative:.1e} of their size"
