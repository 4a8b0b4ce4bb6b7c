"""What a rule remembers of each tensor, and in which shape."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np

#: The parameter's axes that a slot has, or None for all of them.
Axes = tuple[int, ...] | None
#: What a slot of `first_weights` holds until its tensor's first step. float16 has infinity for it.
UNSET = 2.0**127


@dataclass(frozen=True)
class Slot:
    """An array that a rule keeps for each tensor, from step to step.

    Args:
        initial: Its value before the first step. For a setting's value, make `slots` a property.
        axes: Its shape, as the axes of the parameter that it has: all by default, `()` for one
            scalar, `(0,)` for a number for each row. An axis that a tensor lacks is left out.
            `update` sees it repeated along the other axes. Such a slot is always real, and is
            stored in the working precision whatever `slot_dtype` says.
        twin: The slot that takes its values where a port transposes, as for rows and columns.
        second_moment: float16 would round it to 0, as it would a mean of squares.
            `slot_dtype="float16"` then keeps it in float32.
        shared: It is one scalar for the whole model. Its new value may come from settings,
            `s.step`, reductions with `over="model"` and other shared slots. Each group of a torch
            optimizer, and each part of a `Partition`, computes it with its own settings.
        first_weights: It holds the weights as they were before the tensor's first step, in their
            own dtype whatever `slot_dtype` says. `update` only reads it.
    """

    initial: float = 0.0
    _: KW_ONLY
    axes: Axes = None
    twin: str | None = None
    second_moment: bool = False
    shared: bool = False
    first_weights: bool = False

    def __post_init__(self) -> None:
        if self.first_weights:
            if self.shared or self.axes is not None or self.initial not in (0, UNSET):
                raise ValueError("a slot with first_weights takes no initial, axes or shared")
            object.__setattr__(self, "initial", UNSET)
        if self.shared:
            if self.axes:
                raise ValueError(f"a shared slot is one scalar, but got axes={self.axes!r}")
            object.__setattr__(self, "axes", ())
        if self.axes is not None:
            if not isinstance(self.axes, tuple | list) or any(
                type(a) is not int for a in self.axes
            ):
                raise TypeError(f"axes must be a tuple of integers or None, got {self.axes!r}")
            if len(set(self.axes)) < len(self.axes):
                raise ValueError(f"axes must not repeat an axis, got {self.axes!r}")
            object.__setattr__(self, "axes", tuple(sorted(self.axes)))


def with_weights(first: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A slot of `first_weights`, as `update` would see it."""
    is_unset = first.size and float(first.flat[0].real) >= UNSET
    return weights.astype(first.dtype) if is_unset else first


def slot_shape(axes: Axes, shape: Sequence[int], keepdims: bool = False) -> tuple[int, ...]:
    """For a parameter of that shape. With `keepdims`, the axes that it lacks have length 1."""
    kept = [axes is None or at in axes or at - len(shape) in axes for at in range(len(shape))]
    return tuple(n if keep else 1 for n, keep in zip(shape, kept, strict=True) if keep or keepdims)
