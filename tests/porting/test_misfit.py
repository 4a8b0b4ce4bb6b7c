"""A restore that does not fit is refused, or reported by name: tensors, and the lr to come."""

import itertools
from functools import partial

import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
import torch
from torch.optim import lr_scheduler

import lion_jax
import lion_tf
import lion_torch
from lion_core import Adam, Schedule, Snapshot

pytestmark = pytest.mark.filterwarnings("error:the restored run")

RULE = Adam(0.5)
NAMES = [f"w{at:02}" for at in range(21)]
WEIGHTS = {name: np.float32([at, at + 0.5]) for at, name in enumerate(NAMES)}
FRESH = {name: -1 - weight for name, weight in WEIGHTS.items()}


def in_torch(trained=NAMES, weights=WEIGHTS, total=None, frozen=False):
    """A run's `snapshot` and `restore`. With a `total`, its lr is a cosine of that length."""
    model = {
        name: torch.tensor(weight, requires_grad=name in trained or not frozen)
        for name, weight in weights.items()
    }
    optimizer = lion_torch.from_rule(RULE, [model[name] for name in trained], fused=False)
    run = optimizer, model, total and lr_scheduler.CosineAnnealingLR(optimizer, total)
    return partial(lion_torch.snapshot, *run), lambda s, **k: lion_torch.restore(s, *run, **k)


def in_keras(trained=NAMES, weights=WEIGHTS, total=None, frozen=False):
    model = keras.layers.Layer()
    for name, weight in weights.items():
        model._track_variable(keras.Variable(weight, name=name))
        model.weights[-1].trainable = name in trained or not frozen
    lr = keras.optimizers.schedules.CosineDecay(RULE.lr, total) if total else RULE.lr
    optimizer = lion_tf.Adam(lr)
    optimizer.build([variable for variable in model.weights if variable.name in trained])
    run = optimizer, model
    return partial(lion_tf.snapshot, *run), lambda s, **k: lion_tf.restore(s, *run, **k)


def in_jax(trained=NAMES, weights=WEIGHTS, total=None, frozen=True):
    params = {name: jnp.asarray(weight) for name, weight in weights.items()}
    lr = {"learning_rate": total and optax.cosine_decay_schedule(RULE.lr, total)}
    optimizer = optax.masked(lion_jax.from_rule(RULE, **lr), {n: n in trained for n in params})
    run = optimizer.init(params), params, RULE
    return partial(lion_jax.snapshot, *run, **lr), lambda s, **k: lion_jax.restore(
        s, *run, **lr, **k
    )


KINDS = [in_torch, in_keras, in_jax]
every_pair = pytest.mark.parametrize(("source", "target"), list(itertools.product(KINDS, KINDS)))


@every_pair
def test_7_of_21_tensors_in_either_direction(source, target):
    few, many = source(NAMES[:7])[0](), source()[0]()
    for weights in (False, True):
        with pytest.raises(ValueError, match=r"(?s)where 14 of the target's tensors.*'w07'"):
            target()[1](few, weights=weights)
    with pytest.warns(UserWarning, match="state for 'w07', .* and 2 more goes nowhere"):
        target(NAMES[:7], frozen=True)[1](many)


@pytest.mark.sampled(4)
@every_pair
@pytest.mark.parametrize("frozen", [False, True])
def test_tensors_outside_the_optimizer_that_keep_their_fresh_weights(source, target, frozen):
    snap = source(NAMES[:7], {name: WEIGHTS[name] for name in NAMES[:7]})[0]()
    take, restore = target(NAMES[:7], FRESH, frozen=frozen)
    with pytest.warns(UserWarning, match="14 of the model's tensors get no weights, .*: 'w07', "):
        restore(snap, weights=True)
    restore(snap, weights=True, mapping=dict.fromkeys(NAMES[7:]))
    returned = restore(source(NAMES[:7])[0](), weights=True)
    np.testing.assert_equal(
        np.array((returned[1] if returned else take().untrained)["w20"]), [20, 20.5]
    )


@pytest.mark.parametrize("kind", [in_torch, in_keras])
def test_trainable_tensors_that_get_no_state(kind):
    snap = in_jax(NAMES[:7])[0]()
    with pytest.warns(UserWarning, match="14 of the model's tensors get no state, .*: 'w07', "):
        kind(NAMES[:7])[1](snap)
    kind(NAMES[:7], frozen=True)[1](snap)


def test_a_part_of_a_tensor_that_goes_nowhere():
    snap = in_jax(["w01"])[0]()
    _, restore = in_jax(["q"], {"q": WEIGHTS["w01"][:1]})
    with pytest.warns(UserWarning, match="a part of the snapshot's state for 'w01' goes nowhere"):
        restore(snap, mapping={"q": ("w01", lambda w: w[:1])})


@pytest.mark.sampled(4)
@every_pair
def test_a_schedule_that_differs_only_later(source, target, tmp_path):
    source(total=64)[0]().save(tmp_path / "run")
    snap = Snapshot.load(tmp_path / "run")
    target(total=64)[1](snap)
    with pytest.warns(UserWarning, match="the schedule differs: the lr 64 steps on") as caught:
        target(total=10**6)[1](snap)
    words = str(caught[0].message).split()
    assert [float(words[-7]), float(words[-2])] == pytest.approx([0, 0.5], abs=1e-6)


def scheduled(make=None, rule=RULE, steps=0):
    model = {"w": torch.ones(2, requires_grad=True)}
    optimizer = lion_torch.from_rule(rule, model.values(), fused=False)
    scheduler = make and make(optimizer)
    for _ in range(steps):
        model["w"].grad = torch.zeros(2)
        optimizer.step()
        scheduler.step()
    return optimizer, model, scheduler


def warm_up(optimizer):
    return lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 8, 1))


def test_a_peak_that_is_off_shows_though_both_warm_ups_start_at_0():
    snap = lion_torch.snapshot(*scheduled(warm_up))
    same = RULE.replace(schedule=Schedule(warmup_steps=8))
    lion_torch.restore(snap, *scheduled(rule=same))
    for target in (scheduled(warm_up, Adam(4.45)), scheduled(rule=same.replace(lr=4.45))):
        with pytest.warns(UserWarning, match=r"8 steps on is 0.5 in the snapshot and 4.45 here"):
            lion_torch.restore(snap, *target)


def test_an_lr_that_is_off_now():
    snap = lion_torch.snapshot(*scheduled(warm_up, steps=8))
    with pytest.warns(UserWarning, match=r"next step is 0.5 in the snapshot and 4.45 here"):
        lion_torch.restore(snap, *scheduled(warm_up, Adam(4.45)))


def test_each_group_has_its_own_future():
    def run(decay):
        model = {name: torch.tensor(WEIGHTS[name], requires_grad=True) for name in NAMES[:2]}
        optimizer = torch.optim.Adam([{"params": [param]} for param in model.values()], 0.5)
        factors = [lambda step: 1, lambda step: decay if step >= 4 else 1]
        return optimizer, model, lr_scheduler.LambdaLR(optimizer, factors)

    with pytest.warns(UserWarning, match=r"4 steps on is 0.25 .* 0.125 here, for 'w01'$"):
        lion_torch.restore(lion_torch.snapshot(*run(0.5)), *run(0.25))


@pytest.mark.parametrize("lr", [0.5, torch.tensor(0.5)], ids=["float", "tensor"])
def test_looking_ahead_leaves_the_scheduler_where_it_is(lr):
    def lrs(take_snapshot):
        model = {"w": torch.ones(2, requires_grad=True)}
        optimizer = torch.optim.Adam(model.values(), 1 * lr)
        parts = [warm_up(optimizer), lr_scheduler.OneCycleLR(optimizer, 0.5, 20)]
        scheduler = lr_scheduler.SequentialLR(optimizer, parts, [3])
        for _ in range(6):
            optimizer.step()
            scheduler.step()
            if take_snapshot:
                assert lion_torch.snapshot(optimizer, model, scheduler)._header.forecasts["w"]
            yield float(optimizer.param_groups[0]["lr"]), optimizer.param_groups[0]["betas"]

    assert list(lrs(True)) == list(lrs(False))


class Custom(lr_scheduler.ExponentialLR):
    pass


def test_a_future_that_cannot_be_compared_is_said_so():
    stock, custom = (partial(kind, gamma=0.5) for kind in (lr_scheduler.ExponentialLR, Custom))
    for old, new, which in [(custom, stock, "snapshot's scheduler"), (stock, custom, "here")]:
        with pytest.warns(UserWarning, match=f"next step only: .*{which} cannot be foreseen"):
            lion_torch.restore(lion_torch.snapshot(*scheduled(old)), *scheduled(new))
    by_epoch = scheduled(warm_up)
    by_epoch[1]["w"].grad = torch.ones(2)
    by_epoch[0].step()
    later = RULE.replace(lr=0.0, schedule=Schedule(warmup_steps=8))
    with pytest.warns(UserWarning, match="next step only"):
        lion_torch.restore(lion_torch.snapshot(*by_epoch), *scheduled(rule=later))


def test_a_plateau_that_is_dropped_or_differs():
    plateau = lr_scheduler.ReduceLROnPlateau
    snap = lion_torch.snapshot(*scheduled(plateau))
    with pytest.warns(UserWarning, match="ReduceLROnPlateau has no counterpart"):
        lion_torch.restore(snap, *scheduled())
    with pytest.warns(UserWarning, match=r"factor is 0.1 in the snapshot and 0.89 here"):
        lion_torch.restore(snap, *scheduled(partial(plateau, factor=0.89)))


def test_a_name_stays_text():
    name = "w\x1b[2J\n\x07"
    stray = lion_torch.Adam([(name, torch.ones(2))])
    with pytest.raises(ValueError, match="is not a parameter") as caught:
        lion_torch.snapshot(stray, {})
    assert str(caught.value).isprintable()
    snap = in_torch(["a", name], {"a": WEIGHTS["w01"], name: WEIGHTS["w02"]})[0]()
    with pytest.warns(UserWarning, match="goes nowhere") as warned:
        in_torch(["a"], {"a": WEIGHTS["w01"], name + "!": WEIGHTS["w03"]})[1](snap)
    assert [line.isprintable() for line in str(warned[0].message).split("\n")] == [True] * 3
