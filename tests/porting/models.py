"""One way to take a snapshot of a model, to restore it and to run it, for each library."""

import equinox as eqx
import jax
import jax.numpy as jnp
import keras
import numpy as np
import torch
from flax import nnx

import lion_jax
import lion_tf
import lion_torch
from lion_core import SGD

RULE = SGD(0.1, momentum=0.9)


def noise(shape, seed=0):
    """Away from 0, so that it also serves as a variance."""
    return np.random.default_rng([seed, *shape]).uniform(0.2, 1, shape).astype(np.float32)


def shaken(tree):
    leaves, structure = jax.tree.flatten(tree)
    new = [noise(x.shape, at) if eqx.is_inexact_array(x) else x for at, x in enumerate(leaves)]
    return jax.tree.unflatten(structure, new)


class Torch:
    """Each of these takes and gives arrays with their channels last."""

    def __init__(self, model):
        self.model = model.eval()
        trained = [(name, x) for name, x in model.named_parameters() if x.requires_grad]
        self.optimizer = lion_torch.from_rule(RULE, trained, fused=False)

    def shaken(self):
        for at, x in enumerate((*self.model.parameters(), *self.model.buffers())):
            if x.is_floating_point():
                x.data = torch.from_numpy(noise(x.shape, at)) * (x != 0 if x.ndim > 1 else 1)
        return self

    def snapshot(self):
        return lion_torch.snapshot(self.optimizer, self.model)

    def restore(self, snap, mapping=None):
        lion_torch.restore(snap, self.optimizer, self.model, mapping=mapping, weights=True)
        return self

    def __call__(self, x):
        return self.model(torch.from_numpy(x).movedim(-1, 1)).movedim(1, -1).detach().numpy()


class Keras:
    def __init__(self, shape, *layers):
        self.model = keras.Sequential([keras.Input(shape[1:]), *layers])
        self.optimizer = lion_tf.from_rule(RULE)

    def shaken(self):
        for at, x in enumerate(self.model.weights):
            x.assign(noise(x.shape, at) if x.dtype == "float32" else np.full(x.shape, 7))
        for layer in self.model.layers:
            getattr(layer, "finalize_state", list)()
        return self

    def snapshot(self):
        return lion_tf.snapshot(self.optimizer, self.model)

    def restore(self, snap, mapping=None):
        lion_tf.restore(snap, self.optimizer, self.model, mapping, weights=True)
        return self

    def __call__(self, x):
        return keras.ops.convert_to_numpy(self.model(x))


class Jax:
    def __init__(self, params, rest, apply):
        self.params, self.rest, self.apply = params, rest, apply
        self.state = lion_jax.from_rule(RULE).init(eqx.filter(params, eqx.is_array))

    def shaken(self):
        self.params, self.rest = shaken((self.params, self.rest))
        return self

    def snapshot(self):
        return lion_jax.snapshot(self.state, self.params, RULE, batch_stats=self.rest)

    def restore(self, snap, mapping=None):
        run = self.state, self.params, RULE, mapping, True
        self.state, self.params, self.rest = lion_jax.restore(snap, *run, batch_stats=self.rest)
        return self

    def __call__(self, x):
        return np.asarray(self.apply(self.params, self.rest, jnp.asarray(x)))


def linen(shape, model):
    shapes = jax.eval_shape(model.init, jax.random.key(0), np.zeros(shape, np.float32))
    rest = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    return Jax(
        rest.pop("params"), rest, lambda own, rest, x: model.apply({"params": own, **rest}, x)
    )


def nnx_state(model):
    graph, params, rest = nnx.split(model, nnx.Param, ...)
    return Jax(params, rest, lambda own, rest, x: nnx.merge(graph, own, rest)(x))


def nnx_module(model):
    return Jax(model, {}, lambda own, _, x: own(x))


def equinox(model):
    def apply(own, _, x):
        return jnp.moveaxis(jax.vmap(own)(jnp.moveaxis(x, -1, 1)), 1, -1)

    return Jax(model, {}, apply)


def assert_same_outputs(a, b, shape):
    x = noise(shape, 99)
    np.testing.assert_allclose(a(x), b(x), rtol=2e-5)
