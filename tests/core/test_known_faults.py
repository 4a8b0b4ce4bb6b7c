"""Faults that users of other optimizer libraries have met, each with the right value."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal

from lion_core import SGD, Adagrad, Adam, AdamW, Clip, Lamb, Lion, RMSprop, Rule, Schedule, Yogi
from tests.support.identical import assert_identical

from .helpers import EVERY_RULE, after, train

ONE_STEP = {
    "decay inside the sign": (Lion(0.1, weight_decay=0.1), 1, -0.01, 1.09),
    "sign(0) is not 0": (Lion(0.1), 1, 0, 1),
    "NaN hidden": (Lion(0.1), [1, 1], [np.nan, 1], [np.nan, 0.9]),
    "a zero tensor never trains": (Lamb(0.1), [0, 0], [1, -1], [-0.0999999, 0.0999999]),
    "flax's zero tensor": (Lamb(0.1, like="flax"), [0, 0], [1, -1], [0, 0]),
    "a zero update gives NaN": (Lamb(0.1), [3, 4], [0, 0], [3, 4]),
    "flax's zero update": (Lamb(0.1, like="flax"), [3, 4], [0, 0], [3, 4]),
    "decay outside the ratio": (Lamb(0.1, weight_decay=0.1), [3, 4], [1, -1], [2.54602, 4.209529]),
    "Keras's decay in LAMB": (
        Lamb(0.1, eps=1e-6, weight_decay=0.1, like="keras"),
        *([3, 4], [1, -1], [2.619982, 4.310018]),
    ),
    "a norm per element": (Lamb(0.1), [3, 4], [1, -1], [2.646447, 4.353553]),
    "Yogi's step": (Yogi(0.01), 0, 0.1, -0.00732581),
    "optax's Yogi": (Yogi(0.01, like="optax"), 0, 0.1, -0.00944458),
    "Adam's eps": (Adam(1e-3, eps=1e-5), 0, 1e-6, -9.090909e-5),
    "Keras's eps": (Adam(1e-3, eps=1e-5, like="keras"), 0, 1e-6, -3.152309e-6),
    "RMSprop's eps": (RMSprop(0.01, 0.99, 0.01), 0, 0.1, -0.05),
    "optax's eps": (RMSprop(0.01, 0.99, 0.01, like="optax"), 0, 0.1, -0.00995037),
    "the scale and order of decay": (AdamW(0.1, weight_decay=0.5), 1, 1, 0.85),
    "clipping's eps": (SGD(1, clip=Clip(global_norm=0.01)), 0, 0.02, -0.02 * 0.5),
    "torch's clipping": (SGD(1, clip=Clip(global_norm=0.01), like="torch"), 0, 0.02, -0.0099995),
}


@pytest.mark.parametrize(("rule", "p", "g", "expected"), ONE_STEP.values(), ids=ONE_STEP)
def test_one_step(rule, p, g, expected):
    assert_allclose(after(rule, p, g), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("betas", "expected"),
    # After a gradient of 1, c for a gradient of -0.5 is negative only with the right betas.
    [((0.9, 0.99), 0.0), ((0.99, 0.9), -0.2), ((0.99, 0.99), -0.2), ((0.9, 0.9), -0.2)],
)
def test_lion_uses_each_beta_in_its_place(betas, expected):
    assert after(Lion(0.1, betas), 0, 1, -0.5) == expected


def test_yogis_second_moment():
    _, state = train(Yogi(), np.zeros(()), [np.array(0.1)])
    assert_allclose(state.slots["exp_avg_sq"], 1.1e-5, rtol=1e-12)


@pytest.mark.parametrize(("like", "expected"), [(None, -0.119), ("keras", -0.2)])
def test_the_form_of_momentum_shows_when_the_lr_changes(like, expected):
    p, _ = train(SGD(momentum=0.9, like=like), 0.0, [1.0, 1.0], lrs=[0.1, 0.01])
    assert_allclose(p, expected, rtol=1e-14)


def test_a_schedule_starts_at_index_0_and_goes_on_after_a_resume():
    rule, p = SGD(1.0, schedule=Schedule(warmup_steps=10)), 0.0
    state = rule.init(p)
    for expected in (0, -0.1, -0.3):
        p, state = Rule.from_json(rule.to_json()).step(p, 1.0, state)
        assert_allclose(p, expected, rtol=1e-14)


def test_a_complex_weight_moves_by_lr_on_both_parts():
    assert after(Lion(0.25), 1 + 1j, 3 + 4j, dtype=np.complex64) == 0.75 + 0.75j


def test_16_bit_steps_are_not_lost():
    assert abs(float(after(Lion(1e-4), 1, *[1] * 1000, dtype=bfloat16)) - 0.9) < 0.004
    assert after(Lion(1e-4, kahan=False, rounding="nearest"), 1, *[1] * 100, dtype=bfloat16) == 1
    assert abs(float(after(AdamW(kahan=False), 1, *[1] * 200, dtype=bfloat16)) - 0.8) < 0.05


def test_eps_does_not_underflow_in_float16():
    assert_array_equal(after(Adam(), [1, -2], [0, 0], dtype=np.float16), [1, -2])


def test_betas_are_not_rounded_to_16_bits():
    p, state = train(Adam(0.01), np.zeros((), bfloat16), [np.ones((), bfloat16)])
    assert_allclose(float(p), -0.01, rtol=2**-8)
    assert_allclose(state.slots["exp_avg_sq"], 0.001, rtol=1e-4)


def test_lion_stops_once_its_momentum_is_subnormal():
    # The momentum is 2**-t, and half of it, c, is flushed from 2**-126 on.
    assert after(Lion(1.0, (0.5, 0.5)), 0, 1, *[0] * 200, dtype=np.float32) == -125


def test_repeated_rows_are_squared_as_their_sum():
    dense = np.zeros(2)
    np.add.at(dense, [0, 0], [1, 2])
    _, state = train(Adagrad(initial_accumulator_value=0), np.zeros(2), [dense])
    assert_array_equal(state.slots["sum"], [9, 0])


@pytest.mark.parametrize("rule", EVERY_RULE, ids=repr)
@pytest.mark.parametrize(
    "view",
    [np.transpose, lambda x: x[::2, ::-1], lambda x: x.astype(">f4")],
    ids=["transposed", "sliced", "big-endian"],
)
def test_the_layout_in_memory_does_not_matter(rule, view):
    p, g = map(view, np.random.default_rng(0).normal(size=(2, 4, 6)).astype(np.float32))
    plain_p, plain_g = (np.ascontiguousarray(x, np.float32) for x in (p, g))
    assert_identical(train(rule, p, [g, g])[0], train(rule, plain_p, [plain_g, plain_g])[0])


@pytest.mark.parametrize("rule", [*EVERY_RULE, Lion(caution=True)], ids=repr)
def test_an_empty_tensor_is_harmless(rule):
    rule = rule.replace(clip=Clip(global_norm=1.0))
    p, g, empty = np.float32([1, 2]), np.float32([3, -4]), np.zeros((0, 3), np.float32)
    together, _ = train(rule, [empty, p], [[empty, g]])
    assert_identical(together[0], empty)
    assert_identical(together[1], train(rule, p, [g])[0])
