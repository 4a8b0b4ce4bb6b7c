"""`record` sketches the forward pass of `fit` on each backend, but not that of its validation."""

import keras
import numpy as np
import pytest

import lion_tf
from lion_porting.diff import compare
from lion_porting.trace import Trace


@pytest.mark.slow
def test_another_eps_is_found_behind_a_recurrent_layer(tmp_path):
    x, layers = np.random.default_rng(0).random((12, 3, 4)), keras.layers
    for side, eps in (("a", 1e-3), ("b", 1e-5)):
        keras.utils.set_random_seed(0)
        norm = layers.BatchNormalization(epsilon=eps)
        model = keras.Sequential([keras.Input((3, 4)), layers.SimpleRNN(4), norm, layers.Dense(1)])
        model.compile(keras.optimizers.SGD(), "mse")
        with lion_tf.record(model.optimizer, tmp_path / side, model):
            model.fit(x, x[:, 0, 0], 8, shuffle=False, verbose=0, validation_data=(x, x[:, 0, 0]))
    a, b = Trace(tmp_path / "a"), Trace(tmp_path / "b")
    assert len(b.step(2).forward().numbers("loss")) == 1
    finding = compare(b, a).finding
    assert (finding.step, finding.part, finding.layer) == (1, "model", norm.path)


@pytest.mark.parametrize("module", [lion_tf, lion_tf.optimizers], ids=["own", "drop-in"])
def test_our_optimizers_are_recorded_in_fit(module, tmp_path):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, use_bias=False)])
    model.compile(module.SGD(0.25), "mse")
    with lion_tf.record(model.optimizer, tmp_path, model):
        model.fit(np.ones((2, 2)), np.ones(2), 1, verbose=0)
    assert compare(Trace(tmp_path), Trace(tmp_path)).verdict == "identical"
    assert list(Trace(tmp_path).numbers) == [1, 2]
