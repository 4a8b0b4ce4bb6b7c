"""Holding a found rule to the target, on streams that had no part in finding it."""

from collections.abc import Iterator

from lion_core import Rule

from .. import _fit
from .._check.close import check_close
from .._check.outcome import Differs
from .._vectors.streams import Stream
from .box import Box
from .probes import general_runs

#: Of the longest run. What an optimizer does only later cannot be seen.
STEPS = 50


def objection(box: Box, rule: Rule) -> str | None:
    """Where the target departs from the rule, or None if it never does."""
    for name, stream in _streams(box):
        try:
            check_close(box.start(stream.params), rule, stream)
        except Differs as differs:
            return f"on {name}, at {differs}"
    # In float32, a small weight decay is lost in the rounding of the weights.
    if not _fit.explains(rule, general_runs(box, rule.clip, "confirm")):
        return f"on fresh streams in {box.dtype}"
    return None


def _streams(box: Box) -> Iterator[tuple[str, Stream]]:
    yield f"a run of {STEPS} steps", box.stream("confirm long", dtype="float32", steps=STEPS)
    large = box.stream(
        "confirm large", dtype="float32", steps=8, param_exponents=(0, 10), grad_exponents=(5, 30)
    )
    yield "large gradients", box.with_changing_lr(large, 0.1)
