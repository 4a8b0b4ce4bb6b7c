"""Vectors for any rule, made on demand, that someone else's optimizer is held to."""

from lion_core import Rule

from .. import _vectors
from .._vectors import Vector, inputs, streams

#: Where a library's accidents show. A dialect leaves those out, so only "identical" runs them.
ACCIDENTS = ("subnormals", "non-finite")

_LARGE_LR = 0.1


def probes(rule: Rule) -> list[Vector]:
    """All in float32, with the reference's values after every step."""
    digits = _vectors.load("lion-digits")
    named = [
        *inputs.standard(rule, "probe"),
        (
            "large-lr",
            "A weight decay that is too small to show in float32 at the usual lr.",
            streams.random("large").with_changing_lr(_LARGE_LR),
        ),
        (
            "long",
            "Drift, or a bias correction that goes wrong as the count grows.",
            streams.random("long", steps=100),
        ),
        ("digits", digits.catches, digits.stream),
    ]
    made = []
    for name, catches, stream in named:
        expected = _vectors.reference_values(rule, stream, range(1, stream.steps + 1))
        made.append(Vector(name, catches, True, rule, stream, expected))
    return made
