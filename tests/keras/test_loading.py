"""Saved slots reach the variables that they belong to, and saved settings hold."""

import keras
import numpy as np
import pytest

import lion_tf
from lion_tf import optimizers

from .runs import assert_all_identical, stepped, values

pytestmark = pytest.mark.filterwarnings("error:Skipping")


@keras.saving.register_keras_serializable(package="tests")
class Alike(keras.Model):
    """Two layers that Keras names, and that it loads after the optimizer."""

    def __init__(self, optimizer=None, frozen=None, **options):
        super().__init__(**options)
        self.pre, self.post = keras.layers.Dense(7), keras.layers.Dense(7)
        self(np.zeros((1, 7)))
        for at, layer in enumerate(self.layers):
            layer.trainable = at != frozen
        if optimizer:
            self.compile(optimizer, "mse")

    def call(self, x):
        return self.post(self.pre(x))

    def get_config(self):
        return {}


def trained(model, steps=2):
    stepped(model.optimizer, model.trainable_variables, range(steps))
    return model


@pytest.mark.parametrize("is_scaled", [False, True])
@pytest.mark.parametrize("library", [optimizers, lion_tf])
def test_one_frozen_layer_is_told_from_its_like(library, is_scaled, tmp_path):
    def new(frozen, steps):
        inner = library.SGD(0.1, 0.5)
        optimizer = keras.optimizers.LossScaleOptimizer(inner, 1.0) if is_scaled else inner
        return trained(Alike(optimizer, frozen), steps), inner

    (source, saved), (same, loaded), (other, skipped) = new(0, 2), new(0, 1), new(1, 1)
    source.save_weights(path := tmp_path / "run.weights.h5")
    same.load_weights(path)
    assert_all_identical(values(loaded.variables), values(saved.variables))

    before = values(skipped.variables)
    with pytest.warns(UserWarning, match="saved for other variables than .*kernel"):
        other.load_weights(path)
    assert_all_identical(other.get_weights(), source.get_weights())
    if is_scaled:  # It has overwritten the state, which therefore starts anew.
        assert not any(x.any() for x in values([skipped.iterations, *skipped.variables[-2:]]))
    else:
        assert_all_identical(values(skipped.variables), before)


@pytest.mark.parametrize("by", ["var_list", "var_names"])
def test_a_drop_in_keeps_its_exclusions_from_decay(by, tmp_path):
    model = Alike(optimizers.SGD(0.5, weight_decay=1.0))
    chosen = [layer.bias for layer in model.layers] if by == "var_list" else ["bias"]
    model.optimizer.exclude_from_weight_decay(**{by: chosen})
    trained(model).save(tmp_path / "run.keras")
    loaded = keras.saving.load_model(tmp_path / "run.keras")
    assert_all_identical(trained(loaded).get_weights(), trained(model).get_weights())


@pytest.mark.parametrize("library", [optimizers, lion_tf])
def test_a_pattern_for_a_layer_that_was_renamed_is_not_lost(library, tmp_path):
    model = Alike()
    model.compile(library.SGD(0.5, weight_decay=1.0, no_decay=[model.pre.bias.path]), "mse")
    trained(model).save(tmp_path / "run.keras")
    with pytest.warns(UserWarning, match="Dropping the no_decay pattern"):
        loaded = keras.saving.load_model(tmp_path / "run.keras")
    with pytest.raises(ValueError, match="matches none of"):
        trained(loaded)
    assert_all_identical(loaded.get_weights(), model.get_weights())
