"""Write an optimizer once, and run it in every framework with identical values.

**Settings** are annotated fields with defaults. Override `__post_init__` to check them against each
other. The type says what `update` sees:

- `float` is a symbol, so another value compiles nothing. `NonNegative`, `Positive`, `Fraction` (0
  to 1) and `DecayRate` (0 to below 1) add a range.
- `Term[float]` is a symbol that `if` may test. At 0, its part of the formula is left out.
- `Added[...]` marks a setting that is newer than the rule's saved files. At its default, `to_json`
  leaves it out.
- `bool`, `int`, `str`, `Literal["a", "b"]` and `Axes` are themselves, so `if` and `for` work. Each
  value is compiled apart.
- Any of these may be a tuple of one type, or may allow None.

In torch, settings are a group's keys, so names such as `params`, `fused`, `updates` and `max_lr`
are refused. In Keras they are attributes under Keras's names, such as `beta_1`, and a name that
Keras needs gets an underscore, as in `iterations_`.

**Names.** Files know a rule by its `name`, which defaults to the class's module and name. Two
classes cannot share one, but a class may be defined again, as in a notebook. A subclass is a rule
of its own.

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
    clip,
    exp,
    log,
    max,
    maximum,
    mean,
    minimum,
    norm,
    orthogonalize,
    rms,
    sign,
    sqrt,
    sum,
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
    "clip",
    "exp",
    "log",
    "max",
    "maximum",
    "mean",
    "minimum",
    "norm",
    "orthogonalize",
    "rms",
    "sign",
    "sqrt",
    "sum",
    "where",
]
