"""The vectors that any rule gets: ours when they are generated, and a user's on request."""

import re
from collections.abc import Iterator

from lion_core import Rule
from lion_core._frontend import reads_shapes
from lion_core._util.dtypes import HALF

from . import inputs, streams
from .layouts import suited
from .streams import Stream
from .vector import Vector, reference_values

_EVERY_STEP_UP_TO = 6


def record(rule: Rule, name: str, catches: str, stream: Stream) -> Vector:
    """Run the reference, keeping its values after each step of a short run, and four of others."""
    stream, last = suited(rule, stream), stream.steps
    kept = range(1, last + 1) if last <= _EVERY_STEP_UP_TO else {1, last // 4, last // 2, last}
    full_name = re.sub("[^a-z0-9.]", "-", f"{rule._name}-{name}".lower())
    return Vector(full_name, catches, False, rule, stream, reference_values(rule, stream, kept))


def hard_inputs(rule: Rule) -> Iterator[Vector]:
    for name, catches, stream in inputs.standard(rule, rule._name):
        # L2 decay would drown tiny gradients.
        own = rule.replace(weight_decay=0.0) if name == "tiny-gradients" else rule
        yield record(own, name, catches, stream)


def dtypes(rule: Rule) -> Iterator[Vector]:
    def changing(dtype: str) -> Stream:
        return streams.random(rule._name, steps=8, dtype=dtype).with_changing_lr(rule.lr)

    yield record(
        rule,
        "float64",
        "A constant, hyper-parameter or slot that passes through float32.",
        changing("float64"),
    )
    if not reads_shapes(rule):
        yield record(
            rule,
            "complex64",
            "Complex numbers that are not treated as pairs of reals.",
            changing("complex64"),
        )
    for dtype in HALF:
        yield record(
            rule,
            dtype,
            "Arithmetic in 16 bits, or a rounding error that is not carried to the next step.",
            changing(dtype),
        )
        yield record(
            rule.replace(kahan=False, rounding="nearest"),
            f"{dtype}-without-kahan",
            "An update that is not rounded to 16 bits before it is added.",
            changing(dtype),
        )
        yield record(
            rule.replace(kahan=False, slot_dtype=dtype),
            f"{dtype}-stochastic",
            "Other noise than the spec's, or a second moment that is kept in float16.",
            changing(dtype),
        )
    yield record(
        rule.replace(slot_dtype="bfloat16", rounding="nearest"),
        "bfloat16-slots",
        "Slots that are truncated, or rounded before the step has used them.",
        changing("float32"),
    )
    # JAX and Keras get such a rule's matrices transposed, which keeps the blocks only of one row.
    shapes = {**streams.BLOCKS, "weight": (1, 513)} if reads_shapes(rule) else streams.BLOCKS
    yield record(
        rule.replace(slot_dtype="int8"),
        "int8-slots",
        "Wrong levels or dither, a remainder in a block of its own, or codes for a small tensor.",
        streams.random(rule._name, steps=8, rows=3, shapes=shapes),
    )
