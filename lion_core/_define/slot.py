"""What a rule remembers of each tensor, and in which shape."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

#: The parameter's axes that a slot has, or None for all of them.
Axes = tuple[int, ...] | None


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
        second_moment: It is a divisor that float16 would round to 0, such as a mean of squares.
            `slot_dtype="float16"` then keeps it in float32.
        shared: It is one scalar for the whole model. Its new value may come from settings,
            `s.step`, reductions with `over="model"` and other shared slots. Each group of a torch
            optimizer, and each part of a `Partition`, computes it with its own settings.
    """

    initial: float = 0.0
    _: KW_ONLY
    axes: Axes = None
    twin: str | None = None
    second_moment: bool = False
    shared: bool = False

    def __post_init__(self) -> None:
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


def slot_shape(axes: Axes, shape: Sequence[int], keepdims: bool = False) -> tuple[int, ...]:
    """For a parameter of that shape. With `keepdims`, the axes that it lacks have length 1."""
    kept = [axes is None or at in axes or at - len(shape) in axes for at in range(len(shape))]
    return tuple(n if keep else 1 for n, keep in zip(shape, kept, strict=True) if keep or keepdims)
