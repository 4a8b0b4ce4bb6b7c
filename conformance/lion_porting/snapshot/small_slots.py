"""Moving a slot that lacks some of its parameter's axes to another layout."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from lion_core._define.slot import Axes
from lion_core._frontend import slot_shape


class Source(NamedTuple):
    """A slot with these axes, of a tensor with this shape."""

    slot: np.ndarray
    axes: Axes
    shape: tuple[int, ...]


def arranged(
    axes: Axes, arrange: Callable[..., np.ndarray], sources: Sequence[Source]
) -> np.ndarray | None:
    """The target's slot, from the sources'. None if no slot with these axes can hold the result."""
    first = sources[0].slot
    if not axes:
        same = all(np.array_equal(x.slot, first, equal_nan=True) for x in sources)
        return first if same else None
    spread = (
        np.broadcast_to(slot.reshape(slot_shape(own, shape, keepdims=True)), shape)
        for slot, own, shape in sources
    )
    full = np.asarray(arrange(*spread))
    if not full.size:  # No element says where a number goes.
        return first if first.shape == slot_shape(axes, full.shape) else None
    corner = full[tuple(map(slice, slot_shape(axes, full.shape, keepdims=True)))]
    if not np.array_equal(np.broadcast_to(corner, full.shape), full, equal_nan=True):
        return None
    return np.reshape(corner, slot_shape(axes, full.shape))


def lands_on(axes: Axes, arrange: Callable[..., np.ndarray], source: Source) -> bool:
    """Whether each place of the source becomes one of a slot with these axes, whatever it holds."""
    places = np.arange(math.prod(source.slot.shape), dtype=np.float64).reshape(source.slot.shape)
    moved = arranged(axes, arrange, [source._replace(slot=places)])
    return moved is not None and moved.size == places.size
