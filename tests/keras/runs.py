"""Steps and models that need nothing but Keras."""

import keras
import numpy as np

from lion_core._util.dtypes import to_numpy
from tests.support.identical import assert_identical

# XLA compiles once for each formula and shape, so most tests share this one.
SHAPE = (5, 7)


def normal(seed, dtype="float32", shape=SHAPE):
    real, imaginary = np.random.default_rng(seed).normal(size=(2, *shape))
    return np.asarray(real + 1j * imaginary if "complex" in dtype else real, to_numpy(dtype))


def variable(seed=0, dtype="float32", name="kernel", **options):
    return keras.Variable(normal(seed, dtype), dtype=dtype, name=name, **options)


def apply(optimizer, arrays, variables):
    grads = [keras.ops.convert_to_tensor(array, array.dtype.name) for array in arrays]
    if keras.backend.backend() != "jax" or not hasattr(optimizer, "inner_optimizer"):
        return optimizer.apply(grads, variables)
    if not optimizer.built:  # On JAX, a LossScaleOptimizer has only stateless steps.
        optimizer.build(variables)
    old = ([v.value for v in held] for held in (optimizer.variables, variables))
    weights, state = optimizer.stateless_apply(next(old), grads, next(old))
    for held, value in zip(variables + optimizer.variables, weights + state, strict=True):
        held.assign(value)
    return None


def stepped(optimizer, variables, steps):
    """The variables' values after these steps, each of which has its own seeded gradients."""
    for step in steps:
        grads = [normal([step, at], v.dtype, v.shape) for at, v in enumerate(variables)]
        apply(optimizer, grads, variables)
    return values(variables)


def values(variables):
    return [np.array(v.numpy()) for v in variables]


def assert_all_identical(actual, expected):
    for at, (a, b) in enumerate(zip(actual, expected, strict=True)):
        assert_identical(a, b, f"value {at}")


def assert_all_close(actual, expected, optimizer=None):
    """Within the rounding of a few float32 steps, or of Muon's products of 14-bit numbers."""
    atol = 2e-3 if type(optimizer).__name__ == "Muon" else 2e-6
    for at, (a, b) in enumerate(zip(actual, expected, strict=True)):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        np.testing.assert_allclose(a, b, rtol=2e-5, atol=atol, err_msg=f"value {at}")


def state_of(optimizer):
    """Without what stock's Adafactor writes for a matrix, and never reads."""
    unread = {id(v) for v in getattr(optimizer, "_v", ()) if len(v.shape) > 1}
    return values(v for v in optimizer.variables if id(v) not in unread)


@keras.saving.register_keras_serializable(package="tests")
class Weighted(keras.layers.Layer):
    """With `total` as the loss, its gradient is its input, however a backend differentiates."""

    def build(self, shape):
        self.kernel = self.add_weight(SHAPE, lambda *_, **__: normal(0), name="kernel")

    def call(self, x):
        return x * self.kernel


@keras.saving.register_keras_serializable(package="tests")
def total(_, y):
    return keras.ops.sum(y)


def model_with(optimizer, **options):
    model = keras.Sequential([keras.Input(SHAPE), Weighted(name="layer")], name="model")
    model.compile(optimizer, total, **options)
    return model


def fitted(model, steps):
    """As `stepped`, through `fit`."""
    x = np.stack([normal([step, 0]) for step in steps])
    model.fit(x, x, batch_size=1, shuffle=False, verbose=0)
    return model.get_weights()
