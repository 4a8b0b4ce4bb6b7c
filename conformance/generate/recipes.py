"""Vectors for what rules share (schedules, clipping, exclusions, storage) and for rare settings."""

from collections.abc import Iterator

import numpy as np

from lion_conformance._harness.vectors import Vector, inputs, streams
from lion_conformance._harness.vectors.making import record
from lion_conformance._harness.vectors.streams import Stream
from lion_core import SGD, Adam, AdamW, Clip, Lamb, Lion, NoDecay, RMSprop, Schedule
from lion_core._util.dtypes import HALF

from .standard import LR, busy, revealing

_SCHEDULES = {
    "warm-up": Schedule(warmup_steps=7, start=0.1),
    "cosine": Schedule("cosine", 21, warmup_steps=3, end=0.05),
    "linear": Schedule("linear", 19, end=0.1),
    "piecewise": Schedule("piecewise", warmup_steps=2, boundaries=(5, 12), factors=(0.3, 0.01)),
    "stable": Schedule("1-sqrt", 21, warmup_steps=4, warmup="1-sqrt", stable_steps=6, end=0.1),
    "inverse-sqrt": Schedule("inverse_sqrt", warmup_steps=3, end=0.4),
    "polynomial": Schedule("polynomial", 19, power=1.7, peak=1.3, end=0.1),
    "one-cycle": Schedule("cosine", 22, warmup_steps=5.9, warmup="cosine", start=0.04, end=1e-3),
    "cycles": Schedule("cosine", 21, warmup_steps=1, cycles=3, power=0.8),
    "restarts": Schedule("cosine", 5, warmup_steps=2, restart_growth=2, rate=0.7, end=0.1),
}
_SCHEDULES["joined"] = Schedule(
    "joined",
    parts=(
        Schedule("staircase", rate=0.6, timescale=3),
        Schedule("linear", 3, restart_growth=1, peak=0.7),
        Schedule("exponential", warmup_steps=2, stable_steps=1, rate=0.3, timescale=7),
    ),
    boundaries=(8, 15),
)
_CLIPS = {"value": Clip(value=0.1), "norm": Clip(norm=0.7), "global-norm": Clip(global_norm=1.5)}


def vectors() -> Iterator[Vector]:
    yield from _schedules()
    yield from _clipping()
    yield from _exclusions()
    yield from _storage()
    yield from _stochastic()
    yield from _8_bits()
    yield from _rare_settings()
    yield record(
        busy(
            AdamW,
            maximize=True,
            schedule=Schedule("cosine", 10, warmup_steps=3),
            clip=_CLIPS["global-norm"],
            no_decay=["bias"],
        ),
        "whole-recipe",
        "A schedule, clipping, maximize and exclusions that do not compose, or not in order.",
        streams.random("recipe").with_changing_lr(LR),
    )


def _schedules() -> Iterator[Vector]:
    for name, schedule in _SCHEDULES.items():
        yield record(
            busy(Lion, schedule=schedule),
            f"schedule-{name}",
            "A schedule that is off by one, goes on past its end, or uses the framework's cosine.",
            streams.random(name, steps=24),
        )
    rising = Schedule(warmup_steps=5, peak=0.9)
    falling = Schedule("cosine", 9, peak=0.99, end=0.8)
    for rule in (
        busy(AdamW, betas=(0.9, falling), weight_decay=rising, decay="cautious"),
        busy(SGD, momentum=rising, schedule=_SCHEDULES["cosine"]),
    ):
        yield record(
            rule,
            "scheduled-settings",
            "A setting's schedule that is off by one, is taken for a factor, or drops a slot at 0.",
            streams.random("settings", steps=12),
        )
    yield record(
        busy(SGD, schedule=_SCHEDULES["cosine"], lr_in_buffer=True),
        "schedule-times-live-lr",
        "A schedule that replaces the live lr, where it should multiply it.",
        streams.random("live", steps=24, dtype="float64").with_changing_lr(LR),
    )


def _clipping() -> Iterator[Vector]:
    for name, clip in _CLIPS.items():
        stream = streams.random(name)
        for grads in stream.grads.values():
            grads[1::3] /= 64  # These steps stay within the limit.
        stream.grads["bias"][4] = 0
        yield record(
            busy(SGD, clip=clip, clip_eps=1e-6),
            f"clip-{name}",
            "Clipping over the wrong elements, after L2 decay, or of a gradient within the limit.",
            stream,
        )
        yield record(
            busy(SGD, clip=clip),
            f"clip-{name}-overflow",
            "Clipping that hides a NaN, or whose norm overflows although it is finite.",
            inputs.non_finite(name),
        )


def _exclusions() -> Iterator[Vector]:
    for name, no_decay in {"name": NoDecay(["^wei"]), "rank": NoDecay(max_rank=1)}.items():
        for kind in (Lion, Lamb):
            yield record(
                busy(kind, no_decay=no_decay),
                f"no-decay-by-{name}",
                "An excluded tensor that still gets decay or a trust ratio, or the reverse.",
                streams.random(name),
            )


def _storage() -> Iterator[Vector]:
    for dtype in HALF:
        yield record(
            busy(Lion),
            f"{dtype}-overflow",
            "A carry that is undefined where the parameter is not finite.",
            _with_edges(inputs.non_finite(dtype, dtype)),
        )
        yield record(
            Lion(lr=2.0 ** (-8 if dtype == "bfloat16" else -11)),
            f"{dtype}-ties",
            "A tie that does not round to even, or a carry that wraps where it should saturate.",
            _with_edges(streams.random("ties", steps=6, dtype=dtype, param_exponents=(1, 1))),
        )
    yield record(
        busy(Adam, slot_dtype={"exp_avg": "float16"}, rounding="nearest"),
        "one-float16-slot",
        "A slot dtype that reaches other slots, or loses float16's subnormals.",
        streams.random("slots", grad_exponents=(-20, 0)),
    )
    yield record(
        busy(Lamb),
        "complex128",
        "A norm of complex numbers that is not the norm of their parts.",
        streams.random("complex", steps=6, dtype="complex128"),
    )
    parts = [
        streams.random(dtype, steps=6, shapes={dtype: streams.SHAPES["bias"]}, dtype=dtype)
        for dtype in ("bfloat16", "float32", "float64")
    ]
    params = {name: x for part in parts for name, x in part.params.items()}
    grads = {name: x for part in parts for name, x in part.grads.items()}
    yield record(
        busy(SGD, clip=Clip(global_norm=0.5)),
        "mixed-dtypes",
        "One precision for all tensors, or a global norm that misses some dtype.",
        Stream(params, grads, 6),
    )


def _stochastic() -> Iterator[Vector]:
    for dtype in HALF:
        rule = busy(SGD, kahan=False, slot_dtype=dtype)
        yield record(
            rule,
            f"{dtype}-stochastic-overflow",
            "Noise that turns an infinity into NaN, or a NaN into a number.",
            _with_edges(inputs.non_finite(dtype, dtype)),
        )
        low = -24 if dtype == "float16" else -126
        stream = streams.random(
            "low", dtype=dtype, param_exponents=(low, low + 12), grad_exponents=(low, low + 16)
        )
        stream.grads["bias"][::2, :8] = -0.0
        yield record(
            rule,
            f"{dtype}-stochastic-underflow",
            "Noise of the wrong size near zero, or noise that depends on the sign of a zero.",
            stream,
        )
    yield record(
        busy(SGD, slot_dtype="bfloat16", clip=_CLIPS["norm"], maximize=True),
        "float64-stochastic-slots",
        "Noise from the clipped gradient, or from bits that are not a float32's.",
        streams.random("low", dtype="float64"),
    )


def _8_bits() -> Iterator[Vector]:
    stream = streams.random("int8", steps=3, shapes={"weight": (8, 256)}, grad_exponents=(-34, 0))
    grads = stream.grads["weight"]
    grads[:, 1:4] = abs(grads[:, 1:4])
    grads[:, 0, ::5] = grads[:, 1, ::5] = grads[:, 7] = 0
    grads[0, 2:6, 100] = 4, np.inf, np.nan, -3.4e38
    grads[:, 6] *= np.float32(2.0**-112)
    yield record(
        Lion(LR, betas=(0.9, 0.5), slot_dtype="int8"),
        "int8-edges",
        "A block of one sign, of zeros, or with a NaN, an outlier or an underflow, that is stored "
        "wrongly or harms its neighbours.",
        stream,
    )
    yield record(
        RMSprop(LR, alpha=0.5, centered=True, slot_dtype="int8"),
        "centered-int8-slots",
        "A variance from 8-bit averages that is not clamped, or a small tensor's that is.",
        streams.random("int8", steps=8, rows=1, shapes=streams.BLOCKS),
    )
    for dtype in ("bfloat16", "float64"):
        yield record(
            busy(Adam, slot_dtype={"exp_avg_sq": "int8"}),
            f"{dtype}-one-int8-slot",
            "Codes that reach other slots, or that are not made from a float32.",
            streams.random("int8", steps=3, shapes=streams.BLOCKS, dtype=dtype),
        )


def _with_edges(stream: Stream) -> Stream:
    stream.params["bias"][:6] = [np.inf, np.nan, 65504, 0, 2.0**-20, 1]
    return stream


def _rare_settings() -> Iterator[Vector]:
    rules = {
        "caution-factor": busy(Lion, caution=True, caution_factor=0.3, betas=(0.99, 0.9)),
        "caution-floor": busy(Lion, caution=True, caution_floor=0.95, betas=(0.99, 0.9)),
        "reference-lr": busy(Lion, decay_scale="relative", reference_lr=0.3),
        "betas-of-0-and-1": busy(Lion, betas=(0.0, 1.0)),
        "nesterov-lr-in-buffer": busy(SGD, nesterov=True, like="keras"),
        "centered-like-timm": busy(RMSprop, centered=True, like="timm"),
        "amsgrad-like-keras": busy(Adam, amsgrad=True, betas=(0.8, 0.5), like="keras"),
    }
    for name, rule in rules.items():
        catches = f"Settings that go wrong only in this combination: {rule!r}."
        yield record(rule, name, catches, revealing(name))
