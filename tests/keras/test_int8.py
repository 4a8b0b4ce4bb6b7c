"""8-bit slots on each of Keras's backends, in both kinds of class, and through a saved model."""

from functools import partial

import keras
import numpy as np
import pytest

import lion_tf
from lion_core import SGD
from lion_tf import optimizers

from .runs import assert_all_identical, normal, stepped, values

SHAPE = (31, 27)


def model_with(optimizer):
    layer = keras.layers.Dense(SHAPE[1], use_bias=False, name="layer")
    model = keras.Sequential([keras.Input(SHAPE[:1]), layer], name="model")
    model.set_weights([normal(0, shape=SHAPE)])
    model.compile(optimizer, "mse")
    return model


@pytest.mark.parametrize("build", [optimizers.SGD, partial(lion_tf.SGD, like="keras")])
def test_a_saved_run_goes_on_with_the_references_bytes(build, tmp_path):
    """Keras's SGD keeps its momentum negated, but codes have our sign."""
    model = model_with(build(0.125, 0.9, slot_dtype="int8"))
    stepped(model.optimizer, model.trainable_variables, range(2))
    model.save(tmp_path / "run.keras")
    model = keras.saving.load_model(tmp_path / "run.keras")
    found = stepped(model.optimizer, model.trainable_variables, range(2, 4))
    found += [x for x in values(model.optimizer.variables) if x.dtype == np.int8]

    rule, weight = SGD(0.125, 0.9, like="keras", slot_dtype="int8"), normal(0, shape=SHAPE)
    state = rule.init(weight)
    for step in range(4):
        weight, state = rule.step(weight, normal([step, 0], shape=SHAPE), state)
    assert_all_identical(found, [weight, *state.slots.values()])
