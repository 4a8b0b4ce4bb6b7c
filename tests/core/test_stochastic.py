"""Stochastic rounding: the spec's bits, and that nothing is lost on average."""

from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose

from lion_core import SGD, AdamW, RMSprop, Rule, State
from tests.support.identical import assert_identical

from .helpers import train

HALVES = pytest.mark.parametrize("half", [bfloat16, np.float16])


def as_written(x, half, count, g, is_weight):
    """`stochastic` in docs/reference/spec.md, on Python's integers."""

    def bits(y):
        return int(np.float32(y).view(np.int32))

    def wrapped(n):
        return (n + 2**31) % 2**32 - 2**31

    seed = count + 1
    for _ in range(3):
        seed = wrapped(seed * 0x2C1B3C6D)
        seed = seed ^ (seed >> 15)
    odd = 2 * (seed % 2**32 >> 16) + 1
    noise = (seed * 2**16 + odd * (bits(g) * 0x5DB3D742 + is_weight * bits(x) * 0x61C88646)) % 2**32
    low = 16 if half is bfloat16 else 13
    lift = np.float32(np.copysign(2.0**-14, x) if low == 13 and abs(x) < 2.0**-14 else 0)
    cut = (bits(x + lift) + (noise >> 32 - low)) >> low << low
    return np.int32(cut).view(np.float32) - lift


@HALVES
@pytest.mark.parametrize("count", [0, 1, 77, 2**31 - 2])
def test_the_bits_are_the_specs(half, count):
    random = np.random.default_rng(0)
    p = (random.normal(size=300) * 2.0 ** random.integers(-20, 4, 300)).astype(half)
    g = np.float32(p) * random.uniform(-0.3, 0.3, 300).astype("f")
    rule = SGD(1.0, momentum=0.5, kahan=False, slot_dtype=half)
    new, state = rule.step(p, g, replace(rule.init(p), count=count))
    weights = [
        as_written(x - y, half, count, y, True) for x, y in zip(np.float32(p), g, strict=True)
    ]
    slots = [as_written(y, half, count, y, False) for y in g]
    assert_identical(new, np.array(weights).astype(half))
    assert_identical(state.slots["momentum_buffer"], np.array(slots).astype(half))


@HALVES
@pytest.mark.parametrize("share", [1e-3, 0.1, 30])
def test_constant_steps_add_up(half, share):
    """With a gradient that never changes, the count alone must vary the noise."""
    p = np.geomspace(1e-3, 100, 2000).astype(half)
    g = (np.float32(p) * share * np.linspace(0.5, 1, 2000)).astype("f") / 20
    new, _ = train(SGD(1.0, kahan=False, maximize=True), p, [g] * 400)
    assert_allclose(np.mean((np.float64(new) - p.astype("d")) / (400 * g)), 1, rtol=0.04)


@HALVES
def test_equal_weights_with_their_own_gradients_round_independently(half):
    ulp = float(np.nextafter(half(1.5), half(2))) - 1.5
    g = np.random.default_rng(0).uniform(0.2, 0.4, 10**5).astype("f") * ulp
    rule, p = SGD(1.0, kahan=False), np.full(10**5, 1.5, half)
    for count in range(5):
        new, _ = rule.step(p, g, State(count, rule._id, {}))
        assert_allclose(np.mean(new != p), 0.3, atol=0.006)


@HALVES
def test_a_zero_step_changes_no_value(half):
    p = np.arange(2**16, dtype=np.uint16).view(half)
    with np.errstate(invalid="ignore"):
        expected = np.where(abs(np.float32(p)) < 2.0**-126, half(0), p)
    assert_identical(train(SGD(kahan=False), p, [np.zeros_like(p)] * 3)[0], expected)


def test_the_noise_does_not_depend_on_an_elements_place():
    p, *grads = np.random.default_rng(0).normal(size=(4, 6, 7)).astype(bfloat16)
    rule = AdamW(kahan=False, slot_dtype="bfloat16")
    assert_identical(train(rule, p.T, [g.T for g in grads])[0].T, train(rule, p, grads)[0])


def test_a_bfloat16_second_moment_follows_float32s_up_and_down():
    g = np.linspace(1, 2, 64, endpoint=False).astype(bfloat16)
    short = AdamW(kahan=False, slot_dtype="bfloat16")
    for grads in ([g] * 2000, [g] * 500 + [g / 16] * 1500):
        v, wide = (train(x, g, grads)[1].slots["exp_avg_sq"] for x in (short, AdamW()))
        assert_allclose(np.mean(np.float32(v) / wide), 1, rtol=0.03)


def test_a_second_moment_is_not_kept_in_float16():
    p, grads = np.float16([1]), [np.float16([1e-3]), np.float16([0])]
    new, state = train(AdamW(kahan=False, slot_dtype="float16"), p, grads)
    assert [x.dtype.name for x in state.slots.values()] == ["float16", "float32"]
    assert_allclose(new, train(AdamW(), np.float32(p), grads)[0], atol=1e-3)


@pytest.mark.parametrize("slot_dtype", [None, "bfloat16", "float16"])
def test_a_centered_variance_is_never_negative(slot_dtype):
    g = np.geomspace(1e-6, 1, 4241).astype("f")
    rule = RMSprop(centered=True, momentum=0.9, bias_correction=True, like="optax")
    assert np.isfinite(train(replace(rule, slot_dtype=slot_dtype), g, [g] * 5)[0]).all()


@pytest.mark.parametrize("rounding", ["stochastic", "nearest"])
@pytest.mark.parametrize("storage", [{}, {"kahan": False}, {"slot_dtype": {"exp_avg": "float16"}}])
def test_json_keeps_the_rounding(rounding, storage):
    rule = AdamW(rounding=rounding, **storage)
    assert Rule.from_json(rule.to_json()) == rule
