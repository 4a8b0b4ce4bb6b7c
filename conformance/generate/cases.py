"""Faults that users of other optimizer libraries have met, each small enough to check by hand."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from lion_conformance._harness.vectors import Vector
from lion_conformance._harness.vectors.making import record
from lion_conformance._harness.vectors.streams import Stream
from lion_core import (
    SGD,
    Adam,
    AdamW,
    Clip,
    Lamb,
    Lion,
    Prodigy,
    RMSprop,
    Rule,
    Schedule,
    ScheduleFreeAdamW,
    Yogi,
)
from lion_core._util.dtypes import to_numpy


class _Case(NamedTuple):
    """One tensor under a constant gradient. Its numbers repeat until it has `size` elements."""

    name: str
    catches: str
    rule: Rule
    param: complex | Sequence[float]
    grad: complex | Sequence[float]
    dtype: str = "float32"
    steps: int = 1
    lrs: tuple[float, ...] | None = None
    size: int = 2


def vectors() -> Iterator[Vector]:
    for case in _cases():
        param = np.resize(case.param, case.size).astype(to_numpy(case.dtype))
        grad = np.resize(case.grad, (1, case.size)).astype(to_numpy(case.dtype))
        stream = Stream({"p": param}, {"p": grad}, case.steps, case.lrs)
        yield record(case.rule, f"case-{case.name}", case.catches, stream)


def _cases() -> Iterator[_Case]:
    lion, lamb = Lion(lr=0.1), Lamb(lr=0.1)
    decaying = lion.replace(weight_decay=0.1)
    yield _Case("decay-in-sign", "Weight decay inside the sign.", decaying, 1, -0.01)
    yield _Case("sign-of-zero", "sign(0) taken as 1 or -1.", lion, 1, 0)
    yield _Case("hidden-nan", "A NaN gradient that freezes its weight.", lion, 1, [np.nan, 1])
    yield _Case("complex-sign", "The sign of z taken as z/|z|.", lion, 0, 3 + 4j, "complex64")
    catches = "A carry whose unit stops shrinking at another exponent than -103."
    yield _Case("least-carry", catches, Lion(lr=1e-36), [2.0**-102, 2.0**-105], 1, "bfloat16", 3)
    yield _Case("lost-steps", "Steps too small for 16 bits.", Lion(), 1, 1, "bfloat16", steps=1000)
    catches = "Noise that does not change with the count, so that small steps are lost."
    yield _Case("stochastic-steps", catches, SGD(1e-3, kahan=False), 1, 1, "bfloat16", steps=200)
    catches = "A variance that rounds below 0, and whose root is NaN."
    centered = RMSprop(centered=True, bias_correction=True, like="optax")
    yield _Case("negative-variance", catches, centered, 1, np.arange(1, 36) / 7, size=35)
    catches = "A product that is the smallest normal number, and is not flushed."
    rule: Rule = Lion(lr=0.1, betas=(0.5, 0.5))
    yield _Case("least-product", catches, rule, 1, [2.0**-125, -(2.0**-125), 2.0**-124], size=35)

    yield _Case("zero-tensor", "A tensor of zeros that never trains.", lamb, 0, [1, -1])
    yield _Case("zero-update", "A zero update that gives NaN.", lamb, [3, 4], 0)
    yield _Case("whole-norm", "A norm over a part of the tensor.", lamb, [3, 4], [1, -1])

    catches = "Weight decay with the wrong scale, or after the update."
    yield _Case("decay-order", catches, AdamW(lr=0.1, weight_decay=0.5), 1, 1)
    catches = "A schedule that is off by one."
    yield _Case("schedule", catches, SGD(lr=1, schedule=Schedule(warmup_steps=10)), 0, 1, steps=3)
    yield _Case("eps-underflow", "An eps that is 0 in float16.", Adam(), [1, -2], 0, "float16")
    yield _Case("rounded-betas", "Betas rounded to 16 bits.", Adam(lr=0.01), 0, 1, "bfloat16")

    def adapting(name: str, catches: str, rule: Rule, dtype: str = "float32", **more: Any) -> _Case:
        return _Case(name, catches, rule, [1, -2, 0], [1, 0.5, -3], dtype, 12, size=3, **more)

    yield adapting("growth", "A `d` that grows at another rate, or a step early.", Prodigy())
    yield adapting("growth-rate", "A limit on the first rise of `d`.", Prodigy(growth_rate=1.25))
    yield adapting("unseen-steps", "A `p0 - p` without the carry.", Prodigy(), "bfloat16")
    catches = "A step at lr 0 that is counted, or that makes `d` NaN."
    rule = Prodigy(use_bias_correction=True, safeguard_warmup=True, d_coef=20.0)
    yield adapting("warm-up", catches, rule, lrs=tuple(step / 8 for step in range(12)))
    catches = "A second moment that has underflowed, and makes the step far too long."
    yield _Case("underflow", catches, Prodigy(eps=1e-15), 0, 1e-12)

    catches = "An average in which the steps of a warm-up weigh as much as the others."
    yield _Case("warm-up", catches, ScheduleFreeAdamW(0.1, warmup_steps=4), [1, -2], 1, steps=6)
    catches = "A first step at lr 0, whose share of the average is 0 / 0."
    yield _Case("lr-0", catches, ScheduleFreeAdamW(), [1, -2], 1, steps=3, lrs=(0.0, 0.1, 0.05))

    for like, suffix in _with_and_without("keras"):
        catches = "Weight decay on the wrong side of the trust ratio."
        rule = Lamb(lr=0.1, weight_decay=0.1, eps=1e-6, like=like)
        yield _Case(f"decay-and-ratio{suffix}", catches, rule, [3, 4], [1, -1])
        catches = "An eps on the wrong side of the bias correction."
        yield _Case(f"eps{suffix}", catches, Adam(lr=1e-3, eps=1e-5, like=like), 0, 1e-6)
        catches = "The lr on the wrong side of the momentum buffer."
        rule = SGD(lr=0.1, momentum=0.9, like=like)
        yield _Case(f"momentum-form{suffix}", catches, rule, 0, 1, steps=2, lrs=(0.1, 0.01))
    for like, suffix in _with_and_without("optax"):
        catches = "Adam's second moment in place of Yogi's, or one that starts at 0."
        yield _Case(f"second-moment{suffix}", catches, Yogi(lr=0.01, like=like), 0, 0.1)
        rule = RMSprop(lr=0.01, alpha=0.99, eps=0.01, like=like)
        yield _Case(f"eps{suffix}", "An eps on the wrong side of the root.", rule, 0, 0.1)
    for like, suffix in _with_and_without("torch"):
        catches = "An epsilon in clipping that should not be there, or is missing."
        rule = SGD(lr=1, clip=Clip(global_norm=0.01), like=like)
        yield _Case(f"clip-eps{suffix}", catches, rule, 0, [0.02, 0])


def _with_and_without(like: str) -> list[tuple[str | None, str]]:
    return [(None, ""), (like, f"-like-{like}")]
