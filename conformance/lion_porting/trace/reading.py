"""A trace's folder, read one step at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lion_core._files.container import StrPath
from lion_core._ir.shapes import output_axis_of

from .files import START, Start, Step, step_numbers, step_path


class Loaded(NamedTuple):
    """A step, with the weights before it, its gradients and the weights after it in memory.

    Attributes:
        changed: The tensors that something other than the optimizer wrote to since the last step.
    """

    step: Step
    before: dict[str, np.ndarray]
    grads: dict[str, np.ndarray]
    after: dict[str, np.ndarray]
    changed: list[str]
    output_axis: int


class Trace:
    """Raises ValueError unless the folder holds a trace whose steps follow each other.

    Attributes:
        numbers: Those of its steps. A run's first update is step 1.
    """

    def __init__(self, folder: StrPath) -> None:
        self.folder = Path(folder)
        if not self.folder.is_dir():
            problem = "is a file" if self.folder.exists() else "does not exist"
            raise ValueError(f"{folder} {problem}; a trace is the folder that was given to record")
        if not (self.folder / START).is_file():
            raise ValueError(f"{folder} is not a trace: it has no {START}")
        self.start = Start(self.folder / START)
        self.numbers = _span(self.folder)

    def step(self, number: int) -> Step:
        step = Step(step_path(self.folder, number))
        if step.run != self.start.run:
            raise ValueError(f"{step.path} belongs to another run than {self.start.path}")
        if step.number != number:
            raise ValueError(f"{step.path} holds step {step.number}")
        return step

    def __iter__(self) -> Iterator[Loaded]:
        previous: dict[str, np.ndarray] = {}
        for number in self.numbers:
            step = self.step(number)
            if not previous and not step.whole:
                raise ValueError(f"{self.folder} lacks the steps before step {number}")
            stored, grads, after = dict(step.before), dict(step.grads), dict(step.weights)
            changed = [
                name
                for name, weight in stored.items()
                if name in previous and weight.tobytes() != previous[name].tobytes()
            ]
            before = {name: x for name, x in (previous | stored).items() if name in after}
            step.check(before, grads, after)
            previous = after
            yield Loaded(step, before, grads, after, changed, output_axis_of(self.start.framework))


def _span(folder: Path) -> range:
    count, first, last = 0, 1, 0
    for count, number in enumerate(step_numbers(folder), 1):
        first, last = (number, number) if count == 1 else (min(first, number), max(last, number))
    numbers = range(first, last + 1)
    if count != len(numbers):
        missing = next((n for n in numbers if not step_path(folder, n).exists()), first)
        raise ValueError(f"{folder} has steps {first} to {last}, but step {missing} is missing")
    return numbers
