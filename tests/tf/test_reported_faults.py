"""Faults that users of other optimizer libraries met, with values from plain arithmetic."""

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

import lion_tf
from lion_core import Schedule
from tests.support.identical import assert_identical

NAN = float("nan")

# The optimizer, its arguments, the parameter, each step's gradient, and the last parameter.
CASES = {
    "lion uses b1 for the step": (
        "Lion", {"lr": 0.1, "weight_decay": 0.0}, [0, 0], [[1, 1], [-0.1, -0.08]], [0, -0.2]),
    "decay outside the sign": (
        "Lion", {"lr": 0.1, "weight_decay": 0.1}, [1, 1], [[-0.01, 0]], [1.09, 0.99]),
    "sign of zero": ("Lion", {"lr": 0.1}, [1, -2], [[0, -0.0]], [1, -2]),
    "nan shows": ("Lion", {"lr": 0.1}, [1, 1], [[NAN, 1]], [NAN, 0.9]),
    "zero tensor trains": ("Lamb", {"learning_rate": 0.1}, [0, 0], [[1, -1]], [-0.1, 0.1]),
    "zero update": ("Lamb", {"learning_rate": 0.1}, [3, 4], [[0, 0]], [3, 4]),
    "decay inside the ratio": (
        "Lamb", {"learning_rate": 0.1, "weight_decay": 0.1},
        [3, 4], [[1, -1]], [2.546020, 4.209529]),
    "decay outside the ratio like keras": (
        "Lamb", {"learning_rate": 0.1, "weight_decay": 0.1, "epsilon": 1e-6, "like": "keras"},
        [3, 4], [[1, -1]], [2.619982, 4.310018]),
    "yogi": ("Yogi", {}, [0, 0], [[0.1, 0]], [-0.00732581, 0]),
    "yogi like optax": ("Yogi", {"like": "optax"}, [0, 0], [[0.1, 0]], [-0.00944458, 0]),
    "adam eps": ("Adam", {"epsilon": 1e-5}, [0, 0], [[1e-6, 0]], [-9.090909e-5, 0]),
    "adam eps like keras": (
        "Adam", {"epsilon": 1e-5, "like": "keras"}, [0, 0], [[1e-6, 0]], [-3.152309e-6, 0]),
    "rmsprop eps": ("RMSprop", {"epsilon": 0.01}, [0, 0], [[0.1, 0]], [-0.05, 0]),
    "rmsprop eps like optax": (
        "RMSprop", {"epsilon": 0.01, "rho": 0.99, "like": "optax"},
        [0, 0], [[0.1, 0]], [-0.00995037, 0]),
    "adamw decay": (
        "AdamW", {"learning_rate": 0.1, "weight_decay": 0.5}, [1, 1], [[1, 0]], [0.85, 0.95]),
    "clipping": (
        "SGD", {"learning_rate": 1, "global_clipnorm": 0.01}, [0, 0], [[0.02, 0]], [-0.01, 0]),
    "clipping like torch": (
        "SGD", {"learning_rate": 1, "global_clipnorm": 0.01, "like": "torch"},
        [0, 0], [[0.02, 0]], [-0.02 * 0.499975, 0]),
    "decay once per accumulated step": (
        "Lion", {"lr": 0.1, "weight_decay": 0.1, "gradient_accumulation_steps": 4},
        [1, 1], [[0, 0]] * 4, [0.99, 0.99]),
}  # fmt: skip


def stepped(optimizer, start, gradients, dtype=tf.float32):
    variable = tf.Variable(tf.cast(start, dtype))
    for grad in gradients:
        optimizer.apply([tf.cast(tf.constant(grad, tf.float64), dtype)], [variable])
    return variable


@pytest.mark.parametrize("case", CASES)
def test_case(case):
    name, arguments, start, gradients, expected = CASES[case]
    variable = stepped(getattr(lion_tf, name)(**arguments), start, gradients)
    np.testing.assert_allclose(variable.numpy(), expected, rtol=1e-5)


def test_yogi_second_moment():
    optimizer = lion_tf.Yogi()
    variable = stepped(optimizer, [0, 0], [[0.1, 0]])
    np.testing.assert_allclose(optimizer._slots_of(variable)["exp_avg_sq"], [1.1e-5, 1e-6], 2e-5)


@pytest.mark.parametrize(("like", "expected"), [(None, -0.119), ("keras", -0.2)])
def test_momentum_form(like, expected):
    optimizer = lion_tf.SGD(0.1, momentum=0.9, like=like)
    variable = stepped(optimizer, [0, 0], [[1, 1]])
    optimizer.learning_rate = 0.01
    optimizer.apply([tf.ones(2)])
    np.testing.assert_allclose(variable.numpy(), expected, rtol=1e-6)


@pytest.mark.parametrize("ours", [True, False], ids=["our schedule", "a keras schedule"])
def test_schedules_start_at_index_zero_and_resume(ours):
    def new():
        if ours:
            return lion_tf.SGD(1.0, schedule=Schedule(warmup_steps=10))
        return lion_tf.SGD(tf.keras.optimizers.schedules.PolynomialDecay(0.0, 10, 1.0))

    variable, state, seen = tf.Variable([0.0, 0.0]), None, []
    for _ in range(3):
        optimizer = new()
        optimizer.build([variable])
        if state:
            optimizer.set_weights(state)
        optimizer.apply([tf.ones(2)])
        state = [own.numpy() for own in optimizer.variables]
        seen.append(variable.numpy()[0])
    np.testing.assert_allclose(seen, [0, -0.1, -0.3], rtol=1e-6)


def test_complex_gradient_moves_both_parts():
    variable = tf.Variable([0j, 0j], dtype=tf.complex64)
    lion_tf.Lion(0.25).apply([tf.constant([3 + 4j, -4j], tf.complex64)], [variable])
    assert_identical(variable, np.complex64([-0.25 - 0.25j, 0.25j]))


def test_small_steps_add_up_in_bfloat16():
    variable = stepped(lion_tf.Lion(1e-4), [1, 1], [[1, 1]] * 1000, tf.bfloat16)
    np.testing.assert_allclose(variable.numpy().astype(float), 0.9, atol=0.004)


def test_eps_does_not_underflow_in_float16():
    variable = stepped(lion_tf.Adam(), [1, -2], [[0, 0]], tf.float16)
    assert_identical(variable, np.float16([1, -2]))


def test_betas_are_not_rounded_to_bfloat16():
    optimizer = lion_tf.Adam(0.01)
    variable = stepped(optimizer, [0, 0], [[1, 1]], tf.bfloat16)
    assert_identical(variable.numpy(), np.full(2, -0.01, ml_dtypes.bfloat16))
    np.testing.assert_allclose(optimizer._slots_of(variable)["exp_avg_sq"], 0.001, rtol=2e-5)


def test_repeated_sparse_rows():
    optimizer, variable = lion_tf.Adagrad(initial_accumulator_value=0), tf.Variable([0.0, 0.0])
    optimizer.apply([tf.IndexedSlices(tf.constant([1.0, 2.0]), tf.constant([0, 0]))], [variable])
    assert_identical(optimizer._slots_of(variable)["sum"].numpy(), np.float32([9, 0]))


def test_a_step_leaves_earlier_reads_and_the_gradient_alone():
    variable, grad = tf.Variable([1.0, 1.0]), tf.constant([1.0, -1.0])
    before = variable.read_value()
    lion_tf.Lion(0.25).apply([grad], [variable])
    assert [x.numpy().tolist() for x in (variable, before, grad)] == [[0.75, 1.25], [1, 1], [1, -1]]
