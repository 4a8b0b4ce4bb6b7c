"""Shared slots and sums over the model, in snapshots, `audit` and `diff`."""

from functools import partial

import numpy as np
import optax
import prodigyopt
import pytest
import torch

import lion_jax
import lion_tf
import lion_torch
from lion_core import SGD, Part, Partition, Prodigy, Snapshot
from tests.support.over_model import POOLED, Pooled, PooledRows

from . import ports, test_audit_jax, test_audit_keras
from .audited import EVERY, assert_faults, audited, network, slow
from .network import START, JaxRun, KerasRun, TorchRun, assert_same_weights, distance
from .test_diff_ports import COSINE, STEPS, diff, jax_run, keras_run, place, settings, torch_run
from .test_round_trip import travel

__all__ = ["diff"]  # A fixture.

GROWING = {"d0": 0.01, "d_coef": 30.0, "weight_decay": 0.1}
OPTAX = Prodigy(like="optax", **GROWING)
PARTS = Partition([Part(Pooled(lr=0.2), min_rank=3), Part(SGD(0.1), min_rank=2), Pooled()])


def authors(named, **more):
    return prodigyopt.Prodigy([param for _, param in named], **GROWING | more)


def stock_optax(weights=START):
    theirs = optax.contrib.prodigy(estim_lr0=0.01, estim_lr_coef=30.0, weight_decay=0.1)
    return JaxRun(theirs, OPTAX, weights)


@pytest.mark.filterwarnings("error:the restored run")
@pytest.mark.parametrize(
    "rule", [Prodigy(**GROWING), slow(POOLED.replace(no_decay=None)), slow(PARTS)], ids=repr
)
def test_a_run_travels_through_all_frameworks(rule, tmp_path):
    stations = [lambda w, kind=kind: kind.ours(rule, w) for kind in (JaxRun, KerasRun, TorchRun)]
    moved = travel(TorchRun.ours(rule), stations, tmp_path / "run.safetensors")
    assert_same_weights(moved, TorchRun.ours(rule).train(0, 12).weights)


@pytest.mark.filterwarnings("error:the restored run")
@pytest.mark.parametrize("steps", [0, 5])
@pytest.mark.parametrize(
    "stock",
    [
        partial(TorchRun, authors),
        partial(TorchRun, partial(authors, betas=(0.0, 0.9), growth_rate=1.5)),
        slow(stock_optax),
    ],
)
def test_a_stock_run_moves_to_ours_and_back(stock, steps):
    zeros = START | {"conv.bias": 0 * START["conv.bias"]}  # The authors then keep a single 0.
    theirs = stock(weights=zeros).train(0, steps)
    snap = theirs.snapshot()
    ours = TorchRun.ours(snap.recipe, theirs.weights).restore(snap).train(steps, 8)
    back = stock(weights=ours.weights).restore(ours.snapshot()).train(8, 12)
    assert distance(back.weights, theirs.train(steps, 12).weights) < 1e-4
    assert ours.optimizer.param_groups[0]["d"] > 2 * GROWING["d0"]


def in_two_groups(named, d_coef=30.0, kind=lion_torch.Prodigy):
    params = [param for _, param in named]
    return kind([{"params": params[:2]}, {"params": params[2:], "d_coef": d_coef}], **GROWING)


@pytest.mark.parametrize("kind", [TorchRun, slow(JaxRun), slow(KerasRun)])
def test_copies_that_disagree_are_refused(kind):
    run = TorchRun(partial(in_two_groups, d_coef=90.0)).train(0, 5)
    with pytest.raises(ValueError, match=r"keeps one 'd' for all its tensors, but the snapshot"):
        kind.ours(Prodigy(**GROWING), run.weights).restore(run.snapshot())


def test_each_group_gets_its_own_copy():
    make = partial(in_two_groups, d_coef=90.0)
    run = TorchRun(make).train(0, 5)
    moved = TorchRun(make, run.weights).restore(run.snapshot()).train(5, 8)
    assert_same_weights(moved.weights, run.train(5, 8).weights)


@pytest.mark.filterwarnings("ignore:the restored run")
def test_a_skipped_group_goes_on_from_the_models_d():
    run = TorchRun(in_two_groups).train(0, 5)
    skipped = dict.fromkeys(["tokens.weight", "conv.weight"])
    new = TorchRun(in_two_groups, run.weights).restore(run.snapshot(), mapping=skipped)
    assert [x["d"] for x in new.optimizer.param_groups] == [run.optimizer.param_groups[0]["d"]] * 2


def test_a_smaller_file_keeps_the_first_weights(tmp_path):
    TorchRun.ours(Prodigy()).train(0, 2).snapshot().save(tmp_path / "run", slot_dtype="bfloat16")
    snap = Snapshot.load(tmp_path / "run")
    assert snap._slot("s")["after.weight"].dtype.name == "bfloat16"
    np.testing.assert_array_equal(snap._slot("p0")["after.weight"], START["after.weight"])


def on_one_batch(optimizer, model, expect=None, **how):
    """So that `d` grows from the start."""
    torch.manual_seed(1)
    return audited(optimizer, model, expect, after=partial(torch.manual_seed, 1), **how)


@pytest.mark.parametrize("kind", [lion_torch.Prodigy, prodigyopt.Prodigy])
@pytest.mark.parametrize(
    ("more", "resume"),
    [
        ({"d0": 1e-4}, 0),
        slow({"weight_decay": 0.5, "use_bias_correction": True, "safeguard_warmup": True}, 40),
        slow({"d0": 1e-4, "betas": (0.0, 0.99), "growth_rate": 1.1}, 2),
    ],
)
def test_a_healthy_prodigy_passes(kind, more, resume):
    model = network()
    audit = on_one_batch(kind(model.parameters(), **more), model, resume=resume)
    assert audit.passed, str(audit)


@pytest.mark.parametrize("dtype", [torch.float32, slow(torch.bfloat16)])
@pytest.mark.parametrize("kind", [lion_torch.Prodigy, prodigyopt.Prodigy])
def test_its_defaults_show_no_wrong_formula(kind, dtype):
    model = network(dtype)
    faults = on_one_batch(kind(model.parameters()), model).faults
    is_lossy = kind is prodigyopt.Prodigy and dtype == torch.bfloat16
    assert {"lost to rounding" in x.cause for x in faults} == ({True} if is_lossy else set())


@pytest.mark.parametrize("rule", [slow(Pooled(lr=0.5)), slow(PooledRows(lr=10.0))], ids=repr)
def test_a_users_rule_passes(rule):
    model = network()
    audit = audited(lion_torch.from_rule(rule, model), model)
    assert audit.passed, str(audit)


def test_another_d_coef_is_named():
    model = network()
    optimizer = prodigyopt.Prodigy(model.parameters(), d0=1e-4, d_coef=2.0)
    audit = on_one_batch(optimizer, model, Prodigy(d0=1e-4))
    assert_faults(audit, EVERY, "fits d_coef=2.0 in place of 1.0")


class GroupByGroup(prodigyopt.Prodigy):
    def step(self):
        for group in (groups := self.param_groups):
            self.param_groups = [group]
            super().step()
        self.param_groups = groups


def test_a_d_for_each_group_is_found():
    model = network()
    optimizer = in_two_groups(model.named_parameters(), kind=GroupByGroup)
    assert_faults(audited(optimizer, model), EVERY, "where sums over the whole model give")


def test_a_hidden_state_is_not_judged():
    model = network()
    inner = prodigyopt.Prodigy(model.parameters(), d0=1e-4)
    outer = torch.optim.Optimizer(model.parameters(), {"lr": 1.0})
    outer.inner, outer.step = inner, inner.step
    audit = on_one_batch(outer, model, Prodigy(d0=1e-4))
    assert not audit.faults
    assert all("sums over the model are not known" in x.cause for x in audit.unjudged)
    assert {x.tensor for x in audit.unjudged} == EVERY


@pytest.mark.slow
def test_audits_in_jax_and_keras():
    theirs = partial(optax.contrib.prodigy, estim_lr0=0.01, weight_decay=0.1)
    rule = OPTAX.replace(d_coef=3000.0)
    for audit in (
        test_audit_jax.audited(lion_jax.from_rule(rule)),
        test_audit_jax.audited(theirs(estim_lr_coef=3000.0), rule),
        test_audit_keras.fitted(lion_tf.Prodigy(**GROWING)),
    ):
        assert audit.passed, str(audit)
    audit = test_audit_jax.audited(theirs(estim_lr_coef=6000.0), rule)
    assert_faults(audit, ["w", "b"], "fits d_coef=6000.0")


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    make = partial(prodigyopt.Prodigy, d0=1e-3, d_coef=4.0, use_bias_correction=True)
    return torch_run(tmp_path_factory.mktemp("torch"), make)


def test_diff_tells_rounding_from_another_setting(diff, baseline, tmp_path):
    make = partial(lion_torch.Prodigy, d0=1e-3, d_coef=4.0, use_bias_correction=True)
    report = diff(baseline, torch_run(tmp_path / "same", make))
    assert (report["verdict"], report["notes"]) == ("rounding", [])
    report = diff(baseline, torch_run(tmp_path / "other", partial(make, d_coef=2.0)))
    assert (report["verdict"], settings(report)) == ("formula", {"d_coef": (4.0, 2.0)})


@pytest.mark.slow
def test_diff_across_frameworks(diff, baseline, tmp_path):
    rule, cosine = (
        Prodigy(d0=1e-3, d_coef=4.0, like="optax"),
        lambda count: COSINE(count) / COSINE(0),
    )
    theirs = partial(optax.contrib.prodigy, cosine, estim_lr0=1e-3, estim_lr_coef=4.0)
    in_jax = jax_run(tmp_path / "jax", theirs(), rule, cosine)
    schedule = ports.keras.optimizers.schedules.CosineDecay(1.0, STEPS)
    ours = lion_tf.Prodigy(schedule, d0=1e-3, d_coef=4.0, use_bias_correction=True)
    late = jax_run(tmp_path / "late", theirs(), rule, cosine, window={"start": 6})
    for other in (in_jax, keras_run(tmp_path / "keras", ours), late):
        report = diff(baseline, other)
        assert report["verdict"] == "rounding", report
        assert not any("own rule" in note for note in report["notes"])
    unstated = jax_run(tmp_path / "safe", theirs(safeguard_warmup=True), None)
    report = diff(baseline, unstated)
    assert (place(report)[0], settings(report)) == (
        "formula",
        {"safeguard_warmup": (False, True)},
    )
