"""Totals over the model and shared slots, in TensorFlow's execution modes."""

import pytest

from tests.support.over_model import CASES, problem

from .runs import MODES, assert_follows


@pytest.mark.sampled(1)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_values(case, mode):
    assert_follows(case[0], *problem(*case[1:]), mode)
