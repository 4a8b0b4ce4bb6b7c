"""Inside optax's wrappers, and beside its own optimizers."""

from pkgutil import resolve_name

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lion_jax
from lion_core import SGD, Lion, Schedule
from tests.support.rules import SHAPELESS

from .helpers import assert_same_run, assert_same_tree, draw, problem, reference, step, train

ONE = {"kernel": (3, 5)}
LION = Lion(0.1, weight_decay=0.1)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", SHAPELESS)
def test_like_optax_follows_the_stock_optimizer(name):
    path = SHAPELESS[name].dialects["optax"].optimizer
    params, stream = problem(shapes=ONE)
    schedule = optax.linear_schedule(0.1, 0.01, 3)
    actual, _ = train(
        getattr(lion_jax, path.split(".")[-1])(schedule, like="optax"), params, stream
    )
    expected, _ = train(resolve_name(path)(schedule), params, stream)
    # optax's 1 - 0.999**t loses all but five digits in float32.
    distance = np.abs(expected["kernel"] - params["kernel"]).max()
    np.testing.assert_allclose(actual["kernel"], expected["kernel"], atol=2e-5 * distance, rtol=0)


def test_in_a_chain_with_extra_arguments():
    params, stream = problem()
    chain = optax.chain(optax.scale(0.5), lion_jax.from_rule(LION))
    extra = chain._replace(update=lambda *args: chain.update(*args, value=1.0))
    params_after, (_, state) = train(extra, params, stream, jax.jit)
    halved = jax.tree.map(lambda g: g / 2, stream)
    assert_same_run((params_after, state), reference(LION, params, halved))


def test_an_optax_schedule_times_the_rules_own():
    rule = LION.replace(schedule=Schedule(warmup_steps=3, start=0.3))
    params, stream = problem()
    optimizer = lion_jax.from_rule(rule, learning_rate=optax.exponential_decay(0.125, 1, 0.5))
    expected = reference(rule, params, stream, lrs=[2**-3, 2**-4, 2**-5, 2**-6])
    assert_same_run(train(optimizer, params, stream, jax.jit), expected)


def test_a_schedule_for_the_weight_decay():
    optimizer = lion_jax.lion(0.5, weight_decay=lambda count: count / 4)
    assert train(optimizer, 1.0, [0.0] * 3)[0] == (1 - 1 / 8) * (1 - 2 / 8)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("name", "numbers"),
    [
        ("lion", {"b1": 0.8, "b2": 0.95, "weight_decay": 0.1}),
        ("lamb", {"b2": 0.99, "eps": 1e-3, "eps_root": 1e-4, "weight_decay": 0}),
        ("adagrad", {"initial_accumulator_value": 0.3, "lr_decay": 0.1}),
        ("nadam", {"b1": 0.8, "momentum_decay": 0.1}),
        ("rmsprop", {"decay": 0.7, "momentum": 0.3, "initial_scale": 0.2}),
    ],
)
def test_injected_numbers_give_the_values_of_python_numbers(name, numbers):
    factory = getattr(lion_jax, name)
    params, stream = problem(shapes=ONE)
    actual, state = train(
        optax.inject_hyperparams(factory)(0.1, **numbers), params, stream, jax.jit
    )
    assert_same_run((actual, state.inner_state), train(factory(0.1, **numbers), params, stream))


def test_injected_numbers_may_start_at_zero_and_change():
    optimizer = optax.inject_hyperparams(lion_jax.sgd)(0.5, momentum=0.0, weight_decay=0.0)
    params, first = train(optimizer, 1.0, [1.0], jax.jit)
    first.hyperparams.update(momentum=jnp.float32(0.5), weight_decay=jnp.float32(0.25))
    params, second = train(optimizer, params, [1.0], jax.jit, first)
    assert params == 0.5 - 0.5 * (0.5 * 1 + 1 + 0.25 * 0.5)
    assert jax.tree.structure(second) == jax.tree.structure(optimizer.init(params))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_multi_steps_advances_the_schedule_once_per_update(dtype):
    rule = LION.replace(schedule=Schedule(warmup_steps=3, start=0.3))
    params, stream = problem(dtype, ONE)
    twice = [grads for grads in stream for _ in range(2)]
    actual, state = train(optax.MultiSteps(lion_jax.from_rule(rule), 2), params, twice, jax.jit)
    assert_same_run((actual, state.inner_opt_state), reference(rule, params, stream))


def test_masked_and_partition():
    params, stream = problem()
    sgd = SGD(0.1, momentum=0.5)
    by_lion, by_sgd = (reference(rule, params, stream)[0] for rule in (LION, sgd))
    parts = {
        "kernel": lion_jax.from_rule(LION, mask={"bias": False, "kernel": True}),
        "bias": lion_jax.from_rule(sgd),
        "unused": lion_jax.lamb(clip={"global_norm": 1.0}),
    }
    labels = {"bias": "bias", "kernel": "kernel"}
    masked = [optax.masked(parts[n], {key: key == n for key in params}) for n in parts]
    for optimizer in (optax.partition(parts, labels), optax.chain(*masked)):
        actual, _ = train(optimizer, params, stream)
        assert_same_tree(actual, {"bias": by_sgd["bias"], "kernel": by_lion["kernel"]})


def test_apply_if_finite_skips_a_bad_step():
    params, stream = problem(shapes=ONE)
    bad = {"kernel": np.full((3, 5), np.nan, "float32")}
    optimizer = optax.apply_if_finite(lion_jax.from_rule(LION), 3)
    actual, state = train(optimizer, params, [bad, *stream], jax.jit)
    assert_same_run((actual, state.inner_state), reference(LION, params, stream))


def test_optax_tree_utilities_find_their_way():
    params, optimizer = draw(0), lion_jax.adam(no_decay="bias")
    _, state = step(optimizer, params, optimizer.init(params), params)
    assert optax.tree.get(state, "count") == 1
    shapes = optax.tree.map_params(optimizer, jnp.shape, state)
    assert shapes.slots["exp_avg_sq"] == {"bias": (5,), "kernel": (3, 5)}
    assert shapes.count is state.count
