"""Debugging modes, sharding and adapted layers change no value of ours."""

from contextlib import contextmanager

import keras
import numpy as np
import pytest

import lion_tf
from lion_core import Adafactor, Yogi
from lion_tf import optimizers

from .runs import assert_all_close, assert_all_identical, fitted, model_with, normal, stepped
from .test_identical import gradients, reference

BACKEND = keras.backend.backend()


@contextmanager
def debugging():
    if BACKEND == "tensorflow":
        import tensorflow as tf

        tf.debugging.enable_check_numerics()
        try:
            yield
        finally:
            tf.debugging.disable_check_numerics()
    elif BACKEND == "jax":
        import jax

        with jax.debug_nans(True), jax.debug_infs(True), jax.disable_jit():
            yield
    else:
        import torch

        with torch.autograd.set_detect_anomaly(True):
            yield


def test_checks_for_nan_do_not_trip_over_the_steps_own_constants():
    rule = Adafactor(eps_in_max=False, factor="none", maximize=True)  # No other test traces it.
    with debugging():
        found = fitted(model_with(lion_tf.from_rule(rule), jit_compile=False), [0])
    assert_all_identical(found, reference(rule, gradients(1)))


@contextmanager
def sharding_kernels(folder):
    if BACKEND == "torch":
        from torch import distributed

        distributed.init_process_group("gloo", f"file://{folder}/ranks", world_size=1, rank=0)
    devices = keras.distribution.list_devices()
    mesh = keras.distribution.DeviceMesh((1, len(devices)), ["batch", "model"], devices)
    layouts = keras.distribution.LayoutMap(mesh)
    layouts["kernel"] = (None, "model")
    try:
        with keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch").scope():
            yield
    finally:
        if BACKEND == "torch":
            distributed.destroy_process_group()


@pytest.mark.skipif(BACKEND == "tensorflow", reason="it has strategies")
def test_a_sharded_model(tmp_path):
    def run():
        w = keras.Variable(normal(0, shape=(16, 16)), dtype="bfloat16", name="kernel")
        optimizer = lion_tf.from_rule(Yogi(slot_dtype={"exp_avg": "int8"}))
        return stepped(optimizer, [w], range(2)), optimizer.variables[3:5]

    with sharding_kernels(tmp_path):
        found, slots = run()
        assert [slot._layout.axes for slot in slots] == [(None, "model")] * 2
    assert_all_identical(found, run()[0])


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Skipping")
def test_lora_on_a_quantised_layer_trains_and_resumes_as_with_stock(tmp_path):
    def run(library):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((7,)), layer := keras.layers.Dense(7)])
        layer.quantize("int8")
        layer.enable_lora(2)
        model.compile(library.AdamW(0.01), "mse")
        return model, model.fit(normal(0), normal(1), epochs=2, verbose=0)

    (ours, _), (stock, _) = run(optimizers), run(keras.optimizers)
    assert_all_close(*([np.array(v.numpy()) for v in x.trainable_weights] for x in (ours, stock)))
    ours.save_weights(tmp_path / "run.weights.h5")
    (other := run(optimizers)[0]).optimizer.iterations.assign(0)
    other.load_weights(tmp_path / "run.weights.h5")
    assert int(other.optimizer.iterations) == 2
