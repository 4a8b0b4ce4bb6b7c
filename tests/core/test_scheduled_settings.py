"""A `Schedule` in place of a number, and cautious weight decay, in the NumPy reference."""

import json
import pickle
from typing import Literal

import numpy as np
import pytest

from lion_core import SGD, Adagrad, AdamW, Lion, Muon, Part, Partition, Rule, Schedule
from lion_core import extend as ex
from lion_core._frontend import program_for
from tests.support.own_rules import NovoGrad, Signum
from tests.support.rules import BUILT_IN

RANDOM = np.random.default_rng(0)
START = {"w": RANDOM.normal(size=(5, 4)), "b": RANDOM.normal(size=(2, 3))}
GRADS = [{name: RANDOM.normal(size=x.shape) for name, x in START.items()} for _ in range(3)]
RISING = Schedule(warmup_steps=2, start=0.25, peak=0.75)  # 1/4, 1/2, 3/4: all exact.


def run(*rules):
    """With a rule for each step, or one for all."""
    params, state = START, rules[0].init(START)
    for rule, grads in zip(rules * 3, GRADS, strict=False):
        params, state = rule.step(params, grads, state)
    return np.concatenate([x.ravel() for x in params.values()])


def floats(kind):
    for name, default in kind._defaults().items():
        if isinstance(default, float) and name not in ("lr", "clip_eps"):
            yield kind, name


@pytest.mark.sampled(8)
@pytest.mark.parametrize(
    ("kind", "name"), [x for kind in (*BUILT_IN.values(), NovoGrad) for x in floats(kind)]
)
def test_the_value_at_each_step_is_the_setting(kind, name):
    try:
        each = [kind(**{name: x}) for x in (0.25, 0.5, 0.75)]
    except ValueError:
        each = []
    if not each or each[0].slots != each[1].slots:
        with pytest.raises(ValueError, match=name):
            kind(**{name: RISING})
    else:
        np.testing.assert_array_equal(run(kind(**{name: RISING})), run(*each))


def test_one_of_the_betas_in_a_partition_with_no_decay():
    def whole(x):
        first = AdamW(betas=(0.9, x), weight_decay=x)
        return Partition([Part(first, "w"), Signum(beta=x, weight_decay=x)], no_decay=["b"])

    np.testing.assert_array_equal(run(whole(RISING)), run(*map(whole, (0.25, 0.5, 0.75))))


def test_an_lr_that_is_a_schedule_is_its_peak_times_a_factor():
    rule = AdamW(lr=Schedule("cosine", 9, warmup_steps=2, start=0.125, peak=0.5))
    assert rule == AdamW(lr=0.5, schedule=Schedule("cosine", 9, warmup_steps=2, start=0.25))
    joined = Schedule("joined", parts=(Schedule(peak=0.25), Schedule(peak=0.5)), boundaries=(1,))
    np.testing.assert_array_equal(run(SGD(joined)), run(SGD(0.25), SGD(0.5), SGD(0.5)))


def test_other_numbers_compile_nothing():
    rules = [AdamW(weight_decay=Schedule("cosine", n, peak=x)) for n, x in [(9, 1.0), (70, 0.3)]]
    assert program_for(rules[0], "float32") is program_for(rules[1], "float32")


def test_json_pickles_and_repr_hold_it():
    rule = Partition([AdamW(betas=(RISING, 0.5), weight_decay=RISING)])
    text = rule.to_json()
    assert json.loads(text)["parts"][0]["rule"]["betas"][0]["peak"] == 0.75
    assert Rule.from_json(text) == pickle.loads(pickle.dumps(rule)) == eval(repr(rule)) == rule


class Derived(Signum, name="tests.Derived"):
    twice: float = 0.0

    def __post_init__(self):
        super().__post_init__()
        object.__setattr__(self, "twice", 2 * self.beta)


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        (AdamW, {"betas": (0.9, Schedule(warmup_steps=9))}, r"betas\[1\] must lie in .*got 1.0"),
        (SGD, {"momentum": Schedule("linear", 9, peak=0.5, end=1.5)}, "got 1.5.*at its highest"),
        (Lion, {"caution_floor": Schedule("inverse_sqrt", timescale=9)}, "greater than 0"),
        (Muon, {"momentum": Schedule(), "momentum_form": "corrected"}, "below 1"),
        (Muon, {"ns_steps": Schedule(peak=5)}, "ns_steps cannot be a Schedule"),
        (AdamW, {"betas": RISING}, "betas must be a tuple"),
        (AdamW, {"lr": RISING, "schedule": RISING}, "keep one"),
        (AdamW, {"eps": {"kind": "cosine", "steps": 9}}, "has no 'steps'"),
        (Adagrad, {"initial_accumulator_value": RISING}, "how a slot starts"),
        (Derived, {"beta": RISING}, "beta cannot be a Schedule, as it decides twice"),
        (Partition, {"parts": [SGD()], "weight_decay": RISING}, "give it to the parts"),
    ],
)
def test_a_schedule_that_does_not_fit_is_refused(kind, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kind(**settings)


class DecayInASum(ex.Rule, name="tests.DecayInASum"):
    def update(self, p, g, s):
        d = g + self.weight_decay * p
        return -self.lr * d / ex.sum(d, over="model")


def test_cautious_decay_is_refused_where_its_mask_would_depend_on_itself():
    with pytest.raises(TypeError, match="no sum over the model may read a cautious"):
        run(DecayInASum(weight_decay=0.1, decay="cautious"))


class OwnChoices(ex.Rule, name="tests.OwnChoices"):
    decay: Literal["l2", "decoupled"] = "decoupled"

    def update(self, p, g, s):
        return -self.lr * (g + self.weight_decay * p if self.decay == "decoupled" else g)


@pytest.mark.sampled(8)
@pytest.mark.parametrize(
    "kind", [Signum, NovoGrad, OwnChoices, *(x for n, x in BUILT_IN.items() if n != "Lamb")]
)
def test_cautious_decay_spares_the_weights_that_the_step_moves_outwards(kind):
    """Lamb's decay also moves its ratio, so it has a formula in `test_trajectories.py`."""
    p, g = START["w"], GRADS[0]["w"] * (np.arange(4) > 0)

    def after(**settings):
        rule = kind(lr=0.01, **settings)
        return rule.step(p, g, rule.init(p))[0]

    bare, full = (after(weight_decay=x, decay="decoupled") for x in (0.0, 0.5))
    is_spared = (bare - p) * p > 0
    assert 0 < is_spared.sum() < p.size
    assert (bare != full).all()
    cautious = after(weight_decay=0.5, decay="cautious")
    np.testing.assert_allclose(cautious, np.where(is_spared, bare, full), rtol=1e-15)
