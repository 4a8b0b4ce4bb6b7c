"""Saved state when the trained variables change, or a subclass adds variables of its own."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf

import lion_tf
from tests.keras.test_loading import Alike

from .runs import normal
from .test_saving import by_checkpoint, by_weights_file, state_of


def two_layers(optimizer, seed=0, frozen=()):
    layers = [keras.layers.Dense(size, name=name) for name, size in [("first", 7), ("last", 2)]]
    model = keras.Sequential([keras.Input((5,)), *layers], name="model")
    model.set_weights([normal(seed, shape=weight.shape) for weight in model.weights])
    freeze(model, frozen)
    model.compile(optimizer, "mse")
    return model


def freeze(model, names):
    for layer in model.layers:
        layer.trainable = layer.name not in names


def step(model, grad=1.0):
    variables = model.trainable_variables
    model.optimizer.apply([tf.fill(variable.shape, grad) for variable in variables], variables)


def weights_of(model):
    return [weight.tolist() for weight in model.get_weights()]


def inner_state(model):
    return state_of(getattr(model.optimizer, "inner_optimizer", model.optimizer))


def reloaded(model, folder):
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras")


def adam(scaled):
    inner = lion_tf.Adam(0.1)
    return keras.optimizers.LossScaleOptimizer(inner, initial_scale=1.0) if scaled else inner


@pytest.mark.filterwarnings("ignore:Skipping variable loading")  # From LossScaleOptimizer itself.
@pytest.mark.parametrize(
    ("frozen", "scaled"), [(["first"], False), (["first"], True), (["first", "last"], False)]
)
def test_a_model_that_was_frozen_after_fit_opens(frozen, scaled, tmp_path):
    model = two_layers(adam(scaled))
    model.fit(normal(1, shape=(4, 5)), normal(2, shape=(4, 2)), verbose=0)
    freeze(model, frozen)
    with pytest.warns(UserWarning, match="Skipping the state.* has 11 variables"):
        loaded = reloaded(model, tmp_path)
    assert weights_of(loaded) == weights_of(model)
    assert int(loaded.optimizer.iterations) == 0


@pytest.mark.filterwarnings("ignore:Skipping variable loading")
@pytest.mark.parametrize(
    ("then", "now", "scaled", "move"),
    [
        (["first"], [], False, by_weights_file),
        (["first"], [], False, by_checkpoint),
        (["first"], ["last"], False, by_weights_file),
        (["first"], ["last"], False, by_checkpoint),
        ([], ["first"], True, by_weights_file),
    ],
)
def test_weights_load_whole_beside_state_for_other_variables(then, now, scaled, move, tmp_path):
    source, target = two_layers(adam(scaled), 0, then), two_layers(adam(scaled), 1, now)
    for model in (source, source, target):
        step(model)
    before = inner_state(target)
    with pytest.warns(UserWarning, match="Skipping the state.*: the state"):
        move(source, target, tmp_path)
    assert weights_of(target) == weights_of(source)
    assert inner_state(target) == before


def test_a_built_loss_scale_optimizer_refuses_a_checkpoint_for_other_variables(tmp_path):
    source, target = two_layers(adam(True)), two_layers(adam(True), 1, ["first"])
    for model in (source, target):
        step(model)
    before = weights_of(target), state_of(target.optimizer)
    with pytest.raises(ValueError, match="restore the checkpoint before the optimizer is built"):
        by_checkpoint(source, target, tmp_path)
    assert (weights_of(target), state_of(target.optimizer)) == before


@pytest.mark.parametrize("scaled", [False, True])
def test_a_checkpoint_that_waits_for_other_variables_leaves_a_fresh_optimizer(scaled, tmp_path):
    source = two_layers(adam(scaled))
    target, fresh = (two_layers(adam(scaled), 1, ["first"]) for _ in range(2))
    step(source, -3.0)
    by_checkpoint(source, target, tmp_path)
    fresh.set_weights(source.get_weights())
    with pytest.warns(UserWarning, match="Skipping the state.*last/kernel' needs"):
        step(target)
    step(fresh)
    assert weights_of(target) == weights_of(fresh)
    assert inner_state(target) == inner_state(fresh)


def test_a_checkpoint_that_fits_is_restored_after_one_that_was_skipped(tmp_path):
    target, fitting = (two_layers(lion_tf.Adam(), seed, ["first"]) for seed in (0, 1))
    other = two_layers(lion_tf.Adam())
    for model in (target, other, fitting, fitting):
        step(model)
    with pytest.warns(UserWarning, match="Skipping the state"):
        by_checkpoint(other, target, tmp_path)
    by_checkpoint(fitting, target, tmp_path)
    assert state_of(target.optimizer) == state_of(fitting.optimizer)


@pytest.mark.filterwarnings("ignore:Skipping the state")
@pytest.mark.parametrize(
    ("by_pattern", "message"),
    [
        (True, "Dropping the no_decay pattern 'first/bias'"),
        (False, "now holds '[^']*last/bias'\\."),
    ],
    ids=["no_decay", "var_list"],
)
def test_exclusions_from_decay_outlast_a_frozen_layer(by_pattern, message, tmp_path):
    no_decay = ["first/bias", "last/bias"] if by_pattern else None
    model = two_layers(lion_tf.Lion(0.5, weight_decay=1, no_decay=no_decay))
    if not by_pattern:
        model.optimizer.exclude_from_weight_decay([layer.bias for layer in model.layers])
    model.optimizer.build(model.trainable_variables)
    freeze(model, ["first"])
    with pytest.warns(UserWarning, match=message):
        loaded = reloaded(model, tmp_path)
    step(loaded, 0.0)
    *frozen, kernel, bias = model.get_weights()
    assert weights_of(loaded) == [x.tolist() for x in (*frozen, kernel / 2, bias)]


def test_a_config_that_has_only_the_positions_of_its_exclusions():
    variables = [tf.Variable(1.0), tf.Variable(1.0)]
    config = lion_tf.Lion(0.5, weight_decay=1).get_config()
    config["exclusions"] = {"names": [], "paths": [], "listed": [False, True]}
    lion_tf.Lion.from_config(config).apply([0.0, 0.0], variables)
    assert [float(variable) for variable in variables] == [0.5, 1]
    with pytest.warns(UserWarning, match="var_list now holds none"):
        lion_tf.Lion.from_config(config).build(variables[:1])


class Summing(lion_tf.SGD):
    """Keeps the number of its calls, and the sum of each variable's gradients."""

    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.count = self.add_variable((), name="calls")

    def build(self, variables):
        super().build(variables)
        self.sums = [self.add_variable_from_reference(v, "sum") for v in variables]

    def apply(self, grads, trainable_variables):
        super().apply(grads, trainable_variables)
        self.count.assign_add(1)
        for total, grad in zip(self.sums, grads, strict=True):
            total.assign_add(grad)


@pytest.mark.parametrize(
    ("move", "is_built"), [(by_checkpoint, True), (by_checkpoint, False), (by_weights_file, True)]
)
def test_the_variables_of_a_subclass_are_saved(move, is_built, tmp_path):
    source, target = (two_layers(Summing(momentum=0.5, use_ema=True), seed) for seed in (0, 1))
    step(source, 2.0)
    if is_built:
        target.optimizer.build(target.trainable_variables)
    move(source, target, tmp_path)
    for model in (source, target):
        step(model)
    assert float(target.optimizer.count) == 2
    assert np.unique(target.optimizer.sums[0]).tolist() == [3]
    assert state_of(target.optimizer) == state_of(source.optimizer)


def test_a_snapshot_says_that_it_lacks_the_variables_of_a_subclass():
    model = two_layers(Summing())
    step(model)
    with pytest.warns(UserWarning, match="the state that Summing adds is not part"):
        snap = lion_tf.snapshot(model.optimizer, model)
    with pytest.warns(UserWarning, match="the state that Summing adds is not part"):
        lion_tf.restore(snap, model.optimizer, model)


@pytest.mark.parametrize("is_built", [False, True])
@pytest.mark.parametrize("frozen", [0, 1])
def test_a_checkpoint_tells_one_frozen_layer_from_its_like(frozen, is_built, tmp_path):
    source, target = Alike(lion_tf.Adam(), frozen=0), Alike(lion_tf.Adam(), frozen)
    step(source)
    if is_built:
        target.optimizer.build(target.trainable_variables)
    with warnings.catch_warnings(record=True, action="always") as caught:
        by_checkpoint(source, target, tmp_path)
        target.optimizer.build(target.trainable_variables)
    assert sum("for other variables than" in str(x.message) for x in caught) == frozen
    assert weights_of(target) == weights_of(source)
    assert (inner_state(target) == inner_state(source)) == (not frozen)
    assert int(target.optimizer.iterations) == (not frozen)
