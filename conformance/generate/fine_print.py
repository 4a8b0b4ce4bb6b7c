"""Vectors for the rules of the spec that an implementation can miss and still pass all others."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from lion_conformance._harness.vectors import Vector, streams
from lion_conformance._harness.vectors.making import record
from lion_conformance._harness.vectors.streams import Noise, Stream
from lion_core import SGD, Adadelta, Adam, Clip, Lion, NoDecay, RMSprop, Schedule
from lion_core._util.dtypes import FORMATS, to_numpy

from .standard import LR, busy

_TINY = FORMATS["float32"].tiny


def vectors() -> Iterator[Vector]:
    yield from _settings()
    for dtype in FORMATS:
        yield from _arithmetic(dtype, FORMATS[dtype].tiny)
    yield from _storage()


def _settings() -> Iterator[Vector]:
    yield record(
        busy(
            Lion, decay_scale="squared", schedule=Schedule("linear", 10, warmup_steps=3, start=0.2)
        ),
        "squared-decay-with-schedule",
        "A squared decay whose second factor is the lr from before the schedule.",
        streams.random("squared", steps=8).with_changing_lr(LR),
    )
    pairs = streams.random("pairs", steps=4, dtype="complex64")
    yield record(
        busy(Lion, no_decay=NoDecay(max_rank=1)),
        "complex64-no-decay-by-rank",
        "A complex tensor's pairs counted as an axis.",
        pairs,
    )
    yield record(
        busy(Adam, slot_dtype="bfloat16", rounding="nearest"),
        "complex64-slot-dtype",
        "A slot dtype that reaches complex tensors.",
        pairs,
    )
    names = "a.norm.scale a.Norm.scale out.weight a.out.weight outer a.12.bias a.1.bias.scale"
    yield record(
        busy(Lion, no_decay=["norm", r"^out\.", "[0-9]+.(gain|bias)$"]),
        "no-decay-patterns",
        "Patterns that must match at the start or in full, ignore case, or are read as plain text.",
        streams.random("patterns", steps=2, shapes=dict.fromkeys(names.split(), (7,))),
    )


def _arithmetic(dtype: str, tiny: float) -> Iterator[Vector]:
    yield record(
        SGD(lr=0.5, momentum=0.5),
        f"{dtype}-flush-sums",
        "An input, sum or product that is flushed at another threshold, or not at all.",
        _in_quarters(tiny, dtype),
    )
    yield record(
        Adadelta(eps=1, weight_decay=0.5, decay="decoupled"),
        f"{dtype}-flush-differences",
        "A difference that is flushed at another threshold, or not at all.",
        replace(_in_quarters(tiny, dtype), steps=2),
    )
    yield record(
        RMSprop(lr=4, eps=2),
        f"{dtype}-flush-quotients",
        "A quotient that is flushed at another threshold, or not at all.",
        replace(_in_quarters(tiny, dtype), steps=2),
    )
    huge = np.ldexp(1.0, -30) / tiny
    params, grads = np.array([0, huge], dtype), np.array([[huge, 0]], dtype)
    yield record(
        SGD(momentum=0.5, weight_decay=tiny / 2),
        f"{dtype}-flush-settings",
        "A subnormal setting or live lr that is kept, or flushed before it is rounded.",
        Stream({"p": params}, {"p": grads}, 3, (tiny / 2, tiny, tiny * (1 - 2.0**-30))),
    )
    grads = np.array([[1.5, -1], [2, 0.5], [0.75, 0.25]], dtype) / np.array(tiny, dtype)
    yield record(
        SGD(lr=1, clip=Clip(norm=2.0**100)),
        f"{dtype}-largest-norm",
        "A norm whose 1/unit is flushed, or whose unit is not limited.",
        Stream({"p": np.zeros(2, dtype)}, {"p": grads}, 3),
    )


def _storage() -> Iterator[Vector]:
    rule = SGD(lr=0.5, momentum=0.5)
    yield record(
        rule.replace(slot_dtype="float32"),
        "flush-narrowed-slots",
        "A float64 that is stored as a subnormal float32, or as the smallest normal one.",
        _in_quarters(_TINY, "float64"),
    )
    stream = _in_quarters(1, "float64")
    stream.grads["weight"][0, 0] = 1 + 2.0**-8 + 2.0**-40
    yield record(
        rule.replace(slot_dtype="bfloat16", rounding="nearest"),
        "float64-bfloat16-slots",
        "A float64 that reaches 16 bits in one rounding, where the spec takes two.",
        replace(stream, steps=2),
    )
    yield record(
        rule,
        "bfloat16-subnormals",
        "A subnormal bfloat16 that is not flushed when it is loaded.",
        _in_quarters(_TINY, "bfloat16"),
    )
    yield record(
        rule,
        "float16-subnormals",
        "A subnormal float16 that is flushed.",
        _in_quarters(2.0**-14, "float16"),
    )
    ones = np.ones((1, 2), to_numpy("bfloat16"))
    yield record(
        Lion(lr=1.25 * _TINY),
        "unflushed-carry",
        "A carry of one least unit that is flushed.",
        Stream({"p": np.full(2, 2.0**-104).astype(ones.dtype)}, {"p": ones}, 3),
    )


def _in_quarters(unit: float, dtype: str) -> Stream:
    """Whole quarters, up to 3 units, so that results often land on the unit or just beside it."""
    noise, steps = Noise("quarters"), 3

    def drawn(*shape: int) -> np.ndarray:
        return (noise.integers(-12, 13, shape) * (unit / 4)).astype(to_numpy(dtype))

    params = {name: drawn(*shape) for name, shape in streams.SHAPES.items()}
    return Stream(params, {name: drawn(steps, *x.shape) for name, x in params.items()}, steps)
