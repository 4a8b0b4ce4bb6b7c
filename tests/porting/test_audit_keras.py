"""`lion_tf.AuditCallback`."""

import os
import subprocess
import sys

import keras
import numpy as np
import pytest
from keras import optimizers

import lion_core
import lion_tf

from .audited import assert_faults, slow

EVERY = [f"net/{layer}/{name}" for layer in "ab" for name in ("kernel", "bias")]
MUON = lion_core.Partition.muon([], lion_core.Muon(0.02, 0.0), lion_core.AdamW(weight_decay=0.1))


def fitted(optimizer, expect=None, steps=6, callbacks=(), dtype=None, resume=False, **how):
    keras.utils.set_random_seed(0)
    settings = {"bias_initializer": "random_normal", "dtype": dtype}
    layers = [keras.layers.Dense(n, "tanh", name=x, **settings) for n, x in [(80, "a"), (8, "b")]]
    model = keras.Sequential(layers, name="net")
    model.build((None, 32))
    if keras.backend.backend() == "torch":  # It has neither XLA nor several steps in one call.
        how = {}
    model.compile(optimizer, "mse", **how)
    x, y = (np.random.normal(size=(32 * steps, n)).astype("float32") for n in (32, 8))
    if resume:
        model.fit(x, y, verbose=0)
    callback = lion_tf.AuditCallback(expect)
    model.fit(x, y, verbose=0, callbacks=[*callbacks, callback])
    assert "_backend_apply_gradients" not in vars(optimizer)
    assert "make_train_function" not in vars(model)
    return callback.audit


def with_everything():
    schedule = optimizers.schedules.CosineDecay(0.01, 20)
    optimizer = optimizers.AdamW(schedule, 0.1, global_clipnorm=0.1, gradient_accumulation_steps=2)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


@pytest.mark.parametrize(
    ("build", "how"),
    [
        (with_everything, {"steps": 12}),
        slow(lambda: optimizers.AdamW(0.01, 0.1), {"jit_compile": True, "resume": True}),
        slow(lambda: optimizers.SGD(0.1, 0.9), {"run_eagerly": True, "resume": True}),
        slow(lambda: optimizers.RMSprop(clipnorm=0.1), {"steps_per_execution": 2}),
        slow(lambda: optimizers.LossScaleOptimizer(optimizers.Adam()), {}),
        slow(lambda: lion_tf.optimizers.AdamW(0.01, 0.1), {}),
        slow(lambda: lion_tf.Lion(1e-3, weight_decay=0.1), {"resume": True}),
        slow(lambda: lion_tf.from_rule(lion_core.AdamW(weight_decay=0.1, slot_dtype="int8")), {}),
        slow(
            lambda: lion_tf.from_rule(MUON),
            {},
        ),
    ],
)
def test_a_healthy_fit_passes(build, how, capsys):
    audit = fitted(build(), **how)
    assert audit.passed, str(audit)
    assert capsys.readouterr().out.count(str(audit)) == 1


class Faster(optimizers.Adam):
    def update_step(self, gradient, variable, learning_rate):
        super().update_step(gradient, variable, 1.05 * learning_rate)


@pytest.mark.slow
def test_a_subclass_that_is_off_by_a_constant():
    assert_faults(fitted(Faster(0.01)), EVERY, "lr is 1.05 times")


@pytest.mark.slow
def test_other_faults():
    class Decay(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            kernel = self.model.layers[0].kernel
            kernel.assign(kernel * 0.999)

    audit = fitted(optimizers.AdamW(0.01, 0.1), callbacks=[Decay()])
    assert_faults(audit, EVERY[:1], "and in the loop")
    audit = fitted(optimizers.Adam(0.01), lion_core.Lion(0.01))
    assert_faults(audit, EVERY, "another formula")
    audit = fitted(optimizers.SGD(1e-4), dtype="bfloat16")
    assert_faults(audit, EVERY, "lost to rounding")
    assert not fitted(lion_tf.SGD(1e-4), dtype="bfloat16").faults
    assert not fitted(optimizers.Adam(), steps=3).passed


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_on_another_backend(backend):
    command = [sys.executable, "-m", "pytest", __file__, "-m", "", "-k", "not another_backend"]
    environment = os.environ | {"KERAS_BACKEND": backend}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:]
