"""What a restore refuses, what it reports, and that it changes nothing unless all is well."""

import copy
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from torch.optim import lr_scheduler

import lion_jax
import lion_tf
import lion_torch
from lion_core import SGD, Adam, AdamW, Clip, Lamb, Lion, NoDecay, Schedule, Snapshot, Yogi
from tests.support.identical import assert_identical

from .network import START, JaxRun, KerasRun, TorchRun, assert_same_weights, random_tensors

pytestmark = pytest.mark.filterwarnings("error:the restored run")

RULE = AdamW(0.05)
KINDS = [TorchRun, JaxRun, KerasRun]


@pytest.fixture(scope="module")
def home():
    return TorchRun.ours(RULE).train(0, 3)


def is_fresh(run):
    snap = run.snapshot()
    return snap.count == 0 and not any(snap._slot("exp_avg")[name].any() for name in snap.weights)


@pytest.mark.parametrize("kind", KINDS)
def test_a_change_of_formula_is_refused_by_name(kind, home):
    for rule, message in [
        (Yogi(), "the rule is 'AdamW' in the snapshot and 'Yogi' here"),
        (Adam(0.05, weight_decay=0.01), "decay is 'decoupled' in the snapshot and 'l2' here"),
        (AdamW(0.05, amsgrad=True), "amsgrad is False in the snapshot and True here"),
    ]:
        run = kind.ours(rule, home.weights)
        with pytest.raises(ValueError, match=message):
            run.restore(home.snapshot(), accept=["amsgrad"])
        assert is_fresh(run)


@pytest.mark.parametrize("kind", KINDS)
def test_numbers_that_differ_are_reported_and_stay(kind, home):
    rule = AdamW(0.02, no_decay=NoDecay(max_rank=1), clip=Clip(value=1.0))
    run = kind.ours(rule, home.weights)
    with pytest.raises(UserWarning):
        run.restore(home.snapshot())
    assert is_fresh(run)
    with pytest.warns(UserWarning, match="the restored run will differ") as caught:
        run.restore(home.snapshot())
    assert caught[0].filename.endswith("network.py")
    lines = sorted(line.strip() for line in str(caught[0].message).splitlines()[1:])
    assert lines[:2] == [
        "clip is None in the snapshot and Clip(value=1.0) here",
        "lr is 0.05 in the snapshot and 0.02 here",
    ]
    assert lines[2].startswith("weight_decay is 0.01 in the snapshot and 0.0 here, for '")
    assert lines[2].count(", '") == 2
    assert (run.snapshot().rule, run.snapshot().count) == (rule, 3)


@pytest.mark.parametrize("kind", KINDS)
def test_one_tensor_that_was_not_ported_stops_everything(kind, home):
    run = kind.ours(RULE, {**home.weights, "norm.bias": START["norm.bias"]})
    with pytest.raises(ValueError, match=r"(?s)1 of the target's.*'norm.bias'.*weights=True"):
        run.restore(home.snapshot())
    assert is_fresh(run)


@pytest.mark.parametrize("kind", KINDS)
def test_weights_are_set_on_request(kind, home):
    run = kind.ours(RULE, random_tensors(99))
    if kind is not TorchRun:
        with pytest.raises(ValueError, match="if the layer follows a flatten"):
            run.restore(home.snapshot(), weights=True)
        assert_same_weights(run.weights, random_tensors(99))
    mapping = None if kind is TorchRun else run.mapping_from_torch
    assert_same_weights(
        run.restore(home.snapshot(), mapping=mapping, weights=True).weights, home.weights
    )


@pytest.mark.parametrize("kind", KINDS)
def test_a_snapshot_shares_no_memory_with_either_run(kind):
    rule = SGD(momentum=0.9)
    run = kind.ours(rule).train(0, 1)
    snap = run.snapshot()
    expected = run.train(1, 3).weights
    for _ in range(2):
        assert_same_weights(run.restore(snap, weights=True).train(1, 3).weights, expected)


def test_the_fused_kernel_follows_the_restored_slots():
    run = TorchRun(partial(lion_torch.Lion, lr=0.05, fused=True)).train(0, 2)
    snap = run.snapshot()
    expected = run.train(2, 5).weights
    assert_same_weights(run.restore(snap, weights=True).train(2, 5).weights, expected)


def qkv_run(rule):
    weight = torch.tensor(START["conv.weight"].reshape(8, 4)[:6], requires_grad=True)
    optimizer = lion_torch.from_rule(rule, [weight], fused=False)
    weight.grad = weight.detach() ** 2
    optimizer.step()
    snap = lion_torch.snapshot(optimizer, {"qkv": weight})
    mapping = {n: ("qkv", lambda w, at=at: w[2 * at : 2 * at + 2].T) for at, n in enumerate("qkv")}
    params = {name: jnp.asarray(split(snap.weights["qkv"])) for name, (_, split) in mapping.items()}
    return snap, params, mapping


def test_qkv_is_split_and_joined_again():
    snap, params, mapping = qkv_run(RULE)
    state, _ = lion_jax.restore(snap, lion_jax.from_rule(RULE).init(params), params, RULE, mapping)
    moment = snap._slot("exp_avg")["qkv"]
    assert_identical(state.slots["exp_avg"]["k"], moment[2:4].T)

    weight = torch.tensor(snap.weights["qkv"], requires_grad=True)
    optimizer = torch.optim.AdamW([weight], 0.05)
    joined = {"qkv": (["q", "k", "v"], lambda *parts: np.hstack(parts).T)}
    lion_torch.restore(
        lion_jax.snapshot(state, params, RULE), optimizer, {"qkv": weight}, mapping=joined
    )
    assert_identical(optimizer.state[weight]["exp_avg"].numpy(), moment)


@pytest.mark.parametrize("rule", [Lamb(), Lion(caution=True), AdamW(clip=Clip(norm=1.0))], ids=repr)
def test_splitting_is_refused_under_per_tensor_norms(rule):
    snap, params, mapping = qkv_run(rule)
    with pytest.raises(ValueError, match=r"splits or joins tensors, but this \w+ takes a norm"):
        lion_jax.restore(snap, lion_jax.from_rule(rule).init(params), params, rule, mapping)


def test_a_skipped_tensor_keeps_its_state_and_a_leftover_is_reported(home):
    run = TorchRun.ours(RULE, {**home.weights, "conv.bias": START["conv.bias"]})
    with pytest.warns(UserWarning, match="state for 'conv.bias' goes nowhere"):
        run.restore(home.snapshot(), mapping={"conv.bias": None})
    assert run.model.conv.bias not in run.optimizer.state
    assert run.optimizer.state[run.model.conv.weight]["step"] == 3


def test_counts_by_tensor_survive_in_torch_and_are_reported_elsewhere():
    run = TorchRun.ours(RULE).train(0, 2)
    run.model.conv.bias.grad = None
    run.optimizer.step()
    stock = TorchRun(partial(torch.optim.AdamW, lr=0.05), run.weights).restore(run.snapshot())
    assert [int(stock.optimizer.state[p]["step"]) for p in stock.model.conv.parameters()] == [3, 2]
    with pytest.warns(
        UserWarning, match="3 updates, but some tensors had fewer, for 'Conv_0/bias'"
    ):
        JaxRun.ours(RULE, run.weights).restore(run.snapshot())


def test_a_missing_count_is_reported_to_a_schedule():
    run = TorchRun(partial(torch.optim.SGD, momentum=0.9)).train(0, 2)
    rule = run.snapshot().rule.replace(schedule=Schedule(warmup_steps=5))
    with pytest.warns(UserWarning, match="kept no count, so the schedule starts again"):
        TorchRun.ours(rule, run.weights).restore(run.snapshot())


def test_changes_of_precision_are_reported(home, tmp_path):
    halved = TorchRun(partial(torch.optim.AdamW, lr=0.05), home.weights, dtype=torch.bfloat16)
    with pytest.warns(UserWarning, match="slot 'exp_avg' is rounded to bfloat16"):
        halved.restore(home.snapshot())
    ours = TorchRun.ours(RULE, home.weights, dtype=torch.bfloat16).restore(halved.snapshot())
    assert not ours.optimizer.state[ours.model.conv.weight]["carry"].any()
    ours.train(3, 4).snapshot().save(tmp_path / "run", slot_dtype="bfloat16")
    with pytest.warns(UserWarning, match="error carried for 16-bit weights is dropped"):
        wide = TorchRun.ours(RULE, ours.weights).restore(Snapshot.load(tmp_path / "run"))
    assert wide.train(4, 5).snapshot().count == 5

    huge = TorchRun.ours(RULE)
    huge.step({name: 1e6 * grad for name, grad in START.items()})
    with pytest.raises(ValueError, match=r"'tokens.weight' has values beyond the range of float16"):
        TorchRun.ours(RULE.replace(slot_dtype="float16"), huge.weights).restore(huge.snapshot())


def test_slots_take_the_strides_of_their_parameters(home):
    run = TorchRun.ours(RULE, home.weights)
    weight = run.model.to(memory_format=torch.channels_last).conv.weight
    assert (
        run.restore(home.snapshot()).optimizer.state[weight]["exp_avg"].stride() == weight.stride()
    )


def chained(optimizer):
    parts = [lr_scheduler.ConstantLR(optimizer, 0.5, 2), lr_scheduler.ExponentialLR(optimizer, 0.9)]
    return lr_scheduler.ChainedScheduler(parts)


SCHEDULERS = {
    "OneCycleLR": partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=8),
    "LambdaLR": partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: 1 / (1 + step)),
    "warm restarts": partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=2, T_mult=2),
    "ChainedScheduler": chained,
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_torch_scheduler_goes_on_from_where_it_was(name):
    make = partial(
        TorchRun, partial(torch.optim.SGD, lr=0.05, momentum=0.9), schedule=SCHEDULERS[name]
    )
    run = make().train(0, 4)
    moved = make().restore(run.snapshot(), weights=True)
    assert run.snapshot().count == 4
    assert_same_weights(moved.train(4, 7).weights, run.train(4, 7).weights)


def test_a_scheduler_that_steps_by_epoch_keeps_its_own_count(home):
    make = partial(TorchRun.ours, RULE, schedule=partial(lr_scheduler.StepLR, step_size=1))
    run = make().train(0, 1)
    run.optimizer.step()
    moved = make().restore(run.snapshot(), weights=True)
    assert (moved.scheduler.last_epoch, moved.snapshot().count) == (1, 2)


def test_reduce_lr_on_plateau_keeps_its_patience(tmp_path):
    make = partial(TorchRun.ours, RULE, schedule=lr_scheduler.ReduceLROnPlateau)
    run = make()
    for losses in ([], [1.0, 2.0, 2.0]):
        for loss in losses:
            run.scheduler.step(loss)
        run.snapshot().save(tmp_path / "run")
        moved = make().restore(Snapshot.load(tmp_path / "run"))
        assert moved.scheduler.state_dict() == run.scheduler.state_dict()


@pytest.mark.parametrize("lr", [0.05, torch.tensor(0.05)], ids=["float", "tensor"])
def test_a_refused_restore_puts_the_scheduler_back(lr, home):
    run = TorchRun(partial(torch.optim.AdamW, lr=lr), schedule=SCHEDULERS["OneCycleLR"])

    def position():
        group = run.optimizer.param_groups[0]
        return float(group["lr"]), group["betas"], run.scheduler.last_epoch

    before = copy.deepcopy(position())
    with pytest.raises(ValueError, match="cannot tell where"):
        run.restore(home.snapshot())
    assert position() == before


def test_schedulers_that_are_ahead_forgotten_or_another_s_are_noticed(home):
    run = TorchRun.ours(RULE, schedule=SCHEDULERS["LambdaLR"]).train(0, 4)
    with pytest.raises(ValueError, match="has taken 4 steps, but the snapshot's run had taken 3"):
        run.restore(home.snapshot(), weights=True)
    with pytest.raises(ValueError, match="belongs to another optimizer"):
        lion_torch.snapshot(home.optimizer, home.model, run.scheduler)
    with pytest.warns(
        UserWarning, match="the lr is 'scheduled' in the snapshot and 'constant' here"
    ):
        JaxRun.ours(RULE, run.weights).restore(run.snapshot())
    with pytest.warns(UserWarning, match="(?s)lr of the next step.*scheduler was not passed"):
        lion_torch.restore(home.snapshot(), run.optimizer, run.model, weights=True)


def test_wrong_arguments_are_refused_by_name(home):
    snap, other = home.snapshot(), TorchRun.ours(RULE, home.weights)
    with pytest.raises(TypeError, match=r"snap must be a lion_core.Snapshot"):
        other.restore("run.safetensors")
    with pytest.raises(ValueError, match="has no 'lr'"):
        other.restore(snap, accept=["lr"])
    with pytest.raises(ValueError, match="is not a parameter of the model"):
        lion_torch.snapshot(home.optimizer, other.model)
    with pytest.raises(TypeError, match="model must be a module or tensors by name"):
        lion_torch.snapshot(home.optimizer, home.model.parameters())
    with pytest.raises(ValueError, match="build it first"):
        lion_tf.restore(snap, lion_tf.AdamW(), keras.layers.Dense(3))
    with pytest.raises(TypeError, match=r"outside of jax.jit"):
        jax.jit(lambda p: lion_jax.snapshot(lion_jax.adamw().init(p), p, RULE))(jnp.ones(2))


def linear_snapshot():
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 3)
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    model(torch.tensor([1.0, 2.0])).square().sum().backward()
    optimizer.step()
    return lion_torch.snapshot(optimizer, model)


@pytest.mark.parametrize(
    "transformation", [lion_jax.adamw(0.05), optax.adamw(0.05, weight_decay=0.01)]
)
def test_flax_nnx_and_equinox(transformation):
    snap, rule = linear_snapshot(), AdamW(0.05, weight_decay=0.01, like="optax")
    moment = snap._slot("exp_avg")["weight"]

    model = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, transformation, wrt=nnx.Param)
    params = nnx.state(model, nnx.Param)
    optimizer.opt_state, params = lion_jax.restore(
        snap, optimizer.opt_state, params, rule, weights=True
    )
    nnx.update(model, params)
    again = lion_jax.snapshot(optimizer.opt_state, nnx.state(model, nnx.Param), rule)
    assert_identical(again._slot("exp_avg")["kernel"], moment.T)
    assert_identical(again.weights["kernel"], snap.weights["weight"].T)
    optimizer.update(model, params)
    assert lion_jax.snapshot(optimizer.opt_state, params, rule).count == 2

    layer = eqx.nn.Linear(2, 3, key=jax.random.key(0))
    state, layer = lion_jax.restore(snap, transformation.init(layer), layer, rule, weights=True)
    assert_identical(lion_jax.snapshot(state, layer, rule)._slot("exp_avg")["weight"], moment)


def test_keras_fit_goes_on_after_a_restore():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3)])
    model.compile(lion_tf.from_rule(RULE), "mse")
    lion_tf.restore(linear_snapshot(), model.optimizer, model, weights=True)
    model.train_on_batch(np.ones((1, 2)), np.ones((1, 3)))
    assert lion_tf.snapshot(model.optimizer, model).count == 2
