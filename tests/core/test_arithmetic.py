"""The operations that formulas are made of: the flush, norms, powers, clipping."""

import math
from decimal import Decimal, localcontext
from fractions import Fraction

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal

from lion_core import SGD, Clip, Lion
from lion_core._ir.powers import one_minus_power
from lion_core._ir.reductions import norm, share
from lion_core._ir.value import sign, sqrt
from lion_core._util.checks import MAX_COUNT
from tests.support.identical import assert_identical

from .helpers import EVERY_RULE, after, evaluate, train


@pytest.fixture(params=[np.float32, np.float64])
def dtype(request):
    return request.param


def exact_norm(x):
    squares = sum(Fraction(float(value)) ** 2 for value in x)
    return float((Decimal(squares.numerator) / squares.denominator).sqrt())


def clipped(clip, grads, **settings):
    """The gradients as the rule sees them."""
    params = [np.zeros_like(grad) for grad in grads]
    return train(SGD(1.0, clip=clip, maximize=True, **settings), params, [grads])[0]


@pytest.mark.parametrize("shape", [(), (1,)])
def test_sums_keep_the_smallest_normal_number_and_products_do_not(dtype, shape):
    tiny = np.finfo(dtype).tiny
    above = np.nextafter(tiny, dtype(1))

    def result(function, *numbers):
        return evaluate(function, *(np.full(shape, n, dtype)[()] for n in numbers))

    assert result(lambda a, b: a - b, 2 * tiny, tiny) == tiny
    assert result(lambda a, b: a + b, -2 * tiny, tiny) == -tiny
    assert result(lambda a, b: a - b, above, tiny) == 0
    assert result(lambda a, b: a + b, above, -tiny) == 0
    assert result(lambda a, b: a * b, 2 * tiny, 0.5) == 0
    assert result(lambda a, b: a / b, -2 * tiny, 2) == 0
    assert result(lambda a, b: a * b, 2 * above, 0.5) == above
    assert result(lambda a, b: a / b, 2 * above, 2) == above


def test_subnormal_inputs_are_zero(dtype):
    small = np.finfo(dtype).tiny / 2
    assert after(Lion(), small, 0, dtype=dtype) == 0
    assert after(SGD(1e30), 0, small, dtype=dtype) == 0
    assert after(SGD(float(small)), 0, 1e30, dtype=dtype) == 0


def test_a_product_is_rounded_before_it_is_added():
    # (1 + 2**-12)**2 is 1 + 2**-11 + 2**-24, and a fused multiply-add would keep the last term.
    x = 1 + 2**-12
    assert after(SGD(x), 1 + 2**-11, x, dtype=np.float32) == 0


def test_decay_goes_into_the_update():
    p, lr, wd = np.linspace(1, 2, 100, dtype=np.float32), np.float32(1e-3), np.float32(0.1)
    new = after(Lion(1e-3, weight_decay=0.1), p, np.ones(100), dtype=np.float32)
    assert_array_equal(new, p + -lr * (1 + wd * p))
    assert (new != p * (1 - lr * wd) - lr).any()


def test_hyper_parameters_are_rounded_before_anything_is_derived():
    _, state = train(Lion(), np.float32(0), [np.float32(1)])
    assert state.slots["exp_avg"] == np.float32(1) - np.float32(0.99) != np.float32(1 - 0.99)


@pytest.mark.parametrize("decay", ["l2", "decoupled"])
def test_without_decay_an_infinite_weight_gives_no_nan(decay):
    assert after(SGD(decay=decay), np.inf, 1) == np.inf


def test_sign_and_sqrt(dtype):
    x = dtype([-np.inf, -4, 0, 4, np.inf, np.nan])
    assert_array_equal(evaluate(sign, x), [-1, -1, 0, 1, 1, np.nan])
    assert_array_equal(evaluate(sqrt, x), [np.nan, np.nan, 0, 2, np.inf, np.nan])


def test_a_formula_cannot_branch_on_a_value():
    with pytest.raises(TypeError, match="has no truth"):
        evaluate(lambda x: x if x > 0 else -x, np.float32(1))


@pytest.mark.parametrize("rule", EVERY_RULE, ids=repr)
def test_maximize_is_the_negated_gradient(rule):
    rule = rule.replace(weight_decay=0.1, clip=Clip(norm=1.0))
    p, *grads = np.random.default_rng(0).normal(size=(4, 5))
    assert_identical(
        after(rule.replace(maximize=True), p, *grads), after(rule, p, *-np.array(grads))
    )


@pytest.mark.parametrize("scale", [1e-30, 1e-3, 1, 1e30])
@pytest.mark.parametrize("decades", [0, 3, 12])
def test_the_norm_is_accurate_and_the_same_in_any_order(dtype, scale, decades):
    rng = np.random.default_rng(decades)
    x = dtype(scale * rng.normal(size=1000) * 10 ** rng.uniform(-decades, 0, 1000))
    result = evaluate(norm, x)
    assert_allclose(float(result), exact_norm(x), rtol=2 * np.finfo(dtype).eps)
    for order in (np.sort(x), -x[::-1], rng.permutation(x), np.append(x, dtype([0] * 7))):
        assert evaluate(norm, order) == result


def test_the_norm_keeps_a_million_small_elements_beside_a_large_one():
    x = np.float32([1, *[2**-14] * 2**20])  # A float32 sum of the squares stays at 1.
    assert evaluate(norm, x) == np.float32(math.sqrt(1 + 2**-8))


def test_the_norm_at_the_extremes(dtype):
    info = np.finfo(dtype)
    for x, expected in [
        ([], 0),
        ([0, -0.0], 0),
        ([3 * info.tiny, -4 * info.tiny], 5 * info.tiny),
        ([info.max, 1], info.max),
        ([info.max / 2] * 4, info.max),
        ([info.max] * 2, np.inf),
        ([1, -np.inf], np.inf),
        ([np.inf, -np.nan, 1], np.nan),
    ]:
        assert_array_equal(evaluate(norm, dtype(x)), expected, err_msg=str(x))


def test_share(dtype):
    def positive(x):
        return share(x > 0, x.dtype)

    assert evaluate(positive, dtype([1, -1, 0, np.nan])) == 0.25
    assert evaluate(positive, dtype([])) == 0


@pytest.mark.parametrize("base", [0, 0.1, 0.5, 0.9, 0.999, 1 - 1e-5, 1 - 2**-24])
def test_one_minus_power_is_accurate_for_every_count(dtype, base):
    for t in (1, 2, 3, 7, 10, 255, 1000, 12345, 10**6, 2**24 + 1, MAX_COUNT + 1):
        with localcontext(prec=60):
            expected = float(1 - Decimal(float(dtype(base))) ** t)
        result = evaluate(one_minus_power, dtype(base), np.int32(t))
        assert_allclose(float(result), expected, rtol=3 * np.finfo(dtype).eps, err_msg=str(t))


def test_clipping_by_value_keeps_nan(dtype):
    (result,) = clipped(Clip(value=2), [dtype([-np.inf, -3, 1, 3, np.nan])])
    assert_array_equal(result, [-2, -2, 1, 2, np.nan])


def test_clipping_by_norm_and_by_global_norm(dtype):
    grads = [dtype([3, -4]), dtype([0, 12]), dtype([0, 0])]
    assert_array_equal(clipped(Clip(norm=6), grads), [[3, -4], [0, 6], [0, 0]])
    assert_array_equal(clipped(Clip(global_norm=6.5), grads), [[1.5, -2], [0, 6], [0, 0]])
    assert_array_equal(clipped(Clip(global_norm=13), grads), grads)
    assert_array_equal(clipped(Clip(global_norm=8), grads, clip_eps=3), np.divide(grads, 2))


def test_a_norm_that_is_not_finite(dtype):
    grads = [dtype([np.inf, 1]), dtype([1, 1])]
    assert_array_equal(clipped(Clip(global_norm=1), grads), [[np.nan, 0], [0, 0]])
    assert np.isnan(clipped(Clip(global_norm=1), [dtype([np.nan, 1]), grads[1]])).all()


def test_the_global_norm_does_not_depend_on_how_the_elements_are_split(dtype):
    x = dtype(np.random.default_rng(0).normal(size=500) * np.logspace(-6, 2, 500))
    parts = clipped(Clip(global_norm=1), np.split(x, [0, 7, 7, 301]))
    assert_identical(np.concatenate(parts), clipped(Clip(norm=1), [x])[0])


def test_the_global_norm_spans_all_precisions_and_skips_missing_gradients():
    grads = [np.array([1], bfloat16), np.float16([2]), np.float32([2]), np.complex64([4j])]
    grads += [np.float64([12])]  # The norm is 13.
    params = [*map(np.zeros_like, grads), np.ones(1)]
    new, _ = train(SGD(1.0, clip=Clip(global_norm=6.5)), params, [[*grads, None]])
    for result, grad in zip(new, grads, strict=False):
        assert_identical(result, (-grad / 2).astype(grad.dtype))
    assert new[-1] == 1


def test_l2_decay_is_added_after_maximize_and_clipping():
    rule = SGD(1.0, weight_decay=0.5, maximize=True, clip=Clip(value=1))
    assert after(rule, 8, 3) == 8 - (-1 + 4)
