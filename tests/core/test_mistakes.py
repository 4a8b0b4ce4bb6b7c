"""What goes wrong in writing a rule is explained, at the user's line."""

import math

import numpy as np
import pytest

from lion_core import extend as ex


def step(update, slots=None):
    body = {"update": update, "slots": {"m": ex.Slot()} if slots is None else slots}
    rule = type("Mistaken", (ex.Rule,), {**body, "__module__": __name__})()
    return rule.step(np.ones(2), np.ones(2), rule.init(np.ones(2)))


@pytest.mark.parametrize(
    ("update", "advice"),
    [
        (lambda self, p, g, s: g if g > 0 else p, "Use ex.where"),
        (lambda self, p, g, s: g if self.lr else p, "add a bool setting"),
        (lambda self, p, g, s: g if s.step > 5 else p, "Use ex.where"),
        (lambda self, p, g, s: max(g, 0), "ex.maximum"),
        (lambda self, p, g, s: np.sqrt(g), "use Python's operators and ex.sqrt"),
        (lambda self, p, g, s: np.where(g > 0, g, p), "use Python's operators and ex.sqrt"),
        (lambda self, p, g, s: math.sqrt(self.lr), "use Python's operators and ex.sqrt"),
        (lambda self, p, g, s: math.sqrt(s.step), "use Python's operators and ex.sqrt"),
        (lambda self, p, g, s: s["m"], "an attribute, such as s.m"),
        (lambda self, p, g, s: g.sign(), "use Python's operators and ex.sqrt"),
        (lambda self, p, g, s: g[0], "use Python's operators and ex.sqrt"),
        (lambda self, p, g, s: g * np.ones(2), "a Python number, got ndarray"),
        (lambda self, p, g, s: s.v, "no slot 'v'; the rule has m"),
        (lambda self, p, g, s: setattr(s, "v", g), "no slot 'v'; the rule has m"),
        (lambda self, p, g, s: setattr(s, "step", 1), "s.step cannot be assigned"),
        (lambda self, p, g, s: None, "must return what is added to p, but it returned None"),
        (lambda self, p, g, s: ex.where(g, g, p), "expected a condition"),
        (lambda self, p, g, s: g > 0 & p > 0, "expected a condition"),
        (lambda self, p, g, s: ex.norm(self.lr), "ex.norm takes a value with the parameter's"),
        (lambda self, p, g, s: g * (self.like == "keras"), "cannot look at like"),
    ],
)
def test_a_mistake_in_update(update, advice):
    with pytest.raises(TypeError, match=advice) as error:
        step(update)
    assert f'File "{__file__}", line {update.__code__.co_firstlineno}' in str(error.value)


def test_the_line_is_that_of_the_mistake():
    def update(self, p, g, s):
        s.m += g
        return np.sign(s.m)

    with pytest.raises(TypeError, match=r"line \d+\n    return np.sign\(s.m\)$"):
        step(update)


def test_a_numpy_number_is_no_mistake():
    assert step(lambda self, p, g, s: np.float32(0.5) * g + np.int64(1))[0].tolist() == [2.5, 2.5]


@pytest.mark.parametrize(
    ("slots", "message"),
    [
        (["m"], "slots must be a dict such as"),
        ({"m": 0.0}, "slots must be a dict such as"),
        ({"m": ex.Slot(), "step": ex.Slot()}, "cannot be called 'step'"),
        ({"m": ex.Slot(), "lr": ex.Slot()}, "cannot be called 'lr'"),
        ({"m": ex.Slot("zero")}, "a Python number, got str"),
        ({"m": ex.Slot(axes=())}, r"axes=\(\), but its new value varies along others"),
        ({"m": ex.Slot(axes=(1,))}, r"axes=\(1,\), but its new value varies along others"),
    ],
)
def test_a_mistake_in_slots(slots, message):
    def update(self, p, g, s):
        s.m = g
        return g

    with pytest.raises(TypeError, match=message):
        step(update, slots)


@pytest.mark.parametrize(
    ("hints", "values", "message"),
    [
        ({"beta": float}, {}, "'beta' needs a default"),
        ({"beta": float}, {"beta": "0.9"}, "beta must be a number"),
        ({"beta": list}, {"beta": []}, "'beta' has the type .*list"),
        ({"decay": float}, {"decay": 0.9}, "'decay' has another meaning in every rule"),
        ({"clip": float}, {"clip": 1.0}, "'clip' has another meaning in every rule"),
        ({"init": float}, {"init": 0.1}, "'init' has another meaning in every rule"),
        ({"version": int}, {"version": 2}, "'version' has another meaning in every rule"),
        ({"count": int}, {"count": 1}, "'count' has another meaning in every rule"),
        ({"betas": tuple[float, float], "beta1": float}, {"betas": (1, 2), "beta1": 3}, "beta1"),
        ({}, {"update": ex.Rule.update}, "needs a method update"),
    ],
)
def test_a_mistake_in_the_class(hints, values, message):
    body = {"__annotations__": hints, "update": lambda self, p, g, s: g, **values}
    with pytest.raises(TypeError, match=message):
        type("Mistaken", (ex.Rule,), body, name="tests.Mistaken")


def test_the_functions_work_only_inside_update():
    step(lambda self, p, g, s: ex.sqrt(g))
    with pytest.raises(TypeError, match="only inside a rule's update"):
        ex.sqrt(2.0)
