"""Layouts: split the axes, permute them, flip some, and join them again.

That covers a dense layer's transpose, a convolution's axes, attention heads, and the layer after a
flatten, whose inputs run over (channel, row, column) in one model and (row, column, channel) in
the other.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations, islice, permutations

import numpy as np

from .values import all_equal, equal_in, may_flip

Shape = tuple[int, ...]
#: The length and the stride in the source of each of the target's axes, innermost first.
_Walk = tuple[tuple[int, int], ...]

_MAX_RANK = 6
_MAX_WALKS = 2000  # Only a tensor with few distinct values gets near this.
_MAX_LISTED = 4
_SAMPLE = 64


@dataclass(frozen=True)
class Layout:
    """`array.reshape(split).transpose(axes)`, with the axes `flipped` reversed, in `shape`."""

    source_shape: Shape
    split: Shape
    axes: Shape
    shape: Shape
    flipped: Shape = ()

    def __call__(self, array: np.ndarray) -> np.ndarray:
        return self.moved(array).reshape(self.shape)

    def moved(self, array: np.ndarray) -> np.ndarray:
        """Before the last reshape, which may have to copy."""
        moved = array.reshape(self.split).transpose(self.axes)
        return np.flip(moved, self.flipped) if self.flipped else moved

    @property
    def keeps_order(self) -> bool:
        return self.axes == tuple(sorted(self.axes)) and not self.flipped

    def __str__(self) -> str:
        """As code for an explicit mapping."""
        moved = tuple(self.split[axis] for axis in self.axes)
        steps = ("::-1" if axis in self.flipped else ":" for axis in range(len(moved)))
        calls = [
            f".reshape({self.split})" * (self.split != self.source_shape),
            f".transpose({self.axes})" * (self.axes != tuple(sorted(self.axes))),
            f"[{', '.join(steps)}]" * bool(self.flipped),
            f".reshape({self.shape})" * (moved != self.shape),
        ]
        return f"lambda w: w{''.join(calls)}"


def unchanged(shape: Shape) -> Layout:
    return Layout(shape, shape, tuple(range(len(shape))), shape)


def by_shape(source: Shape, target: Shape) -> list[Layout]:
    """The orders of whole axes that give the target's shape, where axes of length 1 are free."""
    split, wanted = (tuple(n for n in shape if n != 1) for shape in (source, target))
    if sorted(split) != sorted(wanted) or len(split) > _MAX_RANK:
        return []
    orders = [
        axes for axes in permutations(range(len(split))) if tuple(split[a] for a in axes) == wanted
    ]
    return [Layout(source, split, axes, target) for axes in orders[: None if all(split) else 1]]


def by_values(source: np.ndarray, target: np.ndarray, dtype: str) -> list[Layout]:
    """The layouts that turn the source into the target, compared in `dtype`.

    Axes are flipped or split only if no order of whole axes will do.
    """

    def fits(layout: Layout) -> bool:
        moved = layout.moved(source)
        return all_equal(dtype, moved, target.reshape(moved.shape))

    orders = by_shape(source.shape, target.shape)
    flipped = (x for order in orders if may_flip(source.shape) for x in _flips(order))
    if whole := list(filter(fits, orders)) or list(filter(fits, flipped)):
        return whole
    walks = _walks(source.reshape(-1), target.reshape(-1), dtype)
    layouts = (_layout(walk, source.shape, target.shape) for walk in walks)
    return list(islice(filter(fits, layouts), _MAX_LISTED))


def _flips(layout: Layout) -> Iterator[Layout]:
    axes = range(len(layout.axes))
    return (replace(layout, flipped=x) for n in axes for x in combinations(axes, n + 1))


def _walks(source: np.ndarray, target: np.ndarray, dtype: str) -> Iterator[_Walk]:
    """The walks over the flat source that agree with samples of the flat target.

    A walk grows by one prime factor of the size at a time. Its next stride is where the source
    holds the target's first element beyond the walk so far. A layout maps the last element to the
    last, so each sample is also compared counting from the end: a first row of zeros does no harm.
    """
    size = source.size
    if size < 2:
        return
    divisors = _divisors(size)
    primes = [d for at, d in enumerate(divisors[1:], 1) if all(d % e for e in divisors[1:at])]

    def agree(read: np.ndarray, written: np.ndarray) -> np.ndarray:
        forwards = equal_in(dtype, source[read], target[written])
        return forwards & equal_in(dtype, source[-1 - read], target[-1 - written])

    seen: set[_Walk] = set()
    pending: list[_Walk] = [()]
    strides = np.array(divisors[:-1])
    while pending and len(seen) < _MAX_WALKS:
        walk = pending.pop()
        covered = math.prod(length for length, _ in walk)
        if covered == size:
            yield walk
            continue
        for stride in strides[agree(strides, np.array([covered]))].tolist():
            for prime in primes:
                longer = _extended(walk, prime, stride, size)
                if longer and longer not in seen and agree(*_sample(longer)).all():
                    seen.add(longer)
                    pending.append(longer)


def _extended(walk: _Walk, length: int, stride: int, size: int) -> _Walk | None:
    """The walk with one more axis, or None if that overlaps another or leaves the tensor."""
    apart = all(s % (stride * length) == 0 or stride % (s * n) == 0 for n, s in walk)
    if size % (stride * length) or not apart:
        return None
    if walk and math.prod(walk[-1]) == stride:
        return (*walk[:-1], (walk[-1][0] * length, walk[-1][1]))
    return (*walk, (length, stride))


def _sample(walk: _Walk) -> tuple[np.ndarray, np.ndarray]:
    """Some positions in the source, and where the walk puts them."""
    lengths = [length for length, _ in walk]
    written = np.linspace(0, math.prod(lengths) - 1, _SAMPLE).astype(np.int64)
    indices = np.stack(np.unravel_index(written, lengths, order="F"), axis=1)
    return indices @ np.array([stride for _, stride in walk]), written


def _layout(walk: _Walk, source: Shape, target: Shape) -> Layout:
    in_source = sorted(walk, key=lambda axis: -axis[1])
    axes = tuple(in_source.index(axis) for axis in reversed(walk))
    return Layout(source, tuple(length for length, _ in in_source), axes, target)


def _divisors(n: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(n) + 1) if n % d == 0]
    return sorted({*small, *(n // d for d in small)})
