"""`identify` on stock optimizers, on home-made ones, and on some that no rule reproduces."""

import json
from functools import partial

import keras
import numpy as np
import optax
import prodigyopt
import pytest
import torch

from conformance.tests import homemade, stock, wrong
from lion_conformance import identify
from lion_core import (
    SGD,
    Adagrad,
    Adam,
    AdamW,
    AdEMAMix,
    Clip,
    Lamb,
    Lion,
    NoDecay,
    RMSprop,
    Rule,
    Yogi,
)
from lion_porting.differences import differences
from tests.support import timm_optim
from tests.support.command import main

ODD = {"lr": 0.0137, "betas": (0.83, 0.9713)}
ODD_EPS = {**ODD, "eps": 3.3e-5, "eps_in_root": True}
HOMEMADE = homemade.__name__


STOCK = [
    (partial(torch.optim.AdamW, amsgrad=True), AdamW(amsgrad=True, like="torch")),
    (partial(torch.optim.Adagrad, lr_decay=0.01), Adagrad(lr_decay=0.01, like="torch")),
    (
        partial(torch.optim.SGD, momentum=0.9, dampening=0.1, weight_decay=5e-4),
        SGD(momentum=0.9, dampening=0.1, weight_decay=5e-4, like="torch"),
    ),
    (timm_optim.load("lamb").Lamb, Lamb(like="timm")),
    (timm_optim.load("rmsprop_tf").RMSpropTF, RMSprop(like="timm")),
    (keras.optimizers.AdamW, AdamW(like="keras")),
    (optax.adagrad(0.02), Adagrad(0.02, like="optax")),
    (optax.contrib.ademamix(0.02, b3=0.99), AdEMAMix(0.02, (0.9, 0.999, 0.99), like="optax")),
]
for each in stock.ALL:
    if each.like == "torch" and each.kind not in {type(rule) for _, rule in STOCK}:
        STOCK.append((each.load(), each.kind(like="torch")))


@pytest.mark.sampled(4)
@pytest.mark.parametrize(("target", "rule"), STOCK, ids=[repr(rule) for _, rule in STOCK])
def test_a_stock_optimizer_gets_its_dialect(target, rule):
    found = identify(target)
    assert (found.rule, found.rule.like, found.dialects[0]) == (rule, rule.like, rule.like)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("target", "rule"),
    [
        (partial(homemade.adam, l2=0.0042), Adam(**ODD_EPS, weight_decay=0.0042)),
        (
            partial(homemade.adam, decoupled=0.071, limit=0.37, sign=-1),
            AdamW(**ODD_EPS, weight_decay=0.071, clip=Clip(global_norm=0.37), maximize=True),
        ),
        (partial(homemade.lion, limit=1.7), Lion(**ODD, weight_decay=0.27, clip=Clip(value=1.7))),
        (
            partial(homemade.sgd, decays=lambda p: p.ndim > 1),
            SGD(0.0137, 0.83, weight_decay=0.0021, no_decay=NoDecay(max_rank=1)),
        ),
    ],
    ids=lambda value: repr(value) if isinstance(value, Rule) else "",
)
def test_a_home_made_optimizer_gets_clean_values(target, rule):
    found = identify(target)
    assert differences(found.rule, rule, "float64") == ()
    assert type(found.rule) is type(rule)
    if getattr(rule, "eps_in_root", False):
        assert (found.rule.like, found.dialects) == (None, ())


def test_what_cannot_be_told_apart_is_said():
    fixed = identify(optax.sgd(0.1, momentum=0.9))
    assert fixed.undetermined == ("lr_in_buffer",)
    assert set(fixed.dialects) == {"optax", "torch", "keras", "tff"}
    free = identify(partial(optax.sgd, momentum=0.9))
    assert free.undetermined == ()
    assert "keras" not in free.dialects
    assert "no lr of its own" in str(free)


@pytest.mark.parametrize(
    ("target", "nearest"),
    [(partial(homemade.adam, power=0.45), Adam | Yogi), (partial(homemade.lion, inside=0.1), Lion)],
)
def test_an_outsider_has_no_rule(target, nearest):
    found = identify(target)
    assert found.rule is None
    assert isinstance(found.nearest, nearest)
    assert repr(found.nearest) in str(found)


def test_a_warm_up_is_pointed_out():
    found = identify(partial(homemade.sgd, lr=0.5, factor=lambda t: min(1, t / 4)))
    assert (found.rule, found.nearest) == (None, SGD(0.5, 0.83))
    assert "step to step: 0.125, 0.25, 0.375, 0.5, 0.5" in found.notes[0]


def test_the_confirmation_sees_what_the_probes_do_not():
    found = identify(partial(homemade.sgd, factor=lambda t: 1 if t < 40 else 0.99))
    assert (found.rule, found.nearest) == (None, SGD(0.0137, 0.83))
    assert "at step 40" in found.notes[0]


def test_a_target_that_only_runs_in_float32():
    def step(params, grads, state, lr=0.3):
        assert all(param.dtype == np.float32 for param in params.values())
        return homemade.sgd(params, grads, state, np.float32(lr))

    assert differences(identify(step).rule, SGD(0.3, 0.83), "float64") == ()


@pytest.mark.parametrize(
    ("target", "error", "message"),
    [
        (3, TypeError, "got a int"),
        (keras.optimizers.SGD(), TypeError, "pass its class"),
        (torch.optim.LBFGS, TypeError, "LBFGS failed in a step"),
        (partial(torch.optim.SGD, momentum=-1), TypeError, "cannot build SGD"),
        (lambda params, grads, state: ({}, state), TypeError, "turned parameters of shapes"),
        (lambda params, grads, state: (params, state), ValueError, "moved no weight"),
        (lambda p, g, s: ({name: p[name] * np.nan for name in p}, s), ValueError, "finite"),
    ],
)
def test_a_bad_target_is_refused(target, error, message):
    with pytest.raises(error, match=message):
        identify(target)


def test_the_command(capsys):
    assert main(["identify", "torch.optim.SGD(lr=0.1, momentum=0.5)"]) == 0
    assert capsys.readouterr().out.startswith("SGD(lr=0.1, momentum=0.5, like='torch')\n")
    assert main(["identify", "nowhere:step"]) == 2
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("\n")) == ("", 1)


def test_the_command_as_json(capsys):
    assert main(["identify", f"{HOMEMADE}:chatty", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["version"], report["exit_code"]) == (1, 0)
    assert differences(Rule.from_json(json.dumps(report["rule"])), SGD(0.25)) == ()

    assert main(["identify", "torch.optim:Rprop", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert report["rule"] is None
    assert report["error"] > 0.01


@pytest.mark.parametrize(
    ("target", "rule"),
    [
        (optax.adamw, AdamW(like="optax", slot_dtype={"exp_avg": "bfloat16"})),
        pytest.param(
            optax.lion, Lion(1e-3, like="optax", slot_dtype="bfloat16"), marks=pytest.mark.slow
        ),
        pytest.param(
            partial(optax.adam, learning_rate=2.5e-4, b1=0.85, b2=0.95),
            Adam(2.5e-4, (0.85, 0.95), like="optax", slot_dtype={"exp_avg": "bfloat16"}),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_slots_in_16_bits(target, rule):
    assert identify(partial(target, mu_dtype="bfloat16")).rule == rule


def test_a_lion_whose_sign_of_zero_is_one_is_named_as_that():
    settings = {"lr": 1e-3, "betas": (0.9, 0.99), "weight_decay": 0.0}
    found = identify(partial(wrong.lion, **settings, fault="sign of zero"))
    assert (found.rule, found.nearest) == (None, Lion(1e-3))
    assert "it takes sign(0) as 1." in str(found)


@pytest.mark.slow
def test_prodigy_is_said_not_to_be_tried():
    """Until its `d` grows, it is Adam under a schedule."""
    found = identify(prodigyopt.Prodigy)
    assert found.rule is None
    assert "Prodigy" in found.notes[0].partition("are not tried")[0]
