"""What other code does to weights, state, schedules and classes between our steps."""

import numpy as np
import pytest

from lion_core import SGD, Adam, Lion, Schedule, State
from lion_core._compile.tracing import program_for
from lion_core._util.dtypes import HALF, to_numpy
from tests.support.identical import assert_identical

from .helpers import after, train


@pytest.mark.parametrize("dtype", HALF)
@pytest.mark.parametrize("value", [0, 1, -2, 1 + 2**-7, 1 + 2**-10])
def test_no_carry_moves_a_weight_that_was_set_from_outside(value, dtype):
    carry = np.arange(-(2**15), 2**15).astype(np.int16)
    p = np.full(carry.shape, value, to_numpy(dtype))
    new, state = SGD().step(p, np.zeros_like(p), State(1, SGD._id, {"carry": carry}))
    assert_identical(new, p)
    assert_identical(state.slots["carry"], carry)


def test_a_zeroed_state_is_a_fresh_one():
    rule, p, g = Adam(lr=0.1), np.float32([1, -2]), np.float32([3, 1])
    used = train(rule, p, [g, g])[1]
    zeroed = State(0, 0, {name: np.zeros_like(slot) for name, slot in used.slots.items()})
    new, state = rule.step(p, g, zeroed)
    assert_identical(new, after(rule, p, g, dtype=np.float32))
    assert state.rule_id == used.rule_id


def test_a_live_lr_may_be_rounded_below_zero():
    assert train(SGD(), np.float64(0), [np.float64(2)], lrs=[-1e-12])[0] == 2e-12


@pytest.mark.parametrize(
    "schedule",
    [
        lambda n: Schedule("cosine", 100 * n, warmup_steps=n, start=0.1 / n, end=0.2 / n),
        lambda n: Schedule("piecewise", boundaries=(n, 2 * n), factors=(1 / n, 0.1 / n)),
    ],
)
def test_schedules_that_differ_in_their_numbers_share_a_program(schedule):
    assert len({program_for(Lion(schedule=schedule(n)), "float32") for n in range(1, 9)}) == 1


def test_a_subclass_and_its_parent_each_keep_their_formula():
    class Descent(Lion):
        def update(self, p, g, s):
            return -self.lr * g

    settings = {"lr": 0.5, "maximize": True, "slot_dtype": "float16"}  # No other test has these.
    assert after(Descent(**settings), 1, 4) == 3
    assert after(Lion(**settings), 1, 4) == 1.5
    assert after(Descent(**settings), 1, 4) == 3
