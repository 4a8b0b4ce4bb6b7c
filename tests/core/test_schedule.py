"""Schedules, against their closed forms."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

from lion_core import SGD, AdamW, Rule, Schedule, State
from lion_core._backends.numpy_ops import NUMPY
from lion_core._compile.schedule import _divmod, factor, numbers
from lion_core._ir.graph import Function, Level, call_on_scalars
from lion_core._ir.value import symbol
from lion_core._util.checks import MAX_COUNT

from .helpers import after, lr_at, train

WARM_UP = Schedule(warmup_steps=2)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (Schedule(), [1, 1]),
        (Schedule(warmup_steps=4), [0, 0.25, 0.5, 0.75, 1, 1]),
        (Schedule(warmup_steps=2, start=0.5), [0.5, 0.75, 1, 1]),
        (Schedule("linear", 4), [1, 0.75, 0.5, 0.25, 0, 0]),
        (Schedule("linear", 4, warmup_steps=2, end=0.5), [0, 0.5, 1, 0.75, 0.5, 0.5]),
        (Schedule("cosine", 3), [1, 0.75, 0.25, 0, 0]),
        (Schedule("cosine", 4, warmup_steps=2, end=0.5), [0, 0.5, 1, 0.75, 0.5, 0.5]),
        (Schedule("piecewise", boundaries=(1, 3), factors=(0.5, 2)), [1, 0.5, 0.5, 2, 2]),
        (Schedule("piecewise", warmup_steps=2, boundaries=(2,), factors=(0.25,)), [0, 0.5, 0.25]),
        (Schedule(warmup_steps=2, start=1, peak=3), [1, 2, 3, 3]),
        (Schedule(warmup_steps=3, warmup="cosine"), [0, 0.25, 0.75, 1]),
        (Schedule("linear", 5, warmup_steps=1, stable_steps=2), [0, 1, 1, 1, 0.5, 0]),
        (Schedule("linear", 4, warmup_steps=1.5), [0, 2 / 3, 0.8, 0.4, 0]),
        (Schedule("linear", 2, peak=0, end=2), [0, 1, 2, 2]),
        (Schedule("polynomial", 2, power=2), [1, 0.25, 0]),
        (Schedule("1-sqrt", 4), [1, 0.5, 1 - 0.5**0.5, 1 - 0.75**0.5, 0]),
        (Schedule("linear", 5, cycles=2), [1, 0.6, 0.2, 0.8, 0.4, 0, 0]),
        (Schedule("inverse_sqrt", warmup_steps=1, end=0.5), [0, 1, 0.5**0.5, 3**-0.5, 0.5, 0.5]),
        (Schedule("exponential", rate=0.25, timescale=2, end=0.2), [1, 0.5, 0.25, 0.2]),
        (Schedule("staircase", rate=0.5, timescale=2, end=0.2), [1, 1, 0.5, 0.5, 0.25, 0.25, 0.2]),
        (
            Schedule("joined", parts=[Schedule("linear", 4), WARM_UP], boundaries=[2]),
            [1, 0.75, 0, 0.5, 1, 1],
        ),
    ],
    ids=repr,
)
def test_the_first_factors(schedule, expected):
    assert_allclose([lr_at(schedule, t) for t in range(len(expected))], expected, rtol=1e-15)
    assert lr_at(schedule, MAX_COUNT) == expected[-1]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 5e-7), ("float64", 1e-15)])
@pytest.mark.parametrize("total", [1000, 100_003, MAX_COUNT])
@pytest.mark.parametrize("kind", ["cosine", "linear"])
def test_a_decay_keeps_its_relative_accuracy_to_the_last_step(kind, total, dtype, tolerance):
    ends = [*range(100), *range(total - 100, total + 1)]
    index = np.int32([*ends, *np.linspace(0, total, 5001)])
    result = call_on_scalars(
        NUMPY,
        Function.cut({"y": factor(Schedule(kind, total), dtype).node}),
        {**numbers(Schedule(kind, total)), "index": index},
    )["y"]
    left = (total - index) / total
    expected = np.sin(math.pi / 2 * left) ** 2 if kind == "cosine" else left
    assert result.dtype == dtype
    assert_allclose(result, expected, rtol=tolerance)


@pytest.mark.parametrize("growth", [1, 2, 3, 1000])
@pytest.mark.parametrize("first", [1, 7, 12_345])
def test_a_restart_comes_at_its_very_step_however_late(first, growth):
    schedule = Schedule("linear", first + 2, warmup_steps=2, restart_growth=growth)
    begin, length = 2, first
    while begin + length <= MAX_COUNT:
        assert lr_at(schedule, begin) == 1
        assert lr_at(schedule, begin + length - 1) == 1 / length
        begin += length if growth > 1 else length * (begin // length + 1)
        length *= growth


def test_each_restart_is_lower_by_the_rate():
    schedule = Schedule("linear", 2, restart_growth=2, rate=0.5, end=0.5)
    expected = [1, 0.75, 0.75, 0.6875, 0.625, 0.5625, 0.625]
    assert_allclose([lr_at(schedule, t) for t in range(7)], expected, rtol=1e-15)


def test_the_division_of_integers_is_exact():
    rng = np.random.default_rng(0)
    divisor = np.int32(2 ** rng.uniform(0, 30.99, 100_000))
    n = np.int32(rng.integers(0, MAX_COUNT + 1, divisor.size))
    n[::2] = np.maximum(n[::2] // divisor[::2] * divisor[::2] - rng.integers(0, 2, 50_000), 0)
    q, r = _divmod(*(symbol(name, "int32", Level.STEP) for name in "nd"))
    found = call_on_scalars(NUMPY, Function.cut({"q": q.node, "r": r.node}), {"n": n, "d": divisor})
    np.testing.assert_array_equal([found["q"], found["r"]], np.divmod(n, divisor))


def test_a_rate_near_1_keeps_its_digits_in_float32():
    rule = SGD(1.0, schedule=Schedule("exponential", rate=0.999999, timescale=1))
    p, _ = rule.step(np.float32(0), np.float32(-1), State(2_000_000, rule._id, {}))
    assert_allclose(p, 0.999999**2_000_000, rtol=5e-7)


def test_json_holds_parts_and_leaves_out_the_later_fields_that_are_not_used():
    inner = Schedule("joined", parts=[WARM_UP, Schedule("cosine", 9, cycles=2)], boundaries=[2])
    rule = SGD(schedule=Schedule("joined", parts=[inner, WARM_UP], boundaries=[20]))
    assert Rule.from_json(rule.to_json()) == rule
    assert "peak" not in rule.to_json()


def test_a_schedule_multiplies_the_live_lr():
    rule = SGD(1.0, schedule=Schedule("linear", 4))
    assert train(rule, 0.0, [1.0, 1.0], lrs=[2.0, 4.0])[0] == -2 - 4 * 0.75


def test_a_schedule_scales_decoupled_decay_too():
    rule = AdamW(1.0, weight_decay=0.5, schedule=Schedule(warmup_steps=2, start=0.5))
    assert after(rule, 1, 0) == 0.75


def test_a_subnormal_factor_is_zero():
    rule = SGD(1e30, schedule=Schedule("piecewise", boundaries=(0,), factors=(1e-40,)))
    assert after(rule, 0, 1, dtype=np.float32) == 0


def test_the_count_stops_before_it_overflows():
    rule = AdamW(0.5, weight_decay=0)
    state = State(MAX_COUNT, rule._id, {"exp_avg": 1.0, "exp_avg_sq": 1.0})
    p, state = rule.step(0.0, 1.0, state)
    assert state.count == MAX_COUNT
    assert_allclose(p, -0.5, rtol=1e-7)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kind": "step"}, "schedule.kind must be one of 'constant', 'cosine'"),
        ({"kind": "cosine"}, r"total_steps \(0\) includes the warm-up"),
        ({"kind": "linear", "total_steps": 5, "warmup_steps": 5}, "must exceed warmup_steps"),
        ({"kind": "linear", "total_steps": 2.5}, "total_steps must be a whole number"),
        ({"kind": "linear", "total_steps": 2**31}, "total_steps must be a whole number"),
        ({"kind": "linear", "total_steps": 5, "end": -1}, "schedule.end must be finite"),
        ({"warmup_steps": -1}, "warmup_steps must be a whole number"),
        ({"total_steps": 5}, "total_steps has no meaning in a constant schedule"),
        ({"end": 0.1}, "end has no meaning"),
        ({"start": 0.1}, "start has no meaning without warmup_steps"),
        ({"boundaries": [1], "factors": [1]}, "boundaries has no meaning"),
        ({"kind": "piecewise"}, "needs boundaries"),
        ({"kind": "piecewise", "boundaries": [1, 2], "factors": [1]}, "one factor for each"),
        ({"kind": "piecewise", "boundaries": [2, 2], "factors": [1, 1]}, "must increase"),
        ({"kind": "piecewise", "boundaries": [1], "factors": [math.nan]}, r"factors\[0\]"),
        ({"kind": "piecewise", "boundaries": [1], "factors": [1], "warmup_steps": 2}, "warm-up"),
        ({"warmup": "cosine"}, "warmup has no meaning without warmup_steps"),
        ({"stable_steps": 3}, "stable_steps has no meaning in a constant"),
        ({"kind": "linear", "total_steps": 5, "stable_steps": 5}, r"warmup_steps \+ stable_steps"),
        ({"kind": "linear", "total_steps": 5, "power": 2}, "power has no meaning in a linear"),
        ({"kind": "cosine", "total_steps": 5, "cycles": 0}, "cycles must be at least 1"),
        ({"kind": "cosine", "total_steps": 2**30, "cycles": 2}, "times the decay's steps"),
        ({"kind": "cosine", "total_steps": 5, "cycles": 2, "restart_growth": 1}, "not by both"),
        ({"kind": "cosine", "total_steps": 5, "cycles": 2, "warmup_steps": 0.5}, "whole number"),
        ({"kind": "cosine", "total_steps": 5, "rate": 0.5}, "without restart_growth"),
        ({"kind": "inverse_sqrt"}, "needs warmup_steps or a timescale"),
        ({"kind": "exponential", "rate": 0.5}, "needs a timescale"),
        ({"kind": "staircase", "rate": 2, "timescale": 1}, "rate must be at most 1"),
        ({"kind": "joined", "parts": [WARM_UP], "boundaries": [1]}, "one more of parts"),
    ],
)
def test_a_bad_schedule_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        Schedule(**arguments)
