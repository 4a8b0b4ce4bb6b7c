"""Totals over the model and shared slots, with all that Keras puts around a step."""

import keras
import numpy as np
import pytest

import lion_tf
from tests.support.over_model import CASES, PACED, problem

from .runs import apply, assert_all_identical, fitted, model_with, normal, values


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
    if keras.backend.backend() == "jax" and params["bias"].dtype == np.float64:
        pytest.skip("this process has no float64")
    optimizer, variables = lion_tf.from_rule(rule), variables_for(params)
    for grads in stream:
        apply(optimizer, grads.values(), variables)
    assert_all_identical(held(optimizer, variables), reference(rule, params, stream))


def test_fit_goes_on_after_saving(tmp_path):
    fitted(model := model_with(lion_tf.from_rule(PACED)), range(2))
    model.save(tmp_path / "run.keras")
    fitted(model := keras.saving.load_model(tmp_path / "run.keras"), range(2, 4))
    expected = reference(PACED, {"w": normal(0)}, [{"w": normal([at, 0])} for at in range(4)])
    assert_all_identical(held(model.optimizer, model.weights), expected)


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["accumulation", "loss scale", "average"])
def test_shared_slots_advance_only_when_the_weights_do(wrapper):
    params, stream = problem()
    options = {"accumulation": {"gradient_accumulation_steps": 2}, "average": {"use_ema": True}}
    optimizer, variables = (
        lion_tf.from_rule(PACED, **options.get(wrapper, {})),
        variables_for(params),
    )
    if wrapper == "loss scale":
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=8.0)
    for at, grads in enumerate(stream):
        grads = [*grads.values()]
        if wrapper == "loss scale":  # The step that is skipped halves the scale.
            apply(optimizer, [np.full_like(x, np.inf) for x in grads], variables)
            grads = [np.asarray(x * np.float32(4 / 2**at)) for x in grads]
        for _ in range(1 + (wrapper == "accumulation")):
            apply(optimizer, grads, variables)
    assert_all_identical(held(optimizer, variables), reference(PACED, params, stream))


def test_a_variable_cannot_be_listed_twice():
    (variable,), optimizer = variables_for({"w": normal(0)}), lion_tf.from_rule(PACED)
    optimizer.build([variable])
    with pytest.raises(ValueError, match="'w' is listed twice"):
        apply(optimizer, [normal(1)] * 2, [variable] * 2)
    assert_all_identical(values([variable]), [normal(0)])
