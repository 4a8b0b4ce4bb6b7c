"""A loss scale and averaged weights go on from where they were, or their loss is reported."""

import copy
from itertools import product

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
import torch
from flax.training.dynamic_scale import DynamicScale
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import lion_jax
import lion_tf
import lion_torch
from lion_core import Snapshot

from .models import RULE, noise

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
DECAY, INTERVAL, X = 0.75, 4, noise((5, 3))


class InTorch:
    """A dense layer under a loss that is linear, and whose scale doubles every few steps."""

    def __init__(self, has=True, decay=DECAY):
        self.model = torch.nn.Linear(3, 2)
        self.optimizer = lion_torch.from_rule(RULE, self.model.parameters(), fused=False)
        self.scaler = torch.amp.GradScaler("cpu", 8.0, growth_interval=INTERVAL, enabled=has)
        self.averaged = AveragedModel(self.model, multi_avg_fn=get_ema_multi_avg_fn(decay))
        self.more = {"scaler": self.scaler, "averaged": self.averaged if has else None}

    def step(self):
        self.optimizer.zero_grad()
        self.scaler.scale(self.model(torch.from_numpy(X)).sum()).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.averaged.update_parameters(self.model)

    def snapshot(self):
        return lion_torch.snapshot(self.optimizer, self.model, **self.more)

    def restore(self, snap):
        lion_torch.restore(snap, self.optimizer, self.model, weights=True, **self.more)

    def seen(self):
        state = self.scaler.state_dict()
        return state["scale"], state["_growth_tracker"], self.averaged.module.weight.detach().T


class InKeras:
    def __init__(self, has=True, decay=DECAY):
        self.model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
        self.inner = self.optimizer = lion_tf.SGD(0.1, 0.9, use_ema=has, ema_momentum=decay)
        if has:
            self.optimizer = keras.optimizers.LossScaleOptimizer(self.inner, 8.0, INTERVAL)

    def step(self):
        grads = np.tile(X.sum(0)[:, None], 2), np.float32([5, 5])
        scaled = [self.optimizer.scale_loss(keras.ops.array(grad)) for grad in grads]
        self.optimizer.apply(scaled, self.model.weights)

    def snapshot(self):
        return lion_tf.snapshot(self.optimizer, self.model)

    def restore(self, snap):
        lion_tf.restore(snap, self.optimizer, self.model, weights=True)

    def seen(self):
        held = self.optimizer.dynamic_scale, self.optimizer.step_counter
        return [x.numpy() for x in (*held, self.inner._model_variables_moving_average[0])]


class InJax:
    def __init__(self, has=True, decay=DECAY):
        self.params = {"kernel": jnp.asarray(noise((3, 2))), "bias": jnp.zeros(2)}
        self.tx, self.ema, self.decay = lion_jax.from_rule(RULE), optax.ema(decay), decay
        self.state, self.averages = self.tx.init(self.params), self.ema.init(self.params)
        self.scale, self.has = DynamicScale(scale=8.0, growth_interval=INTERVAL), has

    @property
    def more(self):
        more = {"averages": self.averages, "ema_decay": self.decay, "loss_scale": self.scale}
        return more if self.has else {}

    def step(self):
        gradient = self.scale.value_and_grad(lambda p: (X @ p["kernel"] + p["bias"]).sum())
        self.scale, _, _, grads = gradient(self.params)
        updates, self.state = self.tx.update(grads, self.state, self.params)
        self.params = optax.apply_updates(self.params, updates)
        _, self.averages = self.ema.update(self.params, self.averages)

    def snapshot(self):
        return lion_jax.snapshot(self.state, self.params, RULE, **self.more)

    def restore(self, snap):
        found = lion_jax.restore(snap, self.state, self.params, RULE, weights=True, **self.more)
        self.state, self.params, self.averages, self.scale = (*found, None, None)[:4]

    def seen(self):
        share = 1 - self.decay**self.averages.count
        return self.scale.scale, self.scale.fin_steps, self.averages.ema["kernel"] / share


KINDS = [InTorch, InKeras, InJax]


def trained(run, steps):
    for _ in range(steps):
        run.step()
    return run


@pytest.mark.parametrize(("source", "target"), list(product(KINDS, KINDS)))
def test_they_move_between_any_two_frameworks(source, target, tmp_path):
    home, run = trained(source(), 6), target()
    home.snapshot().save(tmp_path / "run")
    run.restore(snap := Snapshot.load(tmp_path / "run"))
    assert snap.loss_scale == 16
    for expected, found in zip(home.seen(), run.seen(), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-6)
    if source is target:
        for expected, found in zip(trained(home, 4).seen(), trained(run, 4).seen(), strict=True):
            np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("kind", "remedies"),
    [
        (InTorch, "scaler=.*averaged="),
        (InKeras, "LossScaleOptimizer.*use_ema=True"),
        (InJax, "loss_scale=.*averages="),
    ],
)
def test_what_has_no_place_no_source_or_another_decay_is_reported(kind, remedies):
    snap = trained(InTorch(), 1).snapshot()
    with pytest.warns(UserWarning, match=f"(?s)loss scale of 8 goes nowhere.*{remedies}"):
        kind(has=False).restore(snap)
    with pytest.warns(UserWarning, match=r"decay is 0.75 in the snapshot and 0.5 here"):
        kind(decay=0.5).restore(snap)
    home, run = trained(InTorch(has=False), 2), kind()
    with pytest.warns(UserWarning, match="no averaged weights, so the average starts anew"):
        run.restore(home.snapshot())
    before, after = (trained(home, n).model.weight.detach().T.clone().numpy() for n in (0, 1))
    expected = DECAY * before + (1 - DECAY) * after if kind is InKeras else after
    np.testing.assert_allclose(trained(run, 1).seen()[2], expected, rtol=1e-5)


def test_a_count_past_the_targets_interval_still_lets_the_scale_grow():
    home, run = trained(InJax(), INTERVAL), InTorch()
    run.restore(home.snapshot())
    assert trained(run, 1).seen()[:2] == trained(home, 1).seen()[:2] == (16, 0)


def test_an_equal_average_keeps_its_count_and_its_own_statistics():
    def start():
        model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
        return torch.optim.SGD(model.parameters()), model, AveragedModel(model)

    (optimizer, model, averaged), fresh = start(), start()
    for _ in range(3):
        model[0].weight.data += 1
        averaged.update_parameters(model)
    torch.optim.swa_utils.update_bn([torch.from_numpy(X)], averaged)
    snap = lion_torch.snapshot(optimizer, model, averaged=averaged)
    fresh[1].load_state_dict(model.state_dict())
    lion_torch.restore(snap, *fresh[:2], averaged=fresh[2])
    torch.testing.assert_close(fresh[2].state_dict(), averaged.state_dict(), rtol=0, atol=0)


def test_keras_finds_the_wrapper_that_compile_added():
    home = trained(InKeras(), 5)
    home.model.compile(home.optimizer)
    assert lion_tf.snapshot(home.inner, home.model).loss_scale == 16


def test_a_plain_tree_of_averages():
    snap, run = trained(InTorch(), 3).snapshot(), InJax()
    more = {"averages": run.params, "loss_scale": run.scale}
    *_, averages, _ = lion_jax.restore(snap, run.state, run.params, RULE, weights=True, **more)
    np.testing.assert_array_equal(averages["kernel"], snap.averages["weight"].T)


def test_other_transformations_in_a_chain_keep_their_state_or_are_named(tmp_path):
    tx = optax.chain(lion_jax.from_rule(RULE), optax.ema(0.5), optax.ema(0.9))
    params = InJax().params
    _, state = tx.update(params, tx.init(params), params)
    snap = lion_jax.snapshot(state, params, RULE, out=tmp_path / "run")
    for each in (snap, Snapshot.load(tmp_path / "run")):
        restored, _ = lion_jax.restore(each, tx.init(params), params, RULE)
        jax.tree.map(np.testing.assert_array_equal, restored, state)
    with pytest.warns(UserWarning, match="state of optax's EmaState goes nowhere"):
        InTorch(has=False).restore(snap)
    with pytest.warns(UserWarning, match="no state for EmaState#2"):
        lion_jax.restore(InJax(has=False).snapshot(), state, params, RULE)


def test_what_is_no_scaler_and_no_average_is_refused():
    run, other = InTorch(), InJax()
    for more, message in [
        ({"scaler": 8.0}, "must be a torch.amp.GradScaler"),
        ({"averaged": run.model}, "shares its parameters"),
        ({"averaged": torch.nn.Linear(3, 3)}, "differs in 'bias', 'weight'"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            lion_torch.snapshot(run.optimizer, run.model, **more)
    assert lion_torch.snapshot(run.optimizer, run.model, averaged=copy.deepcopy(run.model)).averages
    for more, message in [
        ({"loss_scale": 8.0}, "must be flax's DynamicScale"),
        ({"averages": other.averages}, "pass ema_decay="),
        ({"averages": {"params": other.params}}, "must be a tree like params"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            lion_jax.snapshot(other.state, other.params, RULE, **more)
