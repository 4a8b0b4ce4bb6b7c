"""Vectors for any rule, made on demand, that someone else's optimizer is held to."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from lion_core import Rule

from ..._common.arrays import Values
from ..._common.drivers.base import Start
from ..._common.drivers.reference import Reference
from .. import vectors
from ..vectors import Vector, inputs, streams
from ..vectors.layouts import suited
from ..vectors.streams import Stream
from .outcome import Outcome

#: Where a library's accidents show. A dialect leaves those out, so only "identical" runs them.
ACCIDENTS = ("subnormals", "non-finite")

LARGE_LR = 0.1


class Trial(NamedTuple):
    """A vector, and how to start the optimizer for it.

    Attributes:
        control: From a failure, the same trial without the one thing that this one adds.
        without: That thing, in words.
    """

    vector: Vector
    start: Start
    control: Callable[[Outcome], "Trial"] | None = None
    without: str = ""


def probes(rule: Rule) -> list[Vector]:
    """All in float32, with the reference's values after every step."""
    digits = vectors.load("lion-digits")
    named = [
        *inputs.standard(rule, "probe"),
        (
            "large-lr",
            "A weight decay that is too small to show in float32 at the usual lr.",
            streams.random("large").with_changing_lr(LARGE_LR),
        ),
        (
            "long",
            "Drift, or a bias correction that goes wrong as the count grows.",
            streams.random("long", steps=100),
        ),
        ("digits", digits.catches, digits.stream),
    ]
    return [probe(rule, *each) for each in named]


def probe(rule: Rule, name: str, catches: str, stream: Stream) -> Vector:
    stream = suited(rule, stream)
    return Vector(name, catches, True, rule, stream, _OnDemand(rule, stream))


class _OnDemand(Mapping[int, Values]):
    """The reference's values by step. Most optimizers stop being identical at the first."""

    def __init__(self, rule: Rule, stream: Stream) -> None:
        self._reference, self._inputs = Reference(rule, stream.params), iter(stream)
        self._steps = range(1, stream.steps + 1)
        self._values: dict[int, Values] = {}

    def __getitem__(self, step: int) -> Values:
        while step in self._steps and step not in self._values:
            number, grads, lr = next(self._inputs)
            self._reference.step(grads, lr)
            self._values[number] = self._reference.values()
        return self._values[step]

    def __iter__(self) -> Iterator[int]:
        return iter(self._steps)

    def __len__(self) -> int:
        return len(self._steps)
