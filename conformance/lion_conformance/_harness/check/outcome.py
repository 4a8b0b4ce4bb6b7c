"""The result of one vector on one optimizer, and how it is put into words."""

import math
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np

from lion_core._util.dtypes import COMPLEX

#: "differs": a value is wrong. "error": the optimizer raised. "crashed": its process was lost.
Status = Literal["identical", "close", "differs", "error", "crashed", "not run"]


@dataclass(frozen=True)
class Difference:
    """The first element that is wrong.

    Attributes:
        part: "param" or a slot's name.
        element: Its index. A complex number has a last axis more, of its real and imaginary part.
        count: How many elements of this tensor are wrong at this step, out of `size`.
        allowed: The bound on the distance between the two values, under "close".
    """

    step: int
    part: str
    tensor: str
    element: list[int]
    expected: float
    actual: float
    count: int
    size: int
    allowed: float | None = None

    @classmethod
    def first(
        cls,
        step: int,
        place: tuple[str, str],
        like: np.ndarray,
        wrong: np.ndarray,
        *values: np.ndarray,
    ) -> "Difference":
        """`wrong` and the expected, actual and allowed `values` are flat reals of tensor `like`."""
        at = int(np.argmax(wrong))
        shape = (*like.shape, 2) if like.dtype.name in COMPLEX else like.shape
        element = [int(index) for index in np.unravel_index(at, shape)]
        expected, actual, *allowed = (float(x[at]) for x in values)
        return cls(step, *place, element, expected, actual, int(wrong.sum()), wrong.size, *allowed)

    def __str__(self) -> str:
        what = "parameter" if self.part == "param" else f"slot {self.part!r} of"
        text = (
            f"step {self.step}, {what} {self.tensor!r}, element {self.element}: "
            f"expected {self.expected!r}, got {self.actual!r}"
        )
        apart = abs(self.actual - self.expected)
        if self.allowed is not None and math.isfinite(apart):
            text += f", which is {apart:.2g} off where rounding explains {self.allowed:.2g}"
        return f"{text} ({self.count} of {self.size} elements are wrong)"


@dataclass(frozen=True)
class Outcome:
    """How one run ended.

    Attributes:
        detail: What went wrong, or why nothing was run.
        flips: Under "close", the steps of single elements at which a sign went the other way.
        error: Under "close", the worst tensor's error as a share of the distance it travelled.
        known: Whether this is a failure that the list of known failures expects.
        hint: What other runs say about the cause of this failure, if anything.
    """

    vector: str
    catches: str
    status: Status
    detail: str = ""
    difference: Difference | None = None
    flips: int = 0
    error: float = 0.0
    known: bool = False
    hint: str = ""

    @property
    def passed(self) -> bool:
        return self.status in ("identical", "close")

    @property
    def failed(self) -> bool:
        return self.status in ("differs", "error")

    def __str__(self) -> str:
        if self.hint:
            return f"{self.vector}: {self.detail}\n    {self.hint}"
        if self.status == "close":
            share = f"{self.error:.1e} of the distance travelled"
            return f"{self.vector}: close, within {share}, with {self.flips} sign flips"
        return f"{self.vector}: {self.detail or self.status}"

    def to_json(self) -> dict[str, Any]:
        """As values of strict JSON, in which "nan", "inf" and "-inf" are strings."""
        return asdict(self, dict_factory=lambda items: {k: _finite(v) for k, v in items})


class Differs(Exception):
    """Ends a comparison, with a `Difference` or a sentence about a wrong dtype or shape."""

    def __init__(self, reason: Difference | str) -> None:
        super().__init__(str(reason))
        self.difference = reason if isinstance(reason, Difference) else None


def _finite(value: Any) -> Any:
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
