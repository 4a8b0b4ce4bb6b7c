"""The vectors that every rule gets, found from its settings and its dialects."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from lion_conformance._harness.vectors import Vector, streams
from lion_conformance._harness.vectors.layouts import accepts
from lion_conformance._harness.vectors.making import dtypes, hard_inputs, record
from lion_conformance._harness.vectors.streams import Stream
from lion_core import NoDecay, Partition, Rule
from lion_core._compile.tracing import reads_shapes
from lion_core._define.definition import STORAGE
from lion_core._util.checks import OneOf, flag

from . import digits

LR = 0.01

# Some options show only beside another setting. Each gets the first in which it does.
_CONTEXTS: tuple[dict[str, Any], ...] = (
    {},
    {"no_decay": NoDecay(max_rank=1)},
    {"weight_decay": 0.0},
    {"lr": 0.5},
)
# Some are refused without another setting.
_NEEDS: dict[str, dict[str, Any]] = {"amsgrad_correction": {"amsgrad": True}}
# Some show only once a step size has adapted.
_NEEDS["safeguard_warmup"] = {"d_coef": 100.0}
_NEEDS["special_cases"] = {"d_coef": 100.0, "betas": (0.0, 0.999)}
_NEEDS["warmup_from_zero"] = {"warmup_steps": 5}


def busy(kind: type[Rule], **settings: Any) -> Rule:
    """The rule with weight decay and momentum switched on, where it has them."""
    usual = {"lr": LR, "weight_decay": 0.1, "momentum": 0.9, "d0": 0.5}
    return kind(**{name: x for name, x in usual.items() if name in kind._settings()} | settings)


def revealing(seed: str, shapes: streams.Shapes = streams.SHAPES) -> Stream:
    """Formulas diverge on a changing lr, tiny and large gradients, and a tensor of zeros."""
    stream = streams.random(
        seed, steps=8, shapes=shapes, param_exponents=(-4, 3), grad_exponents=(-24, 2)
    )
    stream.params["bias"][...] = 0
    return stream.with_changing_lr(LR)


def vectors(kind: type[Rule]) -> Iterator[Vector]:
    rule = busy(kind)
    yield record(kind(), "defaults", "A wrong default.", streams.random(kind.__name__))
    yield from _inputs(rule)
    yield from dtypes(rule)
    yield from _options(rule)
    yield from _dialects(kind)


def _inputs(rule: Rule) -> Iterator[Vector]:
    seed = rule._name
    yield from hard_inputs(rule)
    yield record(
        rule.replace(lr=1e-3),
        "1000-steps",
        "Drift, or a bias correction that goes wrong as the count grows.",
        streams.random(seed, steps=1000, rows=101, shapes={"bias": streams.SHAPES["bias"]}),
    )
    yield record(
        rule,
        "digits",
        "A fault that needs real gradients: correlated, sparse, and shrinking as a network learns.",
        digits.train(rule if accepts(rule, "bias", (1,)) else Partition.muon(muon=rule)).stream,
    )


def _options(rule: Rule) -> Iterator[Vector]:
    inputs = revealing(rule._name, _shapes(rule))
    steady = replace(inputs, grads={name: rows[:1] for name, rows in inputs.grads.items()})
    for name, setting, value in _alternatives(rule):
        catches = f"{setting}={value!r} is ignored, or computed in another way."
        for given, context in product((inputs, steady), _CONTEXTS):
            plain = rule.replace(**context, **_NEEDS.get(setting, {}))
            stream = given.with_changing_lr(plain.lr)
            vector = record(plain.replace(**{setting: value}), name, catches, stream)
            if _parameters_differ(vector, record(plain, name, catches, stream)):
                yield vector
                break
        else:
            raise ValueError(f"no vector shows the effect of {setting}={value!r} on {rule}")


def _alternatives(rule: Rule) -> Iterator[tuple[str, str, Any]]:
    """A name, a setting and a value, for each other choice and each term that `rule` lacks."""
    for setting, about in rule._settings().items():
        current = getattr(rule, setting)
        if setting in (*STORAGE, "infer_axes"):  # These need 16 bits, or a stack of matrices.
            continue
        if isinstance(about.check, OneOf):
            others = [choice for choice in about.choices if choice != current]
            yield from ((f"{setting}-{choice}", setting, choice) for choice in others)
        elif about.check is flag:
            yield f"no-{setting}" if current else setting, setting, not current
        elif about.term and not current:
            yield setting, setting, 5.0 if setting.endswith("warmup") else 0.1


def _parameters_differ(a: Vector, b: Vector) -> bool:
    ends = [vector.expected[vector.stream.steps] for vector in (a, b)]
    return any(
        not np.array_equal(*(end["param", name] for end in ends), equal_nan=True)
        for name in a.stream.params
    )


def _dialects(kind: type[Rule]) -> Iterator[Vector]:
    for like, preset in ((like, kind._preset(like)) for like in kind.dialects):
        rule = busy(kind, like=like, weight_decay=preset.get("weight_decay", 0.1))
        catches = f"A formula or default that is not the one of like={like!r}."
        yield record(rule, f"like-{like}", catches, revealing(kind.__name__, _shapes(rule)))


def _shapes(rule: Rule) -> streams.Shapes:
    return {**streams.SHAPES, "kernel": (6, 2, 5, 3)} if reads_shapes(rule) else streams.SHAPES
