"""From a rule and a stream to a vector."""

from lion_conformance._harness.vectors import Vector, reference_values
from lion_conformance._harness.vectors.streams import Stream
from lion_core import Rule

_EVERY_STEP_UP_TO = 6


def record(rule: Rule, name: str, catches: str, stream: Stream) -> Vector:
    """Run the reference, keeping its values after each step of a short run, and four of others."""
    last = stream.steps
    kept = range(1, last + 1) if last <= _EVERY_STEP_UP_TO else {1, last // 4, last // 2, last}
    full_name = f"{rule._name}-{name}".lower().replace("_", "-")
    return Vector(full_name, catches, False, rule, stream, reference_values(rule, stream, kept))
