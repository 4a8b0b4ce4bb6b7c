"""Muon and Adafactor follow each library, on a float64 problem with matrices."""

import sys
from functools import cache, partial
from unittest import mock

import jax
import numpy as np
import optax
import pytest
import torch
from keras import optimizers
from pytorch_optimizer import NorMuon
from transformers import Adafactor as TransformersAdafactor

from lion_core import Adafactor, Muon
from tests.support import timm_optim

from .libraries import run_keras, run_optax, run_torch
from .stream import LR_FACTORS, Problem, gaps, reference


def problem(**shapes):
    """Tensors of very different sizes. One has gradients so small that every eps counts."""
    rng, start, grads = np.random.default_rng(0), {}, [{} for _ in LR_FACTORS]
    sizes = [(1, 1), (1e-4, 30), (3, 1e-8), (1, 1e-17)]
    for at, (name, shape) in enumerate(shapes.items()):
        weight, gradient = sizes[at % len(sizes)]
        start[name] = weight * rng.normal(size=shape)
        for step, scale in zip(grads, rng.lognormal(size=len(grads)), strict=True):
            step[name] = gradient * scale * rng.normal(size=shape)
    return Problem(start, grads)


def outputs_last(run):
    """A library that holds each kernel's outputs last, on a problem that has them first."""

    def moved(tensors, source, to):
        return {name: np.moveaxis(x, source, to).copy() for name, x in tensors.items()}

    def runner(*args, problem, **kwargs):
        own = Problem(moved(problem.start, 0, -1), [moved(g, 0, -1) for g in problem.grads])
        return [moved(step, -1, 0) for step in run(*args, problem=own, **kwargs)]

    return runner


def torch_muon(**arguments):
    with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):  # Its one narrowing.
        return run_torch(torch.optim.Muon, **arguments)


def timm_muon(**arguments):
    module = timm_optim.load("muon")
    wide = partial(module.zeropower_via_newtonschulz, dtype=torch.float64)
    with mock.patch.object(module, "zeropower_via_newtonschulz", wide):
        return run_torch(module.Muon, **arguments)


def normuon(**arguments):
    module = sys.modules[NorMuon.__module__]
    wide = partial(module.zero_power_via_newton_schulz_5, dtype=torch.float64)

    def build(groups, **settings):
        optimizer = NorMuon([x | {"use_muon": True} for x in groups], foreach=False, **settings)
        optimizer.defaults["lr"] = optimizer.param_groups[0]["lr"]
        return optimizer

    with mock.patch.object(module, "zero_power_via_newton_schulz_5", wide):
        return run_torch(build, **arguments)


def optax_muon(**arguments):
    return outputs_last(run_optax)(optax.contrib.muon, 1e-3, **arguments)


def transformers_adafactor(**arguments):
    """With its relative step it has no lr, and ours stays at its default."""
    return run_torch(TransformersAdafactor, **arguments)


keras_muon = partial(outputs_last(run_keras), optimizers.Muon)
torch_adafactor = partial(run_torch, torch.optim.Adafactor)
keras_adafactor = partial(run_keras, optimizers.Adafactor)
optax_adafactor = partial(run_optax, optax.adafactor, 1e-2)

MATRICES = problem(tall=(12, 5), wide=(4, 9), square=(6, 6))
CONVOLUTION = problem(kernel=(10, 2, 3, 1), wide=(4, 3, 2))
STACKED = problem(layers=(8, 3, 5), wide=(2, 4, 6))
ALL_RANKS = problem(tall=(9, 5), bias=(7,), kernel=(6, 2, 5, 3), faint=(3, 4), scalar=())
LARGE = problem(large=(128, 130), small=(127, 130), kernel=(130, 2, 128), faint=(3, 4))
FIXED_LR = Problem(ALL_RANKS.start, ALL_RANKS.grads, (1.0,) * len(LR_FACTORS))

ROWS = [(3.0, -4.0, 1.5), (2.0, -1.5, 0.5)]
NUMBERS = optax.contrib.MuonDimensionNumbers
RMS = {"adjust_lr_fn": "match_rms_adamw"}
FAST = {"relative_step": False, "scale_parameter": False}

#: A dialect, its stock optimizer, a problem, and the arguments: of both, ours, and theirs.
MUON = [
    ("torch", torch_muon, MATRICES, {}, {}, {}),
    ("torch", torch_muon, MATRICES, {"nesterov": False, "ns_steps": 3, "eps": 1e-3, **RMS}, {}, {}),
    ("torch", torch_muon, MATRICES, {"momentum": 0.5, "ns_coefficients": ROWS[0]}, {}, {}),
    ("timm", timm_muon, MATRICES, {}, {}, {}),
    ("timm", timm_muon, CONVOLUTION, {"adjust_lr_fn": "rms_to_rms", "weight_decay": 0.1}, {}, {}),
    (
        "timm",
        timm_muon,
        MATRICES,
        {"ns_coefficients": ROWS, "nesterov": True},
        {"adjust_lr_fn": "none"},
        {"adjust_lr_fn": None},
    ),
    ("timm", timm_muon, MATRICES, {"ns_coefficients": "polar_express", "ns_steps": 9}, {}, {}),
    (
        "timm",
        normuon,
        CONVOLUTION,
        {"nesterov": True},
        {"normuon_beta": 0.9, "ns_coefficients": "polar_express", "adjust_lr_fn": "original"},
        {"beta2": 0.9, "ns_coeffs": "polar_express"},
    ),
    ("optax", optax_muon, MATRICES, {}, {}, {}),
    (
        "optax",
        optax_muon,
        MATRICES,
        {"nesterov": False, "weight_decay": 0.1},
        {"target_rms": 0.3, **RMS},
        {"consistent_rms": 0.3},
    ),
    (
        "optax",
        optax_muon,
        CONVOLUTION,
        {},
        {},
        {
            "muon_weight_dimension_numbers": {
                "kernel": NUMBERS((0, 1, 2), 3),
                "wide": NUMBERS((0, 1), 2),
            }
        },
    ),
    (
        "optax",
        optax_muon,
        STACKED,
        {},
        {"batch_axes": 1},
        {"muon_weight_dimension_numbers": NUMBERS(1, 2)},
    ),
    ("keras", keras_muon, MATRICES, {}, {}, {}),
    (
        "keras",
        keras_muon,
        MATRICES,
        {"nesterov": False},
        {"adjust_lr_fn": "none"},
        {"rms_rate": None},
    ),
]
ADAFACTOR = [
    ("torch", torch_adafactor, ALL_RANKS, {}, {}, {}),
    (
        "torch",
        torch_adafactor,
        ALL_RANKS,
        {"lr": 0.5, "beta2_decay": -0.5, "d": 1.125, "weight_decay": 0.1, "maximize": True},
        {"eps1": 1e-6, "eps2": 0.1},
        {"eps": (1e-6, 0.1)},
    ),
    ("optax", optax_adafactor, LARGE, {}, {}, {}),
    (
        "optax",
        partial(run_optax, optax.adafactor, 0.5),
        ALL_RANKS,
        {"min_dim_size_to_factor": 5, "momentum": 0.75},
        {"lr": 0.5, "weight_decay": 0.01, "d": None},
        {"weight_decay_rate": 0.01, "clipping_threshold": None, "dtype_momentum": "float64"},
    ),
    (
        "optax",
        optax_adafactor,
        LARGE,
        {},
        {"factor": "none", "scale_parameter": False},
        {"factored": False, "multiply_by_parameter_scale": False},
    ),
    ("keras", keras_adafactor, ALL_RANKS, {}, {}, {}),
    (
        "keras",
        keras_adafactor,
        ALL_RANKS,
        {"weight_decay": 0.25},
        {"lr": 0.5},
        {"learning_rate": 0.5},
    ),
    ("transformers", transformers_adafactor, FIXED_LR, {}, {}, {}),
    ("transformers", transformers_adafactor, FIXED_LR, {"warmup_init": True}, {}, {}),
    ("transformers", transformers_adafactor, FIXED_LR, {"weight_decay": 0.1}, {}, {}),
    (
        "transformers",
        transformers_adafactor,
        ALL_RANKS,
        {"lr": 0.5, "weight_decay": 0.1, **FAST},
        {"momentum": 0.9},
        {"beta1": 0.9},
    ),
]
CASES = [
    (kind(like=like, **both, **ours), cache(partial(run, problem=on, **both, **theirs)), on)
    for kind, cases in ((Muon, MUON), (Adafactor, ADAFACTOR))
    for like, run, on, both, ours, theirs in cases
]


def tolerance(rule):
    """Of the distance travelled. Keras rounds its numbers through float32, and optax the rate."""
    return (
        1e-5 if rule.like == "keras" or (rule._name, rule.like) == ("Adafactor", "optax") else 1e-9
    )


def gap(rule, stock, on):
    return max(gaps(stock(), reference(rule, on), on).values())


def marked(case):
    """optax takes seconds to compile its Muon, so CI has only the plain one."""
    rule = case[0]
    is_slow = (type(rule), rule.like) == (Muon, "optax") and case is not PLAIN_OPTAX_MUON
    return pytest.param(*case, id=repr(rule), marks=[pytest.mark.slow] * is_slow)


PLAIN_OPTAX_MUON = next(case for case in CASES if case[0] == Muon(like="optax"))


@pytest.mark.parametrize(("rule", "stock", "on"), [marked(case) for case in CASES])
def test_the_rule_follows_the_library(rule, stock, on):
    assert gap(rule, stock, on) <= tolerance(rule)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("kind", "like", "setting"),
    [
        (kind, like, setting)
        for kind in (Muon, Adafactor)
        for like in kind.dialects
        for setting, value in kind._preset(like).items()
        # These runs neither clip nor round to float32.
        if value != getattr(kind(), setting) and setting not in ("clip_eps", "precision")
    ],
)
def test_each_setting_of_a_dialect_is_needed(kind, like, setting):
    own = (case for case in CASES if (type(case[0]), case[0].like) == (kind, like))
    assert any(
        gap(rule.replace(**{setting: getattr(kind(), setting)}), stock, on) > 100 * tolerance(rule)
        for rule, stock, on in own
    )


def test_in_float32_optaxs_muon_needs_its_precision():
    g = np.random.default_rng(0).standard_normal((24, 40), np.float32)
    stock, rule = optax.contrib.muon(1.0), Muon(1.0, out_axes=-1, like="optax")
    theirs = jax.jit(lambda g: stock.update(g, stock.init(g), g)[0])(g)
    gaps = [
        np.linalg.norm(own.step(0 * g, g, own.init(g))[0] - theirs) / np.linalg.norm(theirs)
        for own in (rule, rule.replace(precision="bfloat16"))
    ]
    assert gaps[0] < 1e-3 < gaps[1]
