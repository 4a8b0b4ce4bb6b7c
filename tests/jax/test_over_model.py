"""Totals over the model and shared slots, in every way that JAX and optax run a step."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lion_jax
from tests.support.over_model import CASES, PooledRows, problem

from .helpers import assert_same_run, in_own_jit, reference, step, train

SMALL = PooledRows()


def by_step(tx, params, stream):
    state, step = tx.init(params), jax.jit(partial(lion_jax.step, tx), donate_argnums=(1, 2))
    params = jax.tree.map(jnp.array, params)
    for grads in stream:
        params, state = step(grads, state, params)
    return params, state


def scanned(tx, params, stream):
    stacked = jax.tree.map(lambda *steps: jnp.stack(steps), *stream)
    start = (params, tx.init(params))
    return jax.lax.scan(lambda run, grads: (step(tx, *run, grads), None), start, stacked)[0]


MODES = {
    "eager": train,
    "jit": partial(train, wrap=jax.jit),
    "updates": lambda tx, *rest: train(in_own_jit(tx), *rest),
    "step": by_step,
    "scan": scanned,
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_values(case, mode):
    rule, (params, stream) = case[0], problem(*case[1:])
    with jax.enable_x64(any(x.dtype == np.float64 for x in params.values())):
        actual = mode(lion_jax.from_rule(rule), params, stream)
        assert_same_run(actual, reference(rule, params, stream))
