"""`snap.recipe`: what it holds, and that it finds its groups in any framework's model."""

import dataclasses
import pickle
from pathlib import Path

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
from lion_core import SGD, Adam, AdamW, Clip, NoDecay, Partition, Rule, Schedule, Snapshot
from tests.convert.support import decay_groups

pytestmark = pytest.mark.filterwarnings("error:the restored run", "error:the recipe")

CLIP = Clip(global_norm=0.5)


def by_depth(model):
    return [
        {"params": model[0].parameters(), "lr": 0.003, "betas": (0.8, 0.9)},
        {"params": [model[1].weight, model[2].weight]},
        {"params": [model[1].bias, model[2].bias], "weight_decay": 0.0},
    ]


def one_spared(model):
    rest = [p for p in model.parameters() if p is not model[1].weight]
    return [{"params": rest}, {"params": [model[1].weight], "weight_decay": 0.0}]


def fresh():
    return torch.nn.Sequential(*(torch.nn.Linear(*x) for x in ((3, 4), (4, 4), (4, 4))))


class StockRun:
    """Its gradients are the weights themselves, so that they are the same in every layout."""

    def __init__(self, groups):
        torch.manual_seed(0)
        self.model = fresh()
        self.optimizer = torch.optim.AdamW(groups(self.model), 0.01, weight_decay=0.5)
        self.scheduler = lr_scheduler.CosineAnnealingLR(self.optimizer, 10)
        self.train()
        self.snap = lion_torch.snapshot(self.optimizer, self.model, self.scheduler, clip=CLIP)

    def train(self):
        for _ in range(3):
            for p in self.model.parameters():
                p.grad = p.detach().clone()
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), CLIP.global_norm)
            self.optimizer.step()
            self.scheduler.step()
        return [p.detach().numpy().T.copy() for p in self.model.parameters()]


def in_torch(snap):
    model = torch.nn.ModuleDict(zip(["fc1", "fc2", "fc3"], fresh(), strict=True))
    optimizer = lion_torch.from_rule(snap.recipe, model.named_parameters(), fused=False)
    lion_torch.restore(snap, optimizer, model, weights=True)
    for _ in range(3):
        for p in model.parameters():
            p.grad = p.detach().clone()
        optimizer.step()
    return [p.detach().numpy().T for p in model.parameters()]


def in_jax(snap, names=("Dense_0", "Dense_1", "Dense_2"), mapping=None):
    recipe = snap.recipe_with(mapping) if mapping else snap.recipe
    layers = zip(names, (3, 4, 4), strict=True)
    params = {name: {"kernel": jnp.zeros((n, 4)), "bias": jnp.zeros(4)} for name, n in layers}
    tx = lion_jax.from_rule(recipe)
    state, params = lion_jax.restore(snap, tx.init(params), params, recipe, mapping, weights=True)
    for _ in range(3):
        updates, state = tx.update(params, state, params)
        params = optax.apply_updates(params, updates)
    return [np.asarray(params[name][role]) for name in names for role in ("kernel", "bias")]


def in_keras(snap):
    """It is saved and loaded on the way, which drops the model's name from each path."""
    model = keras.Sequential([keras.Input((3,)), *(keras.layers.Dense(4) for _ in range(3))])
    model.compile(lion_tf.from_rule(snap.recipe), "mse")
    lion_tf.restore(snap, model.optimizer, model, weights=True)
    model.save("model.keras")
    model = keras.saving.load_model("model.keras")
    for _ in range(3):
        model.optimizer.apply([keras.ops.copy(v) for v in model.weights], model.weights)
    return model.get_weights()


@pytest.mark.parametrize(
    "groups",
    [by_depth, *(pytest.param(x, marks=pytest.mark.slow) for x in (decay_groups, one_spared))],
)
def test_a_stock_run_goes_on_everywhere_with_nothing_retyped(groups, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = StockRun(groups)
    run.snap.save("run.safetensors")
    snap, expected = Snapshot.load("run.safetensors"), run.train()
    assert snap.recipe == run.snap.recipe == Rule.from_json(snap.recipe.to_json())
    assert (snap.recipe.schedule, snap.recipe.clip) == (Schedule("cosine", 10), CLIP)
    assert isinstance(snap.recipe, Partition if groups is by_depth else AdamW)
    assert snap.rule.schedule is None
    for wanted, *found in zip(expected, in_torch(snap), in_jax(snap), in_keras(snap), strict=True):
        np.testing.assert_allclose(found, [wanted] * 3, rtol=0, atol=2e-7)


def test_a_group_that_names_do_not_show_is_never_guessed():
    run, names = StockRun(one_spared), ("stem", "left", "right")
    with pytest.raises(
        ValueError, match=r'(?s)recipe_with.*"left/kernel": "\? \d.weight or \d.weight'
    ):
        in_jax(run.snap, names)
    found = in_jax(run.snap, names, {"left/*": "1.*", "right/*": "2.*"})
    for a, b in zip(found, run.train(), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=2e-7)


def test_a_bias_that_is_split_by_head_is_still_spared_after_a_change_and_a_pickle():
    recipe = StockRun(decay_groups).snap.recipe
    assert recipe.no_decay == NoDecay(max_rank=1)
    recipe = pickle.loads(pickle.dumps(dataclasses.replace(recipe, lr=1.0, schedule=None)))
    params = {"query": {"kernel": np.ones((4, 2, 2)), "bias": np.ones((2, 2))}}
    grads = {"query": {name: 0 * x for name, x in params["query"].items()}}
    new, _ = recipe.step(params, grads, recipe.init(params))
    assert (new["query"]["kernel"] == 0.9).all()
    assert (new["query"]["bias"] == 1).all()


def test_a_model_without_one_of_the_groups_and_one_without_names():
    recipe = StockRun(by_depth).snap.recipe
    params = {"1.weight": np.ones((4, 4)), "1.bias": np.ones(4)}
    new, _ = recipe.step(params, {n: 0 * x for n, x in params.items()}, recipe.init(params))
    assert [x.max() for x in new.values()] == [0.995, 1]
    with pytest.raises(ValueError, match="the parameters have none: name them"):
        lion_torch.from_rule(recipe, fresh().parameters())
    unnamed = lion_torch.from_rule(StockRun(decay_groups).snap.recipe, fresh().parameters())
    assert len(unnamed.param_groups[0]["params"]) == 6


def test_from_stock_keras_and_optax():
    layer = keras.layers.Dense(2)
    layer.build((3,))
    lr = keras.optimizers.schedules.CosineDecay(0.01, 10)
    optimizer = keras.optimizers.AdamW(lr, weight_decay=0.1, global_clipnorm=0.5)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    optimizer.apply([keras.ops.ones(v.shape) for v in layer.weights], layer.weights)
    shared = {"schedule": Schedule("cosine", 10), "clip": CLIP}
    expected = AdamW(0.01, weight_decay=0.1, like="keras", no_decay=NoDecay(max_rank=1), **shared)
    assert lion_tf.snapshot(optimizer, layer).recipe == expected

    params, lr = {"a": jnp.ones(2), "b": jnp.ones(3)}, optax.cosine_decay_schedule(0.01, 10)
    both = {"a": optax.adam(lr), "b": optax.sgd(lr, 0.5)}
    state = optax.partition(both, {"a": "a", "b": "b"}).init(params)
    rules = {"a": Adam(0.01, like="optax"), "b": SGD(0.01, momentum=0.5, like="optax")}
    recipe = lion_jax.snapshot(state, params, rules, learning_rate=lr).recipe
    assert [part.rule for part in recipe.parts] == [*rules.values()]
    assert recipe.schedule == Schedule("cosine", 10)


def test_the_loops_clipping_is_compared_on_a_restore():
    snap, model = StockRun(decay_groups).snap, fresh()
    optimizer = torch.optim.AdamW(decay_groups(model), 0.01)
    run = optimizer, model, lr_scheduler.CosineAnnealingLR(optimizer, 10)
    with pytest.warns(UserWarning, match=r"clip is Clip\(global_norm=0.5\) in the snapshot"):
        lion_torch.restore(snap, *run, weights=True)
    lion_torch.restore(snap, *run, clip=CLIP)
    with pytest.raises(ValueError, match="both the loop and the optimizer clip"):
        lion_torch.snapshot(lion_torch.SGD(model.parameters(), clip=CLIP), model, clip=CLIP)


def test_a_file_of_the_first_release_has_all_but_its_schedulers_schedule():
    snap = Snapshot.load(Path(__file__).parents[1] / "fixtures" / "snapshot-v1.safetensors")
    assert len({entry.rule for entry in snap._tensors.values()}) > 1
    with pytest.warns(UserWarning, match="the recipe lacks the schedule"):
        recipe = snap.recipe
    for name, weight in snap.weights.items():
        own = recipe._for_tensor(name, weight.ndim)._alone()
        assert own.replace(no_decay=None) == snap._tensors[name].rule
