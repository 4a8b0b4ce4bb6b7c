"""Holding a found rule to the target, on streams that had no part in finding it."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from lion_conformance._harness.check.close import check_close
from lion_conformance._harness.check.outcome import Differs
from lion_conformance._harness.vectors.streams import Stream
from lion_core import Lion, Rule

from .. import fit
from .probed import Probed
from .probes import general_runs

#: Of the longest run.
STEPS = 50
#: Where the count of updates can be set, a step is also taken after this many.
_LATER = [4**n for n in range(3, 16)]
#: Of that step's size.
_LATER_ERROR = 1e-3


def objection(probed: Probed, rule: Rule) -> str | None:
    """Where the target departs from the rule, or None if it never does."""
    if found := departure(probed, rule):
        return found
    # In float32, a small weight decay is lost in the rounding of the weights.
    if not fit.explains(rule, general_runs(probed, rule.clip, "confirm")):
        return f"on fresh streams in {probed.dtype}"
    return None


def departure(probed: Probed, rule: Rule) -> str | None:
    """Likewise, but only beyond the rule's own rounding in float32."""
    if (step := _later_departure(probed, rule)) is not None:
        return f"at step {step:,}: it follows a schedule"
    for name, stream in _streams(probed):
        try:
            check_close(probed.start(stream.params), rule, stream)
        except Differs as differs:
            return f"on {name}, at {differs}"
    return _sign_of_zero(probed, rule) if isinstance(rule, Lion) else None


def _sign_of_zero(probed: Probed, rule: Lion) -> str | None:
    """With weights, gradients and momentum of 0, a step is `-lr * sign(0)`."""
    zeros = {name: np.zeros_like(x) for name, x in probed.stream("zeros").params.items()}
    moved = probed.start(zeros).observe(zeros, None).weights["weight"].flat[0]
    return (
        f"where the gradient and momentum are 0: it takes sign(0) as {-moved / rule.lr:.3g}"
        if moved
        else None
    )


def _later_departure(probed: Probed, rule: Rule) -> int | None:
    """A late step that is wrong, although the same one is right at a run's start."""
    stream = probed.stream("confirm later", steps=1, param_exponents=(0, 10))
    ((_, grads, _),) = stream
    start = stream.params

    def departs(count: int) -> bool:
        driver = probed.start(start)
        if not driver.skip(count):
            return False
        actual = driver.observe(grads, None).weights
        expected, _ = rule.step(start, grads, replace(rule.init(start), count=count))
        allowed = {n: _LATER_ERROR * np.abs(x - start[n]).max() for n, x in expected.items()}
        return any(
            (np.abs(actual[name] - x) > allowed[name] + 4 * np.spacing(np.abs(x))).any()
            for name, x in expected.items()
        )

    return None if departs(0) else next((n + 1 for n in _LATER if departs(n)), None)


def _streams(probed: Probed) -> Iterator[tuple[str, Stream]]:
    yield f"a run of {STEPS} steps", probed.stream("confirm long", dtype="float32", steps=STEPS)
    large = probed.stream(
        "confirm large", dtype="float32", steps=8, param_exponents=(0, 10), grad_exponents=(5, 30)
    )
    yield "large gradients", probed.with_changing_lr(large, 0.1)
