"""Write an optimizer once, and run it in every framework with identical values.

>>> from lion_core import extend as ex
>>> class Signum(ex.Rule, name="example.Signum"):
...     lr: float = 1e-3
...     beta: float = 0.9
...     slots = {"m": ex.Slot()}
...
...     def update(self, p, g, s):
...         s.m = self.beta * s.m + (1 - self.beta) * g
...         return -self.lr * ex.sign(s.m)
>>> rule = Signum(lr=0.25)
>>> float(rule.step(1.0, 3.0, rule.init(1.0))[0])
0.75

Each adapter's `from_rule` takes such a rule. See docs/guides/extending.md.
"""

from ._compile.formula import Slots
from ._define.dialect import Dialect
from ._define.settings import Added, Axes, DecayRate, Fraction, NonNegative, Positive, Term
from ._define.slot import Slot
from ._ir.functions import (
    abs,
    exp,
    log,
    maximum,
    mean,
    minimum,
    norm,
    orthogonalize,
    rms,
    sign,
    sqrt,
    where,
)
from ._ir.symbol import Symbol
from ._rule import Rule

__all__ = [
    "Added",
    "Axes",
    "DecayRate",
    "Dialect",
    "Fraction",
    "NonNegative",
    "Positive",
    "Rule",
    "Slot",
    "Slots",
    "Symbol",
    "Term",
    "abs",
    "exp",
    "log",
    "maximum",
    "mean",
    "minimum",
    "norm",
    "orthogonalize",
    "rms",
    "sign",
    "sqrt",
    "where",
]
