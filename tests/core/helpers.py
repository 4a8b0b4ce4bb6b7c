"""Short ways to run a rule, or one function of the spec's arithmetic."""

import numpy as np

from lion_core import SGD, State
from lion_core._backends.numpy_ops import NUMPY
from lion_core._ir.graph import Function, Level
from lion_core._ir.value import symbol
from tests.support.rules import ANY_SHAPE

#: Every rule that takes any tensor, and one with the slot that SGD lacks by default.
EVERY_RULE = [*(kind() for kind in ANY_SHAPE.values()), SGD(momentum=0.9)]


def train(rule, params, gradients, lrs=None):
    """The parameters and the state after a step for each gradient."""
    state = rule.init(params)
    for grads, lr in zip(gradients, lrs or [None] * len(gradients), strict=True):
        params, state = rule.step(params, grads, state, lr=lr)
    return params, state


def after(rule, p, *gradients, dtype=np.float64):
    """One tensor after a step for each gradient."""
    return train(rule, np.array(p, dtype), [np.array(g, dtype) for g in gradients])[0]


def evaluate(function, *arrays):
    """A function of symbolic values, on arrays or NumPy scalars."""
    inputs = {f"x{at}": array for at, array in enumerate(arrays)}
    symbols = [symbol(name, array.dtype.name, Level.ELEMENT) for name, array in inputs.items()]
    return NUMPY.call(Function.cut({"y": function(*symbols).node}), inputs)["y"]


def lr_at(schedule, index, dtype=np.float64):
    """The step that SGD takes at an index of the schedule, with an lr of 1."""
    rule = SGD(lr=1.0, schedule=schedule)
    return rule.step(dtype(0), dtype(-1), State(index, rule._id, {}))[0]
