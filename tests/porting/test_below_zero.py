"""A setting that a scheduler has taken below 0 is kept as it is."""

import dataclasses
import pickle

import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
import torch

import lion_jax
import lion_tf
import lion_torch
from lion_core import SGD, AdamW, Partition, Rule, Snapshot

pytestmark = pytest.mark.filterwarnings("error:the restored run")
LR, OPTAX = -0.125, SGD(like="optax")


def from_torch(make=torch.optim.SGD, **settings):
    model = {"w": torch.ones(2, requires_grad=True)}
    optimizer = make(model.values(), lr=0.5)
    optimizer.param_groups[0].update(settings or {"lr": LR})
    return lion_torch.snapshot(optimizer, model)


def from_keras(make):
    optimizer = make(0.5)
    optimizer.learning_rate = LR
    return lion_tf.snapshot(optimizer, [keras.Variable(np.ones(2, np.float32), name="w")])


def from_jax(tx, **options):
    params = {"w": jnp.ones(2)}
    return lion_jax.snapshot(tx.init(params), params, OPTAX, **options)


SOURCES = {
    "torch": from_torch,
    "our torch": lambda: from_torch(lion_torch.SGD),
    "a tensor": lambda: from_torch(lr=torch.tensor(LR)),
    "keras": lambda: from_keras(keras.optimizers.SGD),
    "our keras": lambda: from_keras(lion_tf.SGD),
    "optax schedule": lambda: from_jax(optax.sgd(0.5), learning_rate=lambda count: LR),
    "optax injected": lambda: from_jax(optax.inject_hyperparams(optax.sgd)(LR)),
}


@pytest.mark.parametrize("source", SOURCES)
def test_an_lr_is_kept_and_compared(source, tmp_path):
    SOURCES[source]().save(tmp_path / "run")
    snap = Snapshot.load(tmp_path / "run")
    assert snap.rule.lr == pickle.loads(pickle.dumps(snap.rule)).replace(kahan=False).lr == LR
    model = {"w": torch.ones(2, requires_grad=True)}
    with pytest.warns(UserWarning, match=r"is -0.125 in the snapshot and 0.125 here"):
        lion_torch.restore(snap, torch.optim.SGD(model.values(), -LR), model)


def test_the_recipe_takes_that_step_but_in_torch_which_starts_no_group_below_zero():
    recipe, ones = from_torch().recipe, np.ones(2, np.float32)
    variable = keras.Variable(ones)
    with pytest.raises(ValueError, match=r"at least 0, got -0.125"):
        lion_torch.from_rule(recipe, [torch.ones(2)])
    lion_tf.from_rule(recipe).apply([keras.ops.ones(2)], [variable])
    tx = lion_jax.from_rule(recipe)
    update = tx.update(ones, tx.init(ones), ones)[0]
    np.testing.assert_array_equal([variable.numpy(), 1 + update], np.full((2, 2), 1 - LR))


def test_other_settings_and_each_groups_own(tmp_path):
    from_torch(weight_decay=-0.5, momentum=-0.25).save(tmp_path / "run")
    rule = Snapshot.load(tmp_path / "run").rule
    assert (rule.weight_decay, rule.momentum) == (-0.5, -0.25)

    model = {"matrix": torch.ones(2, 2), "vector": torch.ones(2)}
    optimizer = lion_torch.from_rule(Partition.muon(), model.items(), fused=False)
    for group, lr in zip(optimizer.param_groups, (LR, 2 * LR), strict=True):
        group["lr"] = lr
    recipe = lion_torch.snapshot(optimizer, model).recipe
    assert [part.rule.lr for part in recipe.parts] == [LR, 2 * LR]
    optimizer.param_groups[1]["lr"] = LR
    lion_torch.snapshot(optimizer, model).save(tmp_path / "run")
    assert Snapshot.load(tmp_path / "run").rule.lr == LR
    optimizer = lion_tf.from_rule(Partition.muon())
    optimizer.learning_rate = LR
    variables = [keras.Variable(x.numpy(), name=name) for name, x in model.items()]
    snap = lion_tf.snapshot(optimizer, variables)
    assert [entry.rule.lr for entry in snap._tensors.values()] == pytest.approx([LR, LR])


def test_nobody_can_ask_for_one():
    rule = from_torch().rule
    for make in (
        lambda: AdamW(LR),
        lambda: dataclasses.replace(rule, lr=LR),
        lambda: Rule.from_json(rule.to_json()),
    ):
        with pytest.raises(ValueError, match="lr must be finite and at least 0"):
            make()
