"""`evaluate`, in the reference that the frameworks are held to."""

import ml_dtypes
import numpy as np
import pytest

from lion_core import SGD, Part, Partition
from lion_core import extend as ex
from lion_core._frontend import check_rule
from tests.support.own_rules import Averaged


def trained(rule, params, steps=2):
    state = rule.init(params)
    for _ in range(steps):
        grads = {name: np.ones_like(x) for name, x in params.items()}
        params, state = rule.step(params, grads, state)
    return state, params


def test_each_part_evaluates_by_its_own_rule():
    rule = Partition([Part(Averaged(lr=1.0, beta=0.5, weight_decay=0.0), "w"), SGD(1.0)])
    start = {"w": np.float32([7]), "b": np.float32([7])}
    found = rule.eval_params(*trained(rule, start))
    assert (found["w"], found["b"]) == (np.float32((6 / 4 + 5 / 2) / 0.75), 5)
    assert rule.eval_params(*trained(rule, start, steps=0))["w"] == 7


def test_a_16_bit_weight_is_evaluated_with_its_carry():
    class Excess(SGD, name="tests.Excess"):
        def evaluate(self, p, s):
            return p - 1

    rule = Excess(2.0**-12)
    state, params = trained(rule, {"w": np.ones(1, ml_dtypes.bfloat16)})
    assert (params["w"], rule.eval_params(state, params)["w"]) == (1, -(2.0**-11))


@pytest.mark.parametrize(
    ("evaluate", "message"),
    [
        (lambda self, p, s: None, "evaluate must return the weights"),
        (lambda self, p, s: setattr(s, "m", p) or p, "evaluate cannot assign s.m"),
        (lambda self, p, s: s.z, "there is no slot 'z'"),
    ],
)
def test_a_mistake_shows_before_the_first_step(evaluate, message):
    members = {"slots": {"m": ex.Slot()}, "update": lambda self, p, g, s: g, "evaluate": evaluate}
    with pytest.raises(TypeError, match=message):
        check_rule(type(f"Wrong{len(message)}", (ex.Rule,), members)())
