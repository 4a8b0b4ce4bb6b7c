"""Parts of formulas that several rules share."""

from .._ir.value import Value, sqrt, where
from .._rule import Symbols


def average(old: Value, new: Value, beta: Value) -> Value:
    """One step of an exponential moving average."""
    return beta * old + (1 - beta) * new


def root(v: Value, eps: Value, eps_in_root: bool) -> Value:
    """The denominator of an adaptive rule."""
    return sqrt(v + eps) if eps_in_root else sqrt(v) + eps


def decayed(direction: Value, term: Value, h: Symbols) -> Value:
    """`direction + term`, for a term of weight decay. Without decay, not even NaN is added."""
    return where(h.weight_decay == 0, direction, direction + term)


def descend(direction: Value, p: Value, h: Symbols, decay: str) -> Value:
    """The update along a direction, with weight decay if that is decoupled."""
    if decay == "decoupled":
        direction = decayed(direction, h.weight_decay * p, h)
    return -h.lr * direction


def descend_scaled(step: Value, p: Value, h: Symbols, decay: str) -> Value:
    """As `descend`, for a step that the learning rate has scaled already."""
    if decay == "decoupled":
        step = decayed(step, (h.lr * h.weight_decay) * p, h)
    return -step
