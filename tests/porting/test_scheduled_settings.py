"""Scheduled settings and cautious decay, through each adapter and each tool."""

import io
import json
import pickle

import keras
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as dcp_state

import lion_conformance
import lion_jax.optax
import lion_tf.optimizers
import lion_torch
from lion_conformance._cli import main
from lion_core import SGD, AdamW, Muon, NoDecay, Part, Partition, Schedule, Snapshot

from . import test_audit_jax, test_audit_keras
from .audited import EVERY, assert_faults, audited, matrices, network, slow
from .network import START, JaxRun, KerasRun, TorchRun, assert_same_weights, random_tensors
from .test_round_trip import travel

pytestmark = pytest.mark.filterwarnings("error:the restored run")

RISING = Schedule(warmup_steps=8, peak=0.5)
FALLING = Schedule("cosine", 11, peak=0.9, end=0.5)
SETTINGS = {"betas": (FALLING, 0.99), "weight_decay": RISING, "decay": "cautious"}
RULE = AdamW(0.01, **SETTINGS)
BY_PARTS = Partition(
    [Part(SGD(0.1, RISING), min_rank=3), RULE.replace(no_decay=NoDecay(max_rank=1))]
)


def reference(rule, steps):
    params, state = START, rule.init(START)
    for step in range(steps):
        params, state = rule.step(params, random_tensors(step), state)
    return params


@pytest.mark.parametrize("rule", [slow(RULE), BY_PARTS])
def test_a_run_through_every_framework_ends_at_the_references_values(rule, tmp_path):
    stations = [lambda w, kind=kind: kind.ours(rule, w) for kind in (JaxRun, KerasRun, TorchRun)]
    moved = travel(TorchRun.ours(rule), stations, tmp_path / "run")
    assert_same_weights(moved, reference(rule, 12))
    assert Snapshot.load(tmp_path / "run").rule._has_schedule


@pytest.mark.slow
def test_the_arguments_of_jax_and_keras_and_a_config():
    lr = Schedule(warmup_steps=2, start=0.01, peak=0.02)
    rule, rest = RULE.replace(lr=lr), {"weight_decay": RISING, "decay": "cautious"}
    config = keras.optimizers.serialize(lion_tf.AdamW(lr, beta_1=FALLING, beta_2=0.99, **rest))
    for run in (
        JaxRun(lion_jax.adamw(lr, FALLING, 0.99, **rest), rule),
        JaxRun(lion_jax.from_rule(RULE, learning_rate=lr), rule),
        KerasRun(keras.optimizers.deserialize(json.loads(json.dumps(config)))),
    ):
        assert_same_weights(run.train(0, 3).weights, reference(rule, 3))


def by_torch_save(old, new, folder):
    torch.save(old.optimizer.state_dict(), file := io.BytesIO())
    new.optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))


def by_dcp(old, new, folder, **options):
    options = dcp_state.StateDictOptions(**options)
    saved, own = (
        dcp_state.get_optimizer_state_dict(x.model, x.optimizer, options=options)
        for x in (old, new)
    )
    dcp.save({"optimizer": saved}, checkpoint_id=folder, no_dist=True)
    dcp.load(loaded := {"optimizer": own}, checkpoint_id=folder, no_dist=True)
    new.model.zero_grad()
    dcp_state.set_optimizer_state_dict(
        new.model, new.optimizer, loaded["optimizer"], options=options
    )


def by_flat_dcp(old, new, folder):
    by_dcp(old, new, folder, flatten_optimizer_state_dict=True)


def by_pickle(old, new, folder):
    new.model, new.optimizer = pickle.loads(pickle.dumps((old.model, old.optimizer)))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("move", [by_torch_save, by_dcp, by_flat_dcp, by_pickle])
@pytest.mark.parametrize("built_with", [{}, slow(SETTINGS)])
def test_torch_resumes_with_the_saved_schedules(move, built_with, tmp_path):
    old = TorchRun(lambda params: lion_torch.AdamW(params, 0.01, **SETTINGS)).train(0, 3)
    new = TorchRun(lambda params: lion_torch.AdamW(params, **built_with), old.weights)
    move(old, new, tmp_path)
    assert_same_weights(new.train(3, 6).weights, reference(RULE, 6))


def test_each_torch_group_has_its_own_and_may_get_another():
    a, b = (torch.ones(1, requires_grad=True) for _ in range(2))
    groups = [{"params": [a]}, {"params": [b], "lr": Schedule(warmup_steps=2, peak=0.5)}]
    optimizer = lion_torch.SGD(groups, Schedule(warmup_steps=1, start=0.125, peak=0.25))
    for _ in range(2):
        a.grad, b.grad = torch.ones(1), torch.ones(1)
        optimizer.step()
        optimizer.param_groups[1]["weight_decay"] = Schedule(warmup_steps=2, peak=2.0)
    assert (a.item(), b.item()) == (1 - 0.125 - 0.25, 1 - 0.25 * (1 + 1))


def test_a_drop_in_refuses_what_its_state_cannot_hold():
    params = [torch.ones(1, requires_grad=True)]
    for build in (
        lambda: lion_jax.optax.adam(0.1, FALLING),
        lambda: lion_tf.optimizers.AdamW(0.1, RISING),
        lambda: lion_torch.optim.AdamW(params, weight_decay=RISING),
        lambda: lion_torch.optim.AdamW([{"params": params, "betas": (FALLING, 0.9)}]),
        lambda: lion_torch.optim.AdamW(params).load_state_dict(
            lion_torch.AdamW(params, eps=RISING).state_dict()
        ),
        lambda: lion_torch.optim.Adam(params).load_state_dict(
            lion_torch.Adam(params, decay="cautious").state_dict()
        ),
    ):
        with pytest.raises((TypeError, ValueError), match=r"takes no .*: use lion_\w+\.[Aa]dam"):
            build()


@pytest.mark.parametrize("order", [1, -1])
def test_cautious_decay_goes_between_a_drop_in_and_our_class(order):
    params = [torch.ones(1, requires_grad=True)]
    old, new = [lion_torch.optim.AdamW, lion_torch.AdamW][::order]
    (optimizer := new(params)).load_state_dict(old(params, decay="cautious").state_dict())
    assert optimizer.param_groups[0]["decay"] == "cautious"


def test_a_restore_names_another_schedule_and_refuses_another_decay():
    snap = (run := TorchRun.ours(RULE).train(0, 1)).snapshot()
    with pytest.warns(UserWarning, match="weight_decay is Schedule.* and 0.5 here"):
        TorchRun.ours(RULE.replace(weight_decay=0.5), run.weights).restore(snap)
    with pytest.raises(ValueError, match="'cautious'"):
        TorchRun.ours(RULE.replace(decay="decoupled"), run.weights).restore(snap)


@pytest.mark.parametrize(
    "rule",
    [
        RULE,
        slow(SGD(0.1, RISING, weight_decay=Schedule("linear", 3, peak=0.5), decay="decoupled")),
    ],
)
def test_audit_passes_a_healthy_run(rule):
    model = network()
    audit = audited(lion_torch.from_rule(rule, model, fused=False), model)
    assert audit.passed, str(audit)


@pytest.mark.slow
@pytest.mark.parametrize("batch", [4, 96])
def test_audit_finds_no_fault_with_a_cautious_muon(batch):
    model, rule = matrices(), Muon(0.02, 1.0, decay="cautious")
    audit = audited(lion_torch.from_rule(rule, model), model, batch=batch)
    assert not audit.faults, str(audit)


@pytest.mark.slow
def test_audit_in_jax_and_keras():
    for audit in (
        test_audit_jax.audited(lion_jax.from_rule(RULE)),
        test_audit_keras.fitted(lion_tf.from_rule(RULE)),
    ):
        assert audit.passed, str(audit)


@pytest.mark.slow
def test_audit_finds_a_decay_that_is_not_cautious():
    model, rule = network(), AdamW(0.01, weight_decay=0.5, decay="cautious")
    audit = audited(torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.5), model, rule)
    assert_faults(audit, EVERY, "decay='decoupled' in place of 'cautious'")


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({}, "identical"),
        ({"weight_decay": Schedule(warmup_steps=4, peak=0.5)}, "weight_decay"),
        slow({"decay": "decoupled"}, "cautious"),
    ],
)
def test_diff_names_the_setting(other, cause, tmp_path, capsys):
    for name, rule in {"a": RULE, "b": RULE.replace(**other)}.items():
        run = TorchRun.ours(rule)
        with lion_torch.record(run.optimizer, tmp_path / name, run.model):
            run.train(0, 3)
    code = main(["diff", str(tmp_path / "a"), str(tmp_path / "b")])
    assert (code, cause in (text := capsys.readouterr().out)) == (len(other), True), text


@pytest.mark.parametrize("to", ["torch", "jax", "keras"])
def test_translate_says_what_stock_lacks(to):
    found = lion_conformance.translate(RULE.replace(like=None), to=to)
    assert found.lacks["weight_decay"] == (RISING, 0.5)
    assert found.lacks["betas"] == ((FALLING, 0.99), (0.9, 0.99))
    assert found.lacks["decay"] == ("cautious", "decoupled")
    assert "Schedule" not in found.stock_code
    exec(found.code, names := {"model": TorchRun.ours(RULE).model})
    if to != "jax":
        assert lion_conformance.translate(names["optimizer"], to=to).rule == RULE
