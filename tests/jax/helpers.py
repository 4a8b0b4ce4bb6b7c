"""Running a transformation and the reference on the same numbers."""

import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tests.support.identical import assert_identical

ROOT = Path(__file__).parents[2]
SHAPES = {"bias": (5,), "kernel": (3, 5)}


def draw(seed, dtype="float32", shapes=SHAPES):
    rng = np.random.default_rng(seed)

    def one(shape):
        real, imaginary = rng.normal(size=(2, *shape))
        return np.asarray(real + 1j * imaginary if "complex" in dtype else real).astype(dtype)

    return {name: one(shape) for name, shape in shapes.items()}


def problem(dtype="float32", shapes=SHAPES, steps=4):
    """Parameters, and a gradient for each step."""
    return draw(0, dtype, shapes), [draw(seed + 1, dtype, shapes) for seed in range(steps)]


def step(optimizer, params, state, grads):
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def in_own_jit(tx):
    """So that XLA adds the updates, and computes those of large tensors as it does on a GPU."""
    return tx._replace(update=jax.jit(tx.update))


def train(optimizer, params, stream, wrap=lambda function: function, state=None):
    params = jax.tree.map(jnp.asarray, params)
    state = optimizer.init(params) if state is None else state
    one_step = wrap(partial(step, optimizer))
    for grads in stream:
        params, state = one_step(params, state, grads)
    return params, state


def reference(rule, params, stream, lrs=None):
    state = rule.init(params)
    for grads, lr in zip(stream, lrs or [None] * len(stream), strict=True):
        params, state = rule.step(params, grads, state, lr)
    return params, state


def uneven_run(rule, params, stream):
    """Uneven slots, as if set from outside, and the reference's run from them."""

    def uneven(x):
        return (x + np.arange(1, x.size + 1).reshape(x.shape) / 32).astype(x.dtype)

    start = rule.init(params)
    state = start = replace(start, slots=jax.tree.map(uneven, start.slots))
    for grads in stream:
        params, state = rule.step(params, grads, state)
    return start.slots, (params, state)


def assert_same_tree(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    jax.tree.map_with_path(lambda path, a, b: assert_identical(a, b, str(path)), actual, expected)


def assert_same_run(actual, expected):
    """Each is a pair of parameters and state, ours or the reference's."""
    (params, state), (expected_params, expected_state) = actual, expected
    assert_same_tree((params, state.slots), (expected_params, expected_state.slots))
    assert (state.count, state.rule_id) == (expected_state.count, expected_state.rule_id)


def run_python(*arguments, **environment):
    """What a new Python process prints. It must succeed."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
