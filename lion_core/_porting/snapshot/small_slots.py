"""Moving a slot that lacks some of its parameter's axes to another layout."""

from collections.abc import Callable, Sequence

import numpy as np

from ..._define.slot import Axes, slot_shape


def arranged(
    axes: Axes,
    arrange: Callable[..., np.ndarray],
    slots: Sequence[np.ndarray],
    weights: Sequence[np.ndarray],
) -> np.ndarray | None:
    """The target's slot, from the sources'. None if no slot with these axes can hold the result."""
    if not axes:
        same = all(np.array_equal(slot, slots[0], equal_nan=True) for slot in slots)
        return slots[0] if same else None
    spread = (
        np.broadcast_to(slot.reshape(slot_shape(axes, x.shape, keepdims=True)), x.shape)
        for slot, x in zip(slots, weights, strict=True)
    )
    full = np.asarray(arrange(*spread))
    if not full.size:  # No element says where a number goes.
        return slots[0] if slots[0].shape == slot_shape(axes, full.shape) else None
    corner = full[tuple(map(slice, slot_shape(axes, full.shape, keepdims=True)))]
    if not np.array_equal(np.broadcast_to(corner, full.shape), full, equal_nan=True):
        return None
    return np.reshape(corner, slot_shape(axes, full.shape))
