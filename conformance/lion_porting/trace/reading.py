"""A trace's folder, read one tensor at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from lion_conformance._common.arrays import norm
from lion_core._files.container import StrPath
from lion_core._frontend import output_axis_of
from lion_core._util.lazy import Lazy

from .files import START, Arrays, Start, Step, step_numbers, step_path


@dataclass(frozen=True, eq=False)
class Loaded:
    """A step, with the weights before it, its gradients and the weights after it.

    Attributes:
        changed: The tensors that something other than the optimizer wrote to since the last step.
    """

    step: Step
    before: Arrays
    grads: Arrays
    after: Arrays
    changed: list[str]
    output_axis: int

    @cached_property
    def norms(self) -> dict[str, float]:
        """Of each gradient."""
        return {name: norm(grad) for name, grad in self.grads.items()}

    @property
    def grad_norm(self) -> float:
        return math.hypot(*self.norms.values())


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

    def weights_before(self, number: int) -> Arrays:
        step = self.step(number)
        return _before(step, None if number == self.numbers[0] else self.step(number - 1))

    def __iter__(self) -> Iterator[Loaded]:
        last: Step | None = None
        for number in self.numbers:
            step = self.step(number)
            if last is None and not step.whole:
                raise ValueError(f"{self.folder} lacks the steps before step {number}")
            before, changed = _before(step, last), step.changed_since(last) if last else []
            step.check(before, step.grads, step.weights)
            last, axis = step, output_axis_of(self.start.framework)
            yield Loaded(step, before, step.grads, step.weights, changed, axis)


def _before(step: Step, last: Step | None) -> Arrays:
    groups = dict.fromkeys(last.weights, last.weights) if last else {}
    groups |= dict.fromkeys(step.before, step.before)
    return Lazy({x: partial(groups[x].__getitem__, x) for x in step.weights if x in groups})


def _span(folder: Path) -> range:
    count, first, last = 0, 1, 0
    for count, number in enumerate(step_numbers(folder), 1):
        first, last = (number, number) if count == 1 else (min(first, number), max(last, number))
    numbers = range(first, last + 1)
    if count != len(numbers):
        missing = next((n for n in numbers if not step_path(folder, n).exists()), first)
        raise ValueError(f"{folder} has steps {first} to {last}, but step {missing} is missing")
    return numbers
