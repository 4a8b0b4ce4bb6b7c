"""Every mode of every backend gives the reference's values, on random rules, shapes and dtypes."""

import random

import pytest

from lion_conformance._harness.modes import MODES
from lion_conformance._harness.vectors import Vector, reference_values, streams
from lion_conformance._harness.vectors.layouts import suited
from lion_core import Clip, NoDecay, Schedule
from tests.support.rules import BUILT_IN, SHAPELESS

# The rules take turns with these, so that each dtype is met.
DTYPES = ["float32", "bfloat16", "float32", "float64", "float16"]


def random_rule(rng, name):
    def rate():
        return 1 - 10 ** rng.uniform(-3.5, -0.2)

    choices = {
        "lr": 10 ** rng.uniform(-5, 0),
        "betas": tuple(rate() for _ in range(3 if name == "AdEMAMix" else 2)),
        "alpha": rate(),
        "momentum": rate(),
        "eps": 10 ** rng.uniform(-10, -2),
        "weight_decay": rng.choice([0, rng.random(), rng.random()]),
        "initial_accumulator_value": rng.random(),
        "maximize": rng.random() < 0.3,
        "nesterov": rng.random() < 0.5,
        "amsgrad": rng.random() < 0.5,
        "schedule": rng.choice([None, Schedule("linear", 5, warmup_steps=2, start=rng.random())]),
        "clip": rng.choice([None, Clip(value=rng.random()), Clip(global_norm=rng.random())]),
        "no_decay": rng.choice([None, None, NoDecay(max_rank=1)]),
    }
    settings = {key: value for key, value in choices.items() if key in BUILT_IN[name]._settings()}
    return BUILT_IN[name](like=rng.choice([None, *BUILT_IN[name].dialects]), **settings)


def random_vector(name, dtype):
    rng = random.Random(name)
    rule = random_rule(rng, name)
    shapes = {
        "small": tuple(rng.randrange(1, 6) for _ in range(rng.randrange(4))),
        # Large enough for kernels to split it into chunks and among threads.
        "large": (rng.randrange(300, 700), rng.randrange(300, 700)),
    }
    if not (rule.no_decay or (rule.clip and rule.clip.global_norm)):
        del shapes["small"]  # Nothing links the tensors, and each shape is compiled in each mode.
    stream = suited(rule, streams.random(name, steps=3, shapes=shapes, dtype=dtype))
    if rng.random() < 0.5:
        stream = stream.with_changing_lr(rule.lr)
    return Vector(name, repr(rule), False, rule, stream, reference_values(rule, stream, [1, 3]))


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, DTYPES[at % len(DTYPES)]) for at, name in enumerate(SHAPELESS)),
        pytest.param("Muon", "float32", marks=pytest.mark.slow),
        pytest.param("Adafactor", "bfloat16", marks=pytest.mark.slow),
    ],
)
def test_all_modes_agree(name, dtype):
    vector = random_vector(name, dtype)
    # A process has only one Keras backend, and a drop-in only its library's rules.
    modes = [x for x in MODES.values() if x.backend.keras == "tensorflow" and not x.drop_in]
    outcomes = {mode.label: mode.run(vector) for mode in modes if "cpu" in mode.devices}
    assert {label: str(x) for label, x in outcomes.items() if not x.passed} == {}
