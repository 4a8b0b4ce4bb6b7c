"""One small classifier, written in each framework, with ways to plant a fault in it.

Names, order and layouts differ as they do in real ports. `record` is a function that adds the line.
"""

from itertools import pairwise

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import torch

SIZES, BATCH = (12, 16, 16, 4), 16
LAYERS = ("stem", "mix", "head")


def weights(seed=0):
    """Kernels as (inputs, outputs). Biases start at zero, so values cannot tell them apart."""
    random = np.random.default_rng(seed)
    shapes = pairwise(SIZES)
    return [np.float32(random.normal(size=shape) * shape[0] ** -0.5) for shape in shapes]


def batches(steps, seed=1):
    teacher = np.random.default_rng(2).normal(size=(SIZES[0], SIZES[-1]))
    x = np.float32(np.random.default_rng(seed).normal(size=(steps, BATCH, SIZES[0])))
    return x, np.argmax(x @ teacher, axis=-1)


def torch_model(kernels=None):
    layers = [torch.nn.Linear(*kernel.shape) for kernel in kernels or weights()]
    for layer, kernel in zip(layers, kernels or weights(), strict=True):
        layer.load_state_dict(
            {"weight": torch.tensor(kernel.T), "bias": torch.zeros(len(kernel.T))}
        )
    return torch.nn.Sequential(layers[0], torch.nn.ReLU(), layers[1], torch.nn.ReLU(), layers[2])


def torch_loss(model, x, y):
    return torch.nn.functional.cross_entropy(model(torch.tensor(x)), torch.tensor(y))


def train_torch(model, optimizer, data, before_step=lambda: None, after_step=lambda: None):
    for x, y in zip(*data, strict=True):
        optimizer.zero_grad()
        torch_loss(model, x, y).backward()
        before_step()
        optimizer.step()
        after_step()
    return [param.detach().numpy() for param in model.parameters()]


def jax_params(kernels=None):
    return {
        name: {"kernel": jnp.asarray(kernel), "bias": jnp.zeros(kernel.shape[1])}
        for name, kernel in zip(LAYERS, kernels or weights(), strict=True)
    }


def jax_loss(params, x, y, activation=jax.nn.relu):
    for name in LAYERS:
        x = x @ params[name]["kernel"] + params[name]["bias"]
        x = x if name == LAYERS[-1] else activation(x)
    return optax.softmax_cross_entropy_with_integer_labels(x, y).mean()


def train_jax(optimizer, data, kernels=None, loss=jax_loss, jit=jax.jit):
    @jit
    def step(params, state, x, y):
        updates, state = optimizer.update(jax.grad(loss)(params, x, y), state, params)
        return optax.apply_updates(params, updates), state

    params = jax_params(kernels)
    state = optimizer.init(params)
    for x, y in zip(*data, strict=True):
        params, state = step(params, state, x, y)
    jax.effects_barrier()
    return [np.asarray(leaf) for leaf in jax.tree.leaves(params)]


def keras_model(kernels=None, **head):
    model = keras.Sequential(
        [
            keras.Input(SIZES[:1]),
            keras.layers.Dense(SIZES[1], "relu", name="first"),
            keras.layers.Dense(SIZES[2], "relu", name="second"),
            keras.layers.Dense(SIZES[3], name="third", **head),
        ],
        name="net",
    )
    for layer, kernel in zip(model.layers, kernels or weights(), strict=True):
        layer.kernel.assign(kernel)
    return model


def fit_keras(model, optimizer, data, record=lambda: None, **options):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, **options)
    record()
    x, y = data
    model.fit(x.reshape(-1, SIZES[0]), y.reshape(-1), BATCH, shuffle=False, verbose=0)
    return model.get_weights()
