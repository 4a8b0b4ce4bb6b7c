"""The same steps in the NumPy reference and in each of lion_tf's execution modes."""

import keras
import numpy as np
import tensorflow as tf

import lion_tf
from tests.keras.runs import SHAPE, normal
from tests.support.identical import assert_identical

MODES = ["eager", "graph", "xla", "functional"]


def stream(params, steps):
    """Seeded gradients for a dict of parameters."""
    return [
        {k: normal([step, at], p.dtype.name, p.shape) for at, (k, p) in enumerate(params.items())}
        for step in range(steps)
    ]


def reference(rule, params, gradients, lrs=None):
    """The last parameters and slots."""
    state = rule.init(params)
    for grads, lr in zip(gradients, lrs or [None] * len(gradients), strict=True):
        params, state = rule.step(params, grads, state, lr)
    return params, state.slots


def traced(function, mode):
    if mode == "eager":
        return function
    return tf.function(function, jit_compile=mode == "xla", autograph=False)


def variables_for(params):
    return {k: keras.Variable(p, dtype=p.dtype.name, name=k) for k, p in params.items()}


def drive(optimizer, variables, gradients, mode="eager", lrs=None):
    """Step a dict of variables. Returns the parameters and slots, as `reference` does."""
    step = traced(lambda g: optimizer.apply([g[k] for k in variables], variables.values()), mode)
    for at, grads in enumerate(gradients):
        if lrs:
            optimizer.learning_rate = lrs[at]
        step({k: tf.constant(g) if isinstance(g, np.ndarray) else g for k, g in grads.items()})
    return held(optimizer, variables)


def held(optimizer, variables):
    slots = {name: slot.numpy() for name, slot in optimizer._own.shared.items()}
    for key, variable in variables.items():
        for name, slot in optimizer._slots_of(variable).items():
            slots.setdefault(name, {})[key] = slot.numpy()
    return {key: variable.numpy() for key, variable in variables.items()}, slots


def run(rule, params, gradients, mode="eager", lrs=None):
    if mode != "functional":
        return drive(lion_tf.from_rule(rule), variables_for(params), gradients, mode, lrs)
    optimizer = lion_tf.functional(rule)
    state = optimizer.initialize(params)
    for at, grads in enumerate(gradients):
        if lrs:
            state = state._replace(hyperparams={**state.hyperparams, "lr": lrs[at]})
        state, params = optimizer.next(state, params, grads)
    return tf.nest.map_structure(lambda tensor: tensor.numpy(), (params, state.slots))


def assert_same(actual, expected):
    """Compare two pairs of parameters and slots."""
    assert actual[1].keys() == expected[1].keys()
    for name, nest in {"param": expected[0], **expected[1]}.items():
        if not isinstance(nest, dict):
            assert_identical(np.asarray(actual[1][name]), nest, name)
            continue
        for key, value in nest.items():
            if value is not None:
                found = actual[0] if name == "param" else actual[1][name]
                assert_identical(found[key], value, f"{name} of {key}")


def assert_follows(rule, params, gradients, mode="eager", lrs=None):
    assert_same(run(rule, params, gradients, mode, lrs), reference(rule, params, gradients, lrs))


def small_model(optimizer, dtype=None, **options):
    """A compiled linear model whose kernel has `SHAPE`."""
    layer = keras.layers.Dense(SHAPE[1], dtype=dtype, name="dense")
    model = keras.Sequential([keras.Input(SHAPE[:1]), layer], name="model")
    model.set_weights([normal(1), normal(2, shape=SHAPE[1:])])
    if dtype:
        model.dtype_policy = dtype
    model.compile(optimizer, "mse", **options)
    return model


def train(model, steps, **options):
    """`steps` updates, all on one batch."""
    x, y = normal(3, shape=(8, SHAPE[0])), normal(4, shape=(8, SHAPE[1]))
    return model.fit(x, y, batch_size=8, epochs=steps, shuffle=False, verbose=0, **options)
