"""Rounding to 16 bits, the carried error, and the dtypes of slots."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, finfo
from numpy.testing import assert_allclose, assert_array_equal

from lion_core import SGD, Adam, AdamW, Lion, State
from lion_core._ir.storage import load, store
from tests.support.identical import assert_identical

from .helpers import EVERY_RULE, evaluate, train


@pytest.fixture(params=[bfloat16, np.float16])
def half(request):
    return np.dtype(request.param)


def all_values(half):
    return np.arange(2**16, dtype=np.uint16).view(half)


def flushed(x):
    return np.where(abs(x) < np.finfo(np.float32).tiny, np.float32(0), x)


def add(half, p, u, carry=0, **settings):
    """The parameter and its carry after the update `u`."""
    rule, p = SGD(1.0, maximize=True, **settings), np.asarray(p).astype(half)
    slots = {"carry": np.full(p.shape, carry, np.int16)} if rule.kahan else {}
    new, state = rule.step(p, np.float32(u), State(0, rule._id, slots))
    return new.astype(np.float64), state.slots.get("carry")


def ulp(half, x):
    info = finfo(half)
    return 2.0 ** np.maximum(np.frexp(x)[1] - 1, info.minexp) * float(info.eps)


@np.errstate(invalid="ignore")
def test_every_16_bit_value_is_read_exactly(half):
    x = all_values(half)
    assert_identical(evaluate(lambda v: load(v, "float32"), x), flushed(x.astype(np.float32)))


@np.errstate(invalid="ignore", over="ignore")
def test_every_value_and_tie_and_their_neighbours_round_as_in_numpy(half):
    values = all_values(half).astype(np.float64)
    ties = values + np.copysign(ulp(half, values), values) / 2
    bits = np.concatenate([values, ties]).astype(np.float32).view(np.uint32)
    anything = np.random.default_rng(0).integers(2**32, size=10**5, dtype=np.uint32)
    x = flushed(np.concatenate([bits - 1, bits, bits + 1, anything]).view(np.float32))
    assert_identical(evaluate(lambda v: store(v, half.name), x), x.astype(half))


@np.errstate(invalid="ignore")
def test_a_zero_update_changes_no_value(half):
    p = all_values(half)
    new, carry = add(half, p, np.zeros(2**16))
    assert_array_equal(new, flushed(p.astype(np.float32)))
    assert not carry.any()


def test_the_parameter_and_its_carry_hold_the_sum(half):
    rng = np.random.default_rng(0)
    p = rng.normal(size=10**4).astype(half).astype(np.float64)
    u = np.float32(p * rng.normal(size=10**4) * 10 ** rng.uniform(-7, -1, 10**4))
    old = rng.integers(-(2**14), 2**14, size=10**4)
    new, carry = add(half, p, u, old)
    unit = ulp(half, new) / 65536
    lost = (new + carry * unit) - (p + old * ulp(half, p) / 65536 + u)
    # Half a unit from rounding the carry, and the float32 rounding of `u + carry`. Next to a tie
    # the carry saturates, and loses up to the float32 rounding of the sum.
    bound = unit / 2 + np.spacing(np.float32(abs(u) + ulp(half, p)))
    bound += (abs(carry.astype(int)) >= 32767) * (unit + np.spacing(np.float32(abs(new))))
    assert (abs(lost) <= bound)[p != 0].all()


def test_the_carry_saturates_at_a_tie(half):
    step = float(finfo(half).eps)
    assert add(half, 1, step / 2) == (1, 32767)
    assert add(half, 1 + step, step / 2) == (1 + 2 * step, -32768)
    assert add(half, 1, step / 4) == (1, 16384)


def test_the_carry_rounds_ties_to_even(half):
    unit = float(finfo(half).eps) / 65536
    _, carry = add(half, [1.5] * 4, unit * np.array([0.5, 1.5, 2.5, -1.5]))
    assert carry.tolist() == [0, 2, 2, -2]


def test_the_carry_changes_its_unit_with_the_exponent(half):
    step = float(finfo(half).eps)
    assert add(half, 2 - step, step * 1.25) == (2, 8192)


@pytest.mark.parametrize(
    ("p", "u", "expected"),
    [(1, np.inf, np.inf), (1, np.nan, np.nan), (-np.inf, 1, -np.inf), (1, 3.4e38, np.inf)],
)
def test_the_carry_is_zero_where_the_parameter_is_not_finite(half, p, u, expected):
    assert_array_equal(add(half, p, u, carry=100), (expected, 0))


def test_the_carry_where_the_parameter_is_zero(half):
    assert add(half, 1, -1) == (0, 0)
    if half == np.float16:  # A quarter of the smallest subnormal, three times.
        assert add(half, 0, 2**-26) == (0, 16384)
        assert add(half, 0, 2**-26, carry=32767) == (2**-24, -16385)
    else:
        assert add(half, 0, 256 * 2.0**-126, carry=256) == (512 * 2.0**-126, 0)


def test_a_decay_of_a_millionth_a_step_is_kept(half):
    rule, p = AdamW(1e-4, weight_decay=0.01), np.array([1.5], half)
    new, state = train(rule, p, [np.zeros(1, half)] * 200)
    moved = state.slots["carry"] * ulp(half, 1.5) / 65536
    assert new == p
    assert_allclose(moved, -1.5 * 200e-6, rtol=0.05)


def test_without_the_carry_the_update_is_rounded_first(half):
    step = float(finfo(half).eps)
    just_over_a_tie = step / 2 * (1 + step / 4)
    assert add(half, 1, just_over_a_tie, kahan=False) == (1, None)
    assert add(half, 1, just_over_a_tie)[0] == 1 + step


@pytest.mark.parametrize("rule", EVERY_RULE, ids=repr)
def test_slots_are_float32_and_the_carry_comes_last(rule, half):
    p, g = np.array([[1, -2], [0.5, 0.25]], half)
    new, state = train(rule, p, [g])
    _, wide = train(rule, p.astype(np.float32), [g.astype(np.float32)])
    assert new.dtype == half
    own = [name for name in wide.slots if name not in rule._shared]
    assert list(state.slots) == [*own, "carry", *rule._shared]
    assert state.slots["carry"].dtype == np.int16
    for name, slot in wide.slots.items():
        expected = slot.astype(half) if name in rule._first_weights else slot
        assert_identical(state.slots[name], expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_narrow_slot_is_rounded_only_when_it_is_stored(half, dtype):
    p, g = np.random.default_rng(0).normal(size=(2, 50)).astype(dtype)
    new, state = train(Adam(slot_dtype={"exp_avg": half}, rounding="nearest"), p, [g])
    wide_new, wide = train(Adam(), p, [g])
    assert_identical(new, wide_new)
    assert_identical(state.slots["exp_avg"], wide.slots["exp_avg"].astype(np.float32).astype(half))
    assert_identical(state.slots["exp_avg_sq"], wide.slots["exp_avg_sq"])


def test_only_16_bit_tensors_have_a_carry():
    params = {"half": np.ones(2, bfloat16), "single": np.ones(2, np.float32)}
    _, state = train(Lion(), params, [params])
    assert state.slots["carry"]["single"] is None
    assert state.slots["carry"]["half"].any()
    assert list(Lion(kahan=False).init(params).slots) == ["exp_avg"]
