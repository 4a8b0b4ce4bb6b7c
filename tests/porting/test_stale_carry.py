"""A 16-bit weight that is pruned or reset between steps stays as it was set, in each framework."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tensorflow as tf
import torch

import lion_jax
import lion_tf
import lion_torch
from lion_core import SGD

RULE = SGD(lr=1e-3)
START, GRAD = np.random.default_rng(0).normal(size=(2, 64)).astype(np.float32)
SET = np.float32([0, 1] * 32)


@pytest.mark.parametrize("fused", [True, False])
def test_torch(fused):
    p = torch.tensor(START, dtype=torch.bfloat16, requires_grad=True)
    optimizer = lion_torch.from_rule(RULE, [p], fused=fused)
    p.grad = torch.tensor(GRAD, dtype=torch.bfloat16)
    optimizer.step()
    p.data.copy_(torch.tensor(SET))
    p.grad.zero_()
    optimizer.step()
    assert p.tolist() == SET.tolist()


def test_keras():
    p, optimizer = tf.Variable(tf.cast(START, tf.bfloat16)), lion_tf.from_rule(RULE)
    optimizer.apply([tf.cast(GRAD, tf.bfloat16)], [p])
    p.assign(tf.cast(SET, tf.bfloat16))
    optimizer.apply([tf.zeros_like(p)], [p])
    assert p.numpy().astype(np.float32).tolist() == SET.tolist()


def test_jax():
    optimizer, p = lion_jax.from_rule(RULE), jnp.bfloat16(START)
    update = jax.jit(optimizer.update)
    state = update(jnp.bfloat16(GRAD), optimizer.init(p), p)[1]
    p = jnp.bfloat16(SET)
    p = optax.apply_updates(p, update(jnp.zeros_like(p), state, p)[0])
    assert p.astype(jnp.float32).tolist() == SET.tolist()
