"""Parts of formulas that several rules share."""

from .. import extend as ex
from ..extend import Symbol


def average(old: Symbol, new: Symbol, beta: Symbol | float) -> Symbol:
    """One step of an exponential moving average."""
    return beta * old + (1 - beta) * new


def looking_ahead(m: Symbol, g: Symbol, b1: float, t: Symbol) -> Symbol:
    """Nesterov's momentum from an average, with each part corrected for its own bias."""
    return b1 / (1 - b1 ** (t + 1)) * m + (1 - b1) / (1 - b1**t) * g


def root(v: Symbol, eps: float, eps_in_root: bool) -> Symbol:
    """The denominator of an adaptive rule."""
    return ex.sqrt(v + eps) if eps_in_root else ex.sqrt(v) + eps


def decayed(rule: ex.Rule, x: Symbol, term: Symbol) -> Symbol:
    """`x + term`, for a term of weight decay. Without decay, not even NaN is added."""
    return ex.where(rule.weight_decay == 0, x, x + term)


def descend(rule: ex.Rule, lr: Symbol | float, direction: Symbol, p: Symbol) -> Symbol:
    """The update along a direction, with weight decay if that is decoupled."""
    if rule.decay == "decoupled":
        direction = decayed(rule, direction, rule.weight_decay * p)
    return -lr * direction
