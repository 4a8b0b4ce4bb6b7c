"""Totals over the model and shared slots, with all that Keras puts around a step."""

import keras
import numpy as np
import pytest

import lion_tf
from tests.support.over_model import CASES, problem

from .runs import apply, assert_all_identical, values


def variables_for(params):
    return [keras.Variable(x, dtype=x.dtype.name, name=name) for name, x in params.items()]


def reference(rule, params, stream):
    """The weights, and then the shared slots."""
    state = rule.init(params)
    for grads in stream:
        params, state = rule.step(params, grads, state)
    return [*params.values(), *(x for x in state.slots.values() if not isinstance(x, dict))]


def held(optimizer, variables):
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    shared = [x for x in inner.variables if x.name.endswith(("reach", "elapsed", "path"))]
    return values([*variables, *shared])


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_values(case):
    rule, (params, stream) = case[0], problem(*case[1:])
    if keras.backend.backend() == "jax":
        narrow = [
            {k: x.astype("float32") if x.dtype == np.float64 else x for k, x in each.items()}
            for each in (params, *stream)
        ]
        params, *stream = narrow
    optimizer, variables = lion_tf.from_rule(rule), variables_for(params)
    for grads in stream:
        apply(optimizer, grads.values(), variables)
    assert_all_identical(held(optimizer, variables), reference(rule, params, stream))
