"""Schedule-Free in snapshots, `convert`, `audit` and `diff`, ours and each library's."""

from functools import partial

import keras
import optax
import pytest
import schedulefree
import torch

import lion_jax
import lion_tf
import lion_torch
from lion_core import ScheduleFreeAdamW, Snapshot
from lion_porting.convert import convert

from . import test_audit_jax, test_audit_keras
from .audited import EVERY, assert_faults, audited, network, slow
from .network import START, JaxRun, KerasRun, TorchRun, assert_same_weights, distance
from .test_diff_ports import diff, settings, torch_run
from .test_round_trip import travel

__all__ = ["diff"]  # A fixture.

SETTINGS = {"weight_decay": 0.1, "warmup_steps": 7}
RULE = ScheduleFreeAdamW(0.05, **SETTINGS)


def authors(params, lr=0.05, **more):
    params = [x[-1] if isinstance(x, tuple) else x for x in params]
    (optimizer := schedulefree.AdamWScheduleFree(params, lr, **SETTINGS | more)).train()
    return optimizer


def stock_optax(weights=START):
    rule = ScheduleFreeAdamW(0.05, like="optax", **SETTINGS)
    return JaxRun(optax.contrib.schedule_free_adamw(0.05, **SETTINGS), rule, weights)


def stock_keras(weights=START):
    return KerasRun(keras.optimizers.ScheduleFreeAdamW(0.05, **SETTINGS), weights)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:the restored run")
def test_a_run_travels_through_all_frameworks(tmp_path):
    stations = [lambda w, kind=kind: kind.ours(RULE, w) for kind in (JaxRun, KerasRun, TorchRun)]
    moved = travel(TorchRun.ours(RULE), stations, tmp_path / "run.safetensors")
    assert_same_weights(moved, TorchRun.ours(RULE).train(0, 12).weights)


@pytest.mark.filterwarnings("error:the restored run")
@pytest.mark.parametrize("steps", [0, 5])
@pytest.mark.parametrize(
    "stock", [partial(TorchRun, authors), slow(stock_optax), slow(stock_keras)]
)
def test_our_run_moves_to_stock_and_back(stock, steps):
    ours = TorchRun.ours(rule := stock().snapshot().recipe).train(0, steps)
    theirs = stock(weights=ours.weights).restore(ours.snapshot()).train(steps, 8)
    back = TorchRun.ours(rule, theirs.weights).restore(theirs.snapshot()).train(8, 12)
    assert distance(back.weights, stock().train(0, 12).weights) < 1e-4


@pytest.mark.filterwarnings("ignore:the checkpoint does not say")
def test_the_authors_eval_mode_gives_the_training_weights(tmp_path):
    run = TorchRun(authors).train(0, 5)
    expected = run.snapshot()
    run.optimizer.eval()
    saved = {"model": run.model.state_dict(), "optimizer": run.optimizer.state_dict()}
    torch.save(saved, tmp_path / "run.pt")
    assert distance(run.weights, expected.weights) > 0.01
    for snap in (run.snapshot(), convert(tmp_path / "run.pt", order="model")):
        assert (snap.recipe, snap.count) == (expected.recipe, 5)
        assert distance(snap.weights, expected.weights) < 1e-5


def test_a_smaller_file_keeps_z(tmp_path):
    model = torch.nn.Linear(20, 20)
    model(torch.ones(20)).sum().backward()
    (optimizer := authors(model.parameters())).step()
    lion_torch.snapshot(optimizer, model).save(tmp_path / "run", slot_dtype="int8")
    snap = Snapshot.load(tmp_path / "run")
    assert [snap._slot(x)["weight"].dtype for x in ("z", "exp_avg_sq")] == ["float32", "int8"]


@pytest.mark.parametrize("resume", [0, slow(9)])
@pytest.mark.parametrize("kind", [partial(lion_torch.from_rule, RULE), authors])
def test_a_healthy_run_passes_its_audit(kind, resume):
    audit = audited(kind((model := network()).parameters()), model, resume=resume)
    assert audit.passed, str(audit)


def test_an_audit_finds_another_lr():
    optimizer = authors((model := network()).parameters(), lr=0.1)
    assert_faults(audited(optimizer, model, RULE), EVERY, "")


@pytest.mark.slow
def test_audits_in_jax_and_keras():
    lr, rule = optax.linear_schedule(0.001, 0.05, 9), ScheduleFreeAdamW(like="optax")
    stock = lion_jax.audit(optax.contrib.schedule_free_adamw(lr), rule, learning_rate=lr)
    test_audit_jax.train(stock)
    for audit in (
        test_audit_jax.audited(lion_jax.from_rule(RULE)),
        test_audit_jax.audited(lion_jax.schedule_free_adamw(lr, like="optax")),
        stock,
        test_audit_keras.fitted(lion_tf.from_rule(RULE)),
        test_audit_keras.fitted(keras.optimizers.ScheduleFreeAdamW(0.05), run_eagerly=True),
    ):
        assert audit.passed, str(audit)


@pytest.mark.slow
def test_diff_tells_rounding_from_another_setting(diff, tmp_path):
    def ours(params, **more):
        return lion_torch.ScheduleFreeAdamW(params, 0.005, **SETTINGS | more)

    baseline = torch_run(tmp_path / "theirs", partial(authors, lr=0.005))
    assert diff(baseline, torch_run(tmp_path / "same", ours))["verdict"] == "rounding"
    report = diff(baseline, torch_run(tmp_path / "other", partial(ours, warmup_steps=3)))
    assert (report["verdict"], settings(report)) == ("formula", {"warmup_steps": (7, 3)})
