"""The error bounds that the spec states, against 40-digit and exact arithmetic."""

import decimal
import math
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from lion_core._ir import powers, reductions
from lion_core._ir.graph import Level
from lion_core._ir.value import symbol

from .helpers import evaluate

pytestmark = pytest.mark.parametrize("dtype", [np.float32, np.float64])
INF, NAN = np.inf, np.nan


def uniform(low, high, dtype, seed=0):
    return np.random.default_rng(seed).uniform(low, high, 1000).astype(dtype)


def ulps(found, function, *arrays):
    with decimal.localcontext(prec=40):
        exact = [function(*(Decimal(float(x)) for x in each)) for each in zip(*arrays, strict=True)]
        apart = [float(abs(Decimal(float(a)) / b - 1)) for a, b in zip(found, exact, strict=True)]
    return apart * (abs(found) / np.spacing(abs(found)))


def whole_range(dtype):
    limit = -math.log(np.finfo(dtype).tiny) - 0.01
    return np.concatenate([uniform(-limit, limit + 1.38, dtype), uniform(-1, 1, dtype)])


def test_exp(dtype):
    x = whole_range(dtype)
    assert ulps(evaluate(powers.exp, x), Decimal.exp, x).max() <= 1.5
    edges = dtype([0, -INF, INF, NAN, 1e30, -1e30, math.log(np.finfo(dtype).tiny) - 0.01])
    assert_array_equal(evaluate(powers.exp, edges), [1, 0, INF, NAN, INF, 0, 0])


def test_log(dtype):
    x = np.concatenate([np.exp(whole_range(dtype)), 1 + uniform(1e-6, 1e-4, dtype)])
    assert ulps(evaluate(powers.log, x), Decimal.ln, x).max() <= 1.5
    edges = dtype([1, 0, -0.0, -1, INF, -INF, NAN])
    assert_array_equal(evaluate(powers.log, edges), [0, -INF, -INF, NAN, INF, NAN, NAN])


def test_a_real_power(dtype):
    x, y = np.exp(uniform(-8, 8, dtype)), uniform(-2, 2, dtype, seed=1) ** 3
    assert (ulps(evaluate(powers.power, x, y), pow, x, y) <= 1.5 + 3 * abs(y * np.log(x))).all()
    x, y = dtype([0, 0, 0, 1, -1, NAN]), dtype([0, 2.5, -2.5, 7, 2.5, 0])
    assert_array_equal(evaluate(powers.power, x, y), [1, 0, INF, 1, NAN, 1])


@pytest.mark.parametrize(
    ("exponent", "base", "expected"),
    [(0, NAN, 1), (1, -3, -3), (2, -3, 9), (5, -3, -243), (-2, 4, 1 / 16), (-0.5, 16, 0.25)],
)
def test_a_whole_or_half_power_is_products_or_a_root(dtype, exponent, base, expected):
    assert evaluate(lambda x: powers.power(x, x.like(exponent)), dtype(base)) == expected


@pytest.mark.parametrize("count", [0, 1, 2, 7, 1000])
def test_a_power_of_the_step(dtype, count):
    base = dtype(0.999)
    found = evaluate(powers.counted_power, base, np.int32(count))
    exact = Fraction(float(base)) ** count
    assert abs(Fraction(float(found)) / exact - 1) <= count * np.finfo(dtype).eps / 2


@pytest.mark.parametrize("scale", [1, 1e-30, 1e38])
def test_the_mean_and_rms_in_any_order(dtype, scale):
    x = uniform(-3, 3, dtype) * dtype(scale)
    exact = [Fraction(float(each)) / Fraction(scale) for each in x]
    mean, allowed = float(evaluate(reductions.mean, x)), 3 * float(np.finfo(dtype).eps)
    assert mean == evaluate(reductions.mean, np.sort(x))
    assert mean / scale == pytest.approx(float(sum(exact) / 1000), rel=allowed)
    rms = math.sqrt(sum(each * each for each in exact) / 1000) * scale / 100
    assert evaluate(reductions.rms, x / 100) == pytest.approx(rms, rel=allowed)


def test_the_mean_of_terms_that_cancel_or_are_not_finite(dtype):
    assert evaluate(reductions.mean, dtype([2**30, 3, -(2**30)])) == 1
    assert np.isnan(evaluate(reductions.mean, dtype([1, INF])))
    assert evaluate(reductions.mean, dtype([])) == evaluate(reductions.rms, dtype([])) == 0


def test_a_literal_is_flushed_or_overflows_as_a_result_does(dtype):
    x = symbol("x", np.dtype(dtype).name, Level.ELEMENT)
    assert x.like(float(np.finfo(dtype).tiny) / 2).known == 0
    assert x.like(-1e300).known == (-INF if dtype is np.float32 else -1e300)
