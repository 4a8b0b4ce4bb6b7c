"""A Partition's `learning_rate` is its first part's, and the others keep their ratio to it."""

import keras
import numpy as np
import pytest

import lion_tf
from lion_core import SGD, Lion, Part, Partition

from .runs import normal, values

RULE = Partition([Part(Lion(0.25), min_rank=2), SGD(0.5)])
STEPWISE = keras.optimizers.schedules.PiecewiseConstantDecay([1], [0.25, 0.125])


def model_with(optimizer, frozen=()):
    layers = [keras.layers.Dense(1, name=x, trainable=x not in frozen) for x in ("embed", "head")]
    model = keras.Sequential([keras.Input((1,)), *layers], name="model")
    model.compile(optimizer, "mse")
    return model


def trained(optimizer, *callbacks):
    """Three epochs of one step, each with gradients of 1."""
    layer = keras.layers.Dense(1, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((1,)), layer])
    model.compile(optimizer, lambda _, y: y)
    x = np.ones((1, 1), "float32")
    model.fit(x, x, epochs=3, verbose=0, callbacks=list(callbacks))
    return [weight.item() for weight in model.get_weights()]


@pytest.mark.sampled(1)
@pytest.mark.parametrize("by", ["scheduler", "plateau", "schedule"])
def test_keras_moves_a_real_lr(by):
    optimizer = lion_tf.from_rule(RULE, **{"learning_rate": STEPWISE} if by == "schedule" else {})
    assert float(optimizer.learning_rate) == 0.25
    callbacks = {
        "scheduler": [keras.callbacks.LearningRateScheduler(lambda at, _: [0.25, 0.125][at > 1])],
        "plateau": [keras.callbacks.ReduceLROnPlateau("loss", 0.5, 1, min_delta=1e9)],
    }
    assert trained(optimizer, *callbacks.get(by, ())) == [-0.625, -1.25]


@pytest.mark.parametrize("name", ["weight_decay", "momentum", "beta_1"])
def test_a_setting_of_the_parts_is_refused_on_the_whole(name):
    with pytest.raises(AttributeError, match=f"{name} belongs to the Partition's parts"):
        setattr(lion_tf.from_rule(RULE), name, 0.0)


def test_the_parts_can_be_replaced():
    optimizer, w = lion_tf.from_rule(RULE), keras.Variable([1.0])
    optimizer.parts = [RULE.parts[0], SGD(0.5, weight_decay=0.5)]
    optimizer.apply([keras.ops.zeros(1)], [w])
    assert w.numpy().tolist() == [0.75]


def test_a_model_opens_after_the_layer_of_a_part_was_frozen(tmp_path):
    model = model_with(lion_tf.from_rule(Partition([Part(Lion(0.25), "embed"), SGD(0.5)])))
    model.optimizer.build(model.trainable_variables)
    model.layers[0].trainable = False
    model.save(tmp_path / "run.keras")
    with (
        pytest.warns(UserWarning, match="Dropping the Partition's pattern 'embed'"),
        pytest.warns(UserWarning, match="Skipping the state"),
    ):
        loaded = keras.saving.load_model(tmp_path / "run.keras")
    variables = loaded.trainable_variables
    before = values(variables)
    loaded.optimizer.apply([keras.ops.ones(v.shape) for v in variables], variables)
    assert [x.item() for x in values(variables)] == [(x - 0.5).item() for x in before]


def test_the_drop_in_muon_has_muons_lr_whichever_part_is_first():
    found = []
    for library in (lion_tf.optimizers, keras.optimizers):
        table = keras.Variable(normal(0), name="embeddings")
        library.Muon(0.1, adam_lr_ratio=0.25).apply([keras.ops.array(normal(1))], [table])
        found.append(table.numpy())
    np.testing.assert_allclose(*found, atol=1e-5)
