"""Schedules, against their closed forms."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

from lion_core import SGD, AdamW, Schedule, State
from lion_core._backends.numpy_ops import NUMPY
from lion_core._ir.graph import Function, call_on_scalars
from lion_core._schedule import factor, numbers
from lion_core._util.checks import MAX_COUNT

from .helpers import after, lr_at, train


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
    ],
)
def test_a_bad_schedule_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        Schedule(**arguments)
