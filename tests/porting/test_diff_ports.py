"""`lion-suite diff` on real ports: without a fault, and with one planted fault of each kind."""

import json
import math
from functools import partial

import jax
import keras
import optax
import pytest
import torch

import lion_core
import lion_jax
import lion_tf
import lion_torch
from tests.support.command import main

from . import ports
from .quick import quick_jit

STEPS, LR, DECAY = 12, 1e-2, 0.1
DATA = ports.batches(STEPS)
COSINE = optax.cosine_decay_schedule(LR, STEPS)
ADAMW = lion_core.AdamW(weight_decay=DECAY, like="optax")


@pytest.fixture
def diff(capsys):
    def run(a, b, *options):
        code = main(["diff", str(a), str(b), "--json", *map(str, options)])
        out, err = capsys.readouterr()
        assert code != 2, err
        report = json.loads(out)
        assert code == report["exit_code"]
        return report

    return run


def place(report):
    return report["verdict"], report["step"]


def settings(report):
    return {each["name"]: (each["a"], each["b"]) for each in report["settings"]}


def torch_run(folder, make, data=DATA, clip=None, **window):
    model = ports.torch_model()
    optimizer = make(model.parameters())
    lion_torch.record(optimizer, folder, model, **window)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(data[0]))
    clipping = partial(torch.nn.utils.clip_grad_norm_, list(model.parameters()), clip or math.inf)
    ports.train_torch(model, optimizer, data, clipping if clip else lambda: None, cosine.step)
    return folder


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    """Stock AdamW in torch, under a cosine."""
    make = partial(torch.optim.AdamW, lr=LR, weight_decay=DECAY)
    return torch_run(tmp_path_factory.mktemp("torch"), make)


def jax_run(
    folder,
    optimizer=None,
    rule=ADAMW,
    schedule=COSINE,
    data=DATA,
    window=None,
    jit=quick_jit,
    **port,
):
    optimizer = optimizer or optax.adamw(schedule, weight_decay=DECAY)
    described = {"rule": rule, "learning_rate": schedule} if rule else {}
    ports.train_jax(
        lion_jax.record(optimizer, folder, **described, **window or {}), data, jit=jit, **port
    )
    return folder


def keras_run(folder, optimizer, model=None, **options):
    model = model or ports.keras_model()
    ports.fit_keras(
        model, optimizer, DATA, lambda: lion_tf.record(optimizer, folder, model), **options
    )
    return folder


def keras_cosine():
    return keras.optimizers.schedules.CosineDecay(LR, STEPS)


def test_sound_ports_differ_only_by_rounding(diff, baseline, tmp_path):
    in_jax = jax_run(tmp_path / "jax", jit=jax.jit)
    ours = lion_tf.AdamW(keras_cosine(), weight_decay=DECAY)
    in_keras = keras_run(tmp_path / "keras", ours, jit_compile=True)
    for a, b in ((baseline, in_jax), (in_jax, in_keras), (in_keras, baseline)):
        report = diff(a, b)
        assert (report["verdict"], report["exit_code"], report["notes"]) == ("rounding", 0, [])
        assert 0 < report["drift"] < 1e-5
    strict = diff(baseline, in_jax, "--identical")
    assert strict["exit_code"] == 1
    assert strict["pairs"] == {
        f"{number}.{ours}": [f"{layer}/{theirs}"]
        for number, layer in zip((0, 2, 4), ports.LAYERS, strict=True)
        for ours, theirs in (("weight", "kernel"), ("bias", "bias"))
    }


def test_an_unstable_run_that_drifts_apart_is_no_fault(diff, tmp_path):
    model, data = ports.torch_model(), ports.batches(60)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.2)
    lion_torch.record(optimizer, tmp_path / "a", model)
    ports.train_torch(model, optimizer, data)
    ports.train_jax(lion_jax.record(lion_jax.adam(0.2), tmp_path / "b"), data)
    report = diff(tmp_path / "a", tmp_path / "b")
    assert report["verdict"] == "rounding"
    assert report["drift"] > 1e-6


def test_other_initial_weights(diff, baseline, tmp_path):
    kernels = ports.weights()
    kernels[1] = ports.weights(seed=5)[1]
    report = diff(baseline, jax_run(tmp_path, kernels=kernels))
    assert (*place(report), report["tensor"]) == ("weights", 1, "2.weight")


def test_a_square_layer_that_was_not_transposed(diff, baseline, tmp_path):
    kernels = ports.weights()
    kernels[1] = kernels[1].T
    report = diff(baseline, jax_run(tmp_path, kernels=kernels))
    assert (*place(report), report["tensor"]) == ("weights", 1, "2.weight")
    assert "transposed" in report["summary"]


def test_a_slightly_different_activation(diff, baseline, tmp_path):
    leaky = partial(ports.jax_loss, activation=partial(jax.nn.leaky_relu, negative_slope=1e-3))
    assert place(diff(baseline, jax_run(tmp_path, loss=leaky))) == ("gradients", 1)


def test_one_wrong_label_late_in_the_run(diff, baseline, tmp_path):
    labels = DATA[1].copy()
    labels[8, 3] = (labels[8, 3] + 1) % 4
    assert place(diff(baseline, jax_run(tmp_path, data=(DATA[0], labels)))) == ("gradients", 9)


@pytest.mark.parametrize("rule", [ADAMW, None])
def test_a_schedule_that_is_one_step_too_long(diff, baseline, tmp_path, rule):
    longer = optax.cosine_decay_schedule(LR, STEPS + 1)
    report = diff(baseline, jax_run(tmp_path, rule=rule, schedule=longer))
    assert place(report) == ("schedule", 2)
    assert settings(report) == {"lr": pytest.approx((float(COSINE(1)), float(longer(1))), rel=2e-5)}


def test_stock_keras_has_another_formula(diff, baseline, tmp_path):
    stock = keras.optimizers.AdamW(keras_cosine(), weight_decay=DECAY, epsilon=1e-8)
    report = diff(baseline, keras_run(tmp_path, stock))
    assert place(report) == ("formula", 1)
    assert settings(report) == {"bias_correction": ("moments", "lr")}


def test_the_formula_of_a_trace_without_a_rule_is_fitted(diff, baseline, tmp_path):
    assert diff(baseline, jax_run(tmp_path / "sound", rule=None))["verdict"] == "rounding"
    wrong = jax_run(tmp_path / "b2", optax.adamw(COSINE, b2=0.99, weight_decay=DECAY), rule=None)
    report = diff(baseline, wrong)
    assert place(report) == ("formula", 2)
    assert settings(report) == {"betas": ([0.9, 0.999], [0.9, 0.99])}


def test_a_run_that_does_not_follow_its_rule_is_blamed(diff, baseline, tmp_path):
    """optax's default decay, where the port was meant to have torch's."""
    report = diff(baseline, jax_run(tmp_path, optax.adamw(COSINE)))
    assert (*place(report), report["side"]) == ("formula", 1, "B")
    assert settings(report)["weight_decay"] == pytest.approx((DECAY, 1e-4), rel=0.1)


def test_clipping_in_the_loop_equals_clipping_in_the_rule(diff, baseline, tmp_path):
    make = partial(torch.optim.AdamW, lr=LR, weight_decay=DECAY)
    clipped = torch_run(tmp_path / "torch", make, clip=0.5)
    ours = lion_jax.adamw(COSINE, weight_decay=DECAY, clip=lion_core.Clip(global_norm=0.5))
    ports.train_jax(lion_jax.record(ours, tmp_path / "jax"), DATA, jit=quick_jit)
    assert diff(clipped, tmp_path / "jax")["verdict"] == "rounding"
    report = diff(baseline, tmp_path / "jax")
    assert (report["verdict"], list(settings(report))) == ("formula", ["clip"])


def test_windows_are_paired_and_replayed(diff, baseline, tmp_path):
    make = partial(torch.optim.AdamW, lr=LR, weight_decay=DECAY)
    latest = torch_run(tmp_path / "torch", make, last=5)
    sound = jax_run(tmp_path / "sound", window={"start": 7})
    for a in (baseline, latest):
        report = diff(a, sound)
        assert report["verdict"] == "rounding"
        assert len(report["notes"]) == 1  # That the windows differ, and nothing about the replay.
    jumps = optax.join_schedules([COSINE, optax.constant_schedule(LR)], [9])
    late = jax_run(tmp_path / "late", schedule=jumps, window={"last": 6})
    assert place(diff(latest, late)) == ("schedule", 10)


def test_a_constraint_that_only_one_side_has(diff, baseline, tmp_path):
    model = ports.keras_model(kernel_constraint=keras.constraints.MaxNorm(0.5))
    report = diff(
        baseline, keras_run(tmp_path, lion_tf.AdamW(keras_cosine(), weight_decay=DECAY), model)
    )
    assert (*place(report), report["tensor"], report["side"]) == ("weights", 2, "4.weight", "B")
