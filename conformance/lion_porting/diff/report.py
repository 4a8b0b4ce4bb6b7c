"""What comparing two traces yields."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..differences import Difference

#: The curves have at most this many points, however long the runs are.
COLUMNS = 256
SIDES = ("A", "B")


class Finding(NamedTuple):
    """The first thing that rounding does not explain.

    Attributes:
        cause: "weights", "gradients", "schedule", "formula", "state", "buffers", "nonfinite",
            or "earlier" than any step that both traces hold.
        tensor: By its name in A, unless only B has it.
        summary: The cause in a few words, to follow "Cause:".
        message: The evidence.
        side: "A" or "B", if one of them is at fault whatever the other did.
        settings: Those in which the two optimizers differ.
        layer: Where the model differs, if the sketches show that.
        part: Under "gradients", what was found to differ: "data", "model", "random", "loss" or
            "backward".
    """

    cause: str
    step: int
    tensor: str | None
    summary: str
    message: str
    side: str | None = None
    settings: tuple[Difference, ...] = ()
    layer: str | None = None
    part: str | None = None


class Curves:
    """The largest relative gap of each tensor in each stretch of steps. NaN where there is none."""

    def __init__(self, names: list[str], steps: range) -> None:
        self.names, self.steps = names, steps
        self.width = -(-len(steps) // COLUMNS)
        shape = len(names), -(-len(steps) // self.width)
        self.weights, self.gradients = np.full(shape, np.nan), np.full(shape, np.nan)

    def add(self, step: int, weights: dict[str, float], gradients: dict[str, float]) -> None:
        column = (step - self.steps.start) // self.width
        for table, gaps in ((self.weights, weights), (self.gradients, gradients)):
            row = [gaps.get(name, np.nan) for name in self.names]
            table[:, column] = np.fmax(table[:, column], row)


@dataclass
class Report:
    """Tensors go by their names in A.

    Attributes:
        steps: Those that both traces hold.
        pairs: For each tensor, those of B that it is made of.
        first_difference: The first step and tensor with any difference at all.
        drift: The relative gap between all weights, after the last step.
        notes: What was not compared, and what differs without effect.
    """

    steps: range
    pairs: dict[str, tuple[str, ...]]
    curves: Curves
    finding: Finding | None = None
    first_difference: tuple[int, str] | None = None
    drift: float = 0.0
    notes: list[str] = field(default_factory=list)

    @property
    def verdict(self) -> str:
        """The finding's cause, or else "rounding" or "identical"."""
        if self.finding:
            return self.finding.cause
        return "rounding" if self.first_difference else "identical"


def shown(setting: object) -> str:
    return f"{setting:.7g}" if isinstance(setting, float) else repr(setting)
