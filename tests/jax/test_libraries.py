"""With flax's and equinox's models."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, serialization

import lion_jax
from lion_core import Lion, NAdam

from .helpers import assert_same_tree, draw, reference

RULE = Lion(0.01, weight_decay=0.5, no_decay="^bias$")
SCALAR_SLOT = NAdam(0.01, weight_decay=0.5, no_decay="^bias$")
INPUTS = draw(0, shapes={"x": (4, 3)})["x"]


@pytest.mark.parametrize(("rule", "dtype"), [(SCALAR_SLOT, jnp.float32), (RULE, jnp.bfloat16)])
def test_nnx_optimizer(rule, dtype):
    def ramp(key, shape, dtype):
        return jnp.asarray(np.linspace(-1, 2, np.prod(shape)).reshape(shape), dtype)

    def arrays(variables):
        return nnx.to_pure_dict(nnx.state(variables))

    @nnx.jit
    def step(model, optimizer):
        grads = nnx.grad(lambda model: jnp.sum(model(INPUTS) ** 2))(model)
        optimizer.update(model, grads)
        return grads

    model = nnx.Linear(3, 5, kernel_init=ramp, bias_init=ramp, param_dtype=dtype, rngs=nnx.Rngs(0))
    start = arrays(model)
    optimizer = nnx.Optimizer(model, lion_jax.from_rule(rule), wrt=nnx.Param)
    stream = [arrays(step(model, optimizer)) for _ in range(3)]
    assert_same_tree(arrays(model), reference(rule, start, stream)[0])


class Layer(eqx.Module):
    kernel: jax.Array
    bias: jax.Array
    order: jax.Array
    activation: object

    def __call__(self, x):
        return self.activation(x @ self.kernel + self.bias)[:, self.order]


@pytest.mark.parametrize(("rule", "by_mask"), [(SCALAR_SLOT, False), (RULE, True)])
def test_equinox_with_leaves_that_are_not_trained(rule, by_mask):
    def arrays(layer):
        return {"bias": layer.bias, "kernel": layer.kernel}

    model = Layer(**jax.tree.map(jnp.asarray, draw(0)), order=np.arange(5), activation=jnp.tanh)
    trained = eqx.filter(model, eqx.is_inexact_array)
    mask = jax.tree.map(lambda x: x.ndim > 1, trained)  # This is a Layer, so it is callable.
    by_name = lion_jax.from_rule(rule)
    optimizer = lion_jax.from_rule(rule.replace(no_decay=None), mask=mask) if by_mask else by_name

    @eqx.filter_jit
    def step(model, state):
        grads = eqx.filter_grad(lambda model: jnp.sum(model(INPUTS) ** 2))(model)
        updates, state = optimizer.update(grads, state, model)
        return eqx.apply_updates(model, updates), state, grads

    start, state, stream = arrays(model), optimizer.init(trained), []
    for _ in range(3):
        model, state, grads = step(model, state)
        stream.append(arrays(grads))
    assert_same_tree(arrays(model), reference(rule, start, stream)[0])


def test_state_survives_pickle_and_flax_serialization():
    params = {"bias": draw(0)["bias"], "kernel": draw(0, "bfloat16")["kernel"]}
    blank = lion_jax.from_rule(RULE).init(params)
    state = jax.tree.map(lambda x: np.asarray(x) + x.dtype.type(1), blank)
    assert_same_tree(pickle.loads(pickle.dumps(state)), state)
    assert_same_tree(serialization.from_bytes(blank, serialization.to_bytes(state)), state)
