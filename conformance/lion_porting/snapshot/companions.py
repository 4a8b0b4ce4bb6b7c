"""What a run keeps beside its optimizer's slots: the loss scale, and averaged weights."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from lion_core._util.checks import flag, non_negative, whole_number
from lion_core._util.lazy import Stored


class LossScale(NamedTuple):
    """The factor on the loss in a float16 run. A setting that is not known is None.

    Attributes:
        finite_steps: The steps in a row without an overflow, since the scale last changed.
        growth_interval: After that many the scale grows.
    """

    scale: float
    finite_steps: int = 0
    growth_interval: int | None = None
    growth_factor: float | None = None
    backoff_factor: float | None = None

    def checked(self) -> Self:
        """With Python's own numbers. Raises ValueError or TypeError for what no scaler holds."""
        counts = ("finite_steps", "growth_interval")
        numbers: dict[str, Any] = {
            name: (whole_number if name in counts else non_negative)(f"loss_scale.{name}", value)
            for name, value in self._asdict().items()
            if value is not None or name in ("scale", "finite_steps")
        }
        return self._replace(**numbers)


class Averages(NamedTuple):
    """A running average of the weights.

    Attributes:
        weights: By the names of the model's tensors, trained or not.
        count: How many sets of weights went into it, if that is known.
        decay: The old average's share in each new one, if that is known and constant.
        from_zero: It began at 0, as `optax.ema`'s does, so that the average proper is
            `weights / (1 - decay**count)`.
    """

    weights: Mapping[str, np.ndarray | Stored]
    count: int | None = None  # type: ignore[assignment]  # It hides `tuple.count`.
    decay: float | None = None
    from_zero: bool = False

    def checked(self) -> Self:
        """With Python's own numbers. Raises ValueError or TypeError for what no average has."""
        count = None if self.count is None else whole_number("averages.count", self.count)
        decay = None if self.decay is None else non_negative("averages.decay", self.decay)
        if decay is not None and decay > 1:
            raise ValueError(f"averages.decay must be at most 1, got {decay}")
        if flag("averages.from_zero", self.from_zero) and count is None:
            raise ValueError("averages that began at 0 need their count")
        return self._replace(count=count, decay=decay)
