"""Faults that users of other optimizers have met. The right values come from plain arithmetic."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from lion_core import Clip
from lion_jax import adagrad, adam, adamw, lamb, lion, rmsprop, sgd, yogi

from .helpers import assert_same_tree, draw, step, train

NAN = float("nan")
FALLING = optax.piecewise_constant_schedule(0.1, {1: 0.1})
LIMIT = Clip(global_norm=0.01)

#: The optimizer, the parameter, its gradients, and where it must end.
CASES = {
    "lion uses b1": (lion(0.1, 0.5, 0.9), 0, [1, -0.5], 0),
    "lion's b1 differs from b2": (lion(0.1, 0.9, 0.5), 0, [1, -1], -0.2),
    "decay outside the sign": (lion(0.1, weight_decay=0.1), 1, [-0.01], 1.09),
    "sign of zero": (lion(0.1), 1, [0], 1),
    "NaN shows": (lion(0.1), [1, 1], [[NAN, 1]], [NAN, 0.9]),
    "zeros train": (lamb(0.1), [0, 0], [[1, -1]], [-0.1, 0.1]),
    "zero update": (lamb(0.1), [3, 4], [[0, 0]], [3, 4]),
    "decay in the ratio": (lamb(0.1, weight_decay=0.1), [3, 4], [[1, -1]], [2.546020, 4.209529]),
    "decay before the ratio": (
        lamb(0.1, eps=1e-6, weight_decay=0.1, like="keras"),
        [3, 4],
        [[1, -1]],
        [2.619982, 4.310018],
    ),
    "yogi": (yogi(0.01), 0, [0.1], -0.00732581),
    "yogi like optax": (yogi(0.01, like="optax"), 0, [0.1], -0.00944458),
    "adam's eps": (adam(1e-3, eps=1e-5), 0, [1e-6], -9.090909e-5),
    "adam's eps like keras": (adam(1e-3, eps=1e-5, like="keras"), 0, [1e-6], -3.152309e-6),
    "rmsprop's eps": (rmsprop(0.01, 0.99, 0.01), 0, [0.1], -0.05),
    "rmsprop's eps like optax": (rmsprop(0.01, 0.99, 0.01, like="optax"), 0, [0.1], -0.00995037),
    "momentum": (sgd(FALLING, 0.9), 0, [1, 1], -0.119),
    "momentum like keras": (sgd(FALLING, 0.9, like="keras"), 0, [1, 1], -0.2),
    "decay's scale and order": (adamw(0.1, weight_decay=0.5), 1, [1], 0.85),
    "schedule starts at 0": (sgd(lambda index: 0.1 * index), 0, [1, 1, 1], -0.3),
    "clipping": (sgd(1, clip=LIMIT), 0, [0.02], -0.02 * 0.5),
    "clipping like torch": (sgd(1, clip=LIMIT, like="torch"), 0, [0.02], -0.02 * 0.499975),
    "decay once per update": (optax.MultiSteps(lion(0.1, weight_decay=0.1), 4), 1, [0] * 4, 0.99),
}


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    optimizer, start, stream, end = CASES[name]
    actual, _ = train(optimizer, np.float32(start), np.float32(stream), jax.jit)
    # 1 - 0.999 is off by 1.3e-5 in float32, and the root halves that.
    np.testing.assert_allclose(actual, end, rtol=1e-5)


def test_yogis_second_moment():
    assert train(yogi(), 0.0, [0.1])[1].slots["exp_avg_sq"] == pytest.approx(1.1e-5, rel=2e-5)


def test_a_complex_parameter_moves_on_both_parts():
    assert train(lion(0.25), 0j, [3 + 4j])[0] == -0.25 - 0.25j


def test_small_steps_add_up_in_bfloat16():
    one = jnp.ones((), "bfloat16")

    def after_1000_steps(optimizer):
        run = (one, optimizer.init(one))
        return float(jax.lax.fori_loop(0, 1000, lambda _, run: step(optimizer, *run, one), run)[0])

    assert after_1000_steps(lion(1e-4)) == pytest.approx(0.9, abs=0.004)
    assert after_1000_steps(lion(1e-4, kahan=False, rounding="nearest")) == 1


def test_eps_does_not_underflow_in_float16():
    params = np.float16([1, -2])
    assert train(adam(), params, [0 * params])[0].tolist() == [1, -2]


def test_betas_are_not_rounded_to_bfloat16():
    params, state = train(adam(0.01), jnp.bfloat16(0), [jnp.bfloat16(1)])
    assert float(params) == pytest.approx(-0.01, rel=2**-8)
    assert state.slots["exp_avg_sq"] == pytest.approx(0.001, rel=2e-5)


def test_strided_numpy_arrays():
    params, grads = (draw(seed, shapes={"w": (10, 3)})["w"].T[:, ::2] for seed in (0, 1))
    optimizer = lion()
    state = optimizer.init(params)
    assert_same_tree(
        optimizer.update(grads, state, params), optimizer.update(grads.copy(), state, params.copy())
    )


def test_a_row_that_is_looked_up_twice():
    grads = jax.grad(lambda table: table[np.array([0, 0])] @ np.float32([1, 2]))(jnp.ones(2))
    _, state = train(adagrad(initial_accumulator_value=0), jnp.ones(2), [grads])
    assert state.slots["sum"].tolist() == [9, 0]


@pytest.mark.huge
def test_the_last_of_more_than_2_to_the_31_elements_moves():
    size = 2**31 + 5
    optimizer = sgd(1, kahan=False, clip=Clip(norm=size**0.5 / 4))
    params = jnp.ones(size, "bfloat16")
    moved = jax.jit(lambda params: train(optimizer, params, [params])[0], donate_argnums=0)(params)
    assert np.asarray(moved)[[0, -1]].tolist() == [0.75, 0.75]
