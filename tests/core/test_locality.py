"""Which rules leave alone an element whose gradient is 0."""

import numpy as np
import pytest

import lion_core
from lion_core import SGD, Adagrad, Clip, Schedule
from lion_core import extend as ex
from lion_core._frontend import BUILT_IN, is_row_local


class Odd(ex.Rule, name="tests.locality.Odd"):
    form: str = "sign"
    slots = {"v": ex.Slot()}

    def update(self, p, g, s):
        if self.form == "signed sum":  # It may be negative, and then its root is NaN.
            s.v += g
        elif self.form == "counting":
            s.v += 1
        else:
            s.v = s.v + ex.abs(g)
        d = g / (ex.sqrt(s.v) + 1)
        return {
            "sign": -self.lr / ex.sqrt(s.step) * ex.sign(d),
            "large weights": ex.where(ex.abs(p) > 1e6, -p, d),
            "late": ex.where(s.step > 10**6, self.lr, d),
            "large lr": ex.where(self.lr > 10, 1, d),
            "mean": d * ex.mean(ex.abs(g)),
        }.get(self.form, d)


LOCAL = [
    SGD(),
    SGD(maximize=True, clip=Clip(value=0.5), schedule=Schedule("cosine", 9), lr_in_buffer=True),
    Adagrad(),
    Adagrad(like="torch", lr_decay=0.1, slot_dtype="bfloat16"),
    Adagrad(like="keras"),
    Odd(),
]
OTHERS = [
    SGD(momentum=0.9),
    SGD(weight_decay=1e-30),
    SGD(weight_decay=0.1, decay="decoupled"),
    SGD(clip=Clip(norm=1.0)),
    SGD(clip=Clip(global_norm=1.0)),
    Adagrad(like="torch", eps=0),  # 0 / 0
    Adagrad(like="torch", eps=1e-40),  # That is 0 in float32.
    lion_core.RMSprop(),
    *(Odd(form=x) for x in ["signed sum", "counting", "large weights", "late", "large lr", "mean"]),
]


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "float16", "complex64"])
@pytest.mark.parametrize("rule", LOCAL, ids=repr)
def test_the_reference_leaves_such_elements_alone(rule, dtype):
    assert is_row_local(rule, dtype)
    random = np.random.default_rng(0)
    params = random.normal(size=40).astype(dtype)
    state = rule.init(params)
    for _ in range(6):
        idle = random.random(40) < 0.6
        grads = np.where(idle, 0, random.normal(size=40)).astype(dtype)
        new, new_state = rule.step(params, grads, state)
        assert (new == params)[idle].all()
        assert all((x == state.slots[name])[idle].all() for name, x in new_state.slots.items())
        params, state = new, new_state


@pytest.mark.parametrize("rule", OTHERS, ids=repr)
def test_rules_that_may_move_them_or_that_look_at_the_whole_tensor(rule):
    assert not is_row_local(rule, "float32")


def test_our_rules_with_their_defaults():
    local = {name for name, kind in BUILT_IN.items() if is_row_local(kind(), "float32")}
    assert local == {"SGD", "Adagrad"}
