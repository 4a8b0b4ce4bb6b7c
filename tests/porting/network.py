"""One network in three frameworks, with its weights ported by hand and one stream of gradients.

It has an embedding, a convolution, a flatten, a square layer and a norm. No two frameworks share a
layer's name. Weights and gradients go in and out in torch's names and layouts.
"""

from functools import cache, partial

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import torch

import lion_jax
import lion_tf
import lion_torch
from tests.support.identical import assert_identical

from .quick import quick_jit

SHAPES = {
    "tokens.weight": (7, 2),
    "conv.weight": (4, 2, 2, 2),
    "conv.bias": (4,),
    "after.weight": (4, 24),
    "square.weight": (4, 4),
    "norm.weight": (4,),
    "norm.bias": (4,),
}

_LAYOUTS = {
    "conv.weight": lambda w: w.transpose(2, 3, 1, 0),
    "after.weight": lambda w: w.reshape(4, 4, 2, 3).transpose(2, 3, 1, 0).reshape(24, 4),
    "square.weight": lambda w: w.T,
}
JAX_NAMES = dict(
    zip(
        SHAPES,
        [
            "Embed_0/embedding",
            "Conv_0/kernel",
            "Conv_0/bias",
            "Dense_0/kernel",
            "Dense_1/kernel",
            "LayerNorm_0/scale",
            "LayerNorm_0/bias",
        ],
        strict=True,
    )
)


def random_tensors(seed):
    random = np.random.default_rng(seed)
    return {name: random.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}


START = random_tensors(1000)


def channels_last(name, array):
    return np.ascontiguousarray(_LAYOUTS.get(name, lambda w: w)(array))


def channels_first(name, array):
    places = channels_last(name, np.arange(array.size).reshape(SHAPES[name]))
    return np.asarray(array).reshape(-1)[np.argsort(places, axis=None)].reshape(SHAPES[name])


def assert_same_weights(a, b):
    for name in SHAPES:
        assert_identical(a[name], b[name], name)


def distance(a, b):
    """The worst tensor's error, relative to how far `b` has travelled."""
    return max(np.linalg.norm(a[n] - b[n]) / np.linalg.norm(b[n] - START[n]) for n in SHAPES)


class Run:
    def train(self, start, stop):
        for step in range(start, stop):
            self.step(random_tensors(step))
        return self

    @property
    def mapping_from_torch(self):
        return {own: (name, partial(channels_last, name)) for name, own in self.names.items()}


class TorchRun(Run):
    """`make` takes the named parameters, and `schedule` the optimizer."""

    def __init__(self, make, weights=START, schedule=None, dtype=torch.float32):
        self.model = torch.nn.ModuleDict(
            {
                "tokens": torch.nn.Embedding(7, 2),
                "conv": torch.nn.Conv2d(2, 4, 2),
                "flatten": torch.nn.Flatten(),
                "after": torch.nn.Linear(24, 4, bias=False),
                "square": torch.nn.Linear(4, 4, bias=False),
                "norm": torch.nn.LayerNorm(4),
            }
        ).to(dtype)
        self.model.load_state_dict({n: torch.tensor(np.float32(w)) for n, w in weights.items()})
        self.optimizer = make(list(self.model.named_parameters()))
        self.scheduler = schedule and schedule(self.optimizer)

    @classmethod
    def ours(cls, rule, weights=START, **options):
        return cls(
            lambda params: lion_torch.from_rule(rule, params, fused=False), weights, **options
        )

    def step(self, grads):
        for name, param in self.model.named_parameters():
            param.grad = torch.tensor(grads[name]).to(param.dtype)
        self.optimizer.step()
        if self.scheduler:
            self.scheduler.step()

    @property
    def weights(self):
        return {n: p.detach().float().numpy().copy() for n, p in self.model.named_parameters()}

    def snapshot(self):
        return lion_torch.snapshot(self.optimizer, self.model, self.scheduler)

    def restore(self, snap, **options):
        lion_torch.restore(snap, self.optimizer, self.model, self.scheduler, **options)
        return self


@cache
def _compiled_step(transformation):
    def step(params, state, grads):
        updates, state = transformation.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return quick_jit(step)


class JaxRun(Run):
    """`described` is what snapshot and restore are told beside the rule."""

    names = JAX_NAMES

    def __init__(self, transformation, rule, weights=START, dtype=jnp.float32, **described):
        self.rule, self.described, self.dtype = rule, described, dtype
        self.params = self._tree(weights)
        self.state = transformation.init(self.params)
        self._step = _compiled_step(transformation)

    @classmethod
    def ours(cls, rule, weights=START, **options):
        return cls(lion_jax.from_rule(rule), rule, weights, **options)

    def _tree(self, tensors):
        tree = {}
        for name, path in JAX_NAMES.items():
            layer, leaf = path.split("/")
            array = channels_last(name, tensors[name]).astype(self.dtype)
            tree.setdefault(layer, {})[leaf] = jax.device_put(array)
        return tree

    def step(self, grads):
        self.params, self.state = self._step(self.params, self.state, self._tree(grads))

    @property
    def weights(self):
        paths = {name: path.split("/") for name, path in JAX_NAMES.items()}
        arrays = {name: self.params[layer][leaf] for name, (layer, leaf) in paths.items()}
        return {n: channels_first(n, np.asarray(x).astype(np.float32)) for n, x in arrays.items()}

    def snapshot(self):
        return lion_jax.snapshot(self.state, self.params, self.rule, **self.described)

    def restore(self, snap, **options):
        self.state, self.params = lion_jax.restore(
            snap, self.state, self.params, self.rule, **self.described, **options
        )
        return self


class KerasRun(Run):
    def __init__(self, optimizer, weights=START, dtype="float32"):
        layers = keras.layers
        self.model = keras.Sequential(
            [
                keras.Input((3, 4), dtype="int32"),
                layers.Embedding(7, 2, dtype=dtype, embeddings_initializer="zeros"),
                layers.Conv2D(4, 2, dtype=dtype, kernel_initializer="zeros"),
                layers.Flatten(dtype=dtype),
                layers.Dense(4, use_bias=False, dtype=dtype, kernel_initializer="zeros"),
                layers.Dense(4, use_bias=False, dtype=dtype, kernel_initializer="zeros"),
                layers.LayerNormalization(dtype=dtype),
            ]
        )
        self.variables = dict(zip(SHAPES, self.model.trainable_variables, strict=True))
        for name, variable in self.variables.items():
            variable.assign(channels_last(name, weights[name]).astype(variable.dtype))
        self.names = {name: variable.path for name, variable in self.variables.items()}
        self.optimizer = optimizer

    @classmethod
    def ours(cls, rule, weights=START, **options):
        return cls(lion_tf.from_rule(rule), weights, **options)

    def step(self, grads):
        tensors = [
            keras.ops.convert_to_tensor(channels_last(name, grads[name]).astype(variable.dtype))
            for name, variable in self.variables.items()
        ]
        self.optimizer.apply(tensors, list(self.variables.values()))

    @property
    def weights(self):
        return {n: channels_first(n, np.float32(v.numpy())) for n, v in self.variables.items()}

    def snapshot(self):
        return lion_tf.snapshot(self.optimizer, self.model)

    def restore(self, snap, **options):
        lion_tf.restore(snap, self.optimizer, self.model, **options)
        return self
