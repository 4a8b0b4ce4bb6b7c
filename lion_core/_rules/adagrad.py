"""Adagrad."""

from dataclasses import KW_ONLY, dataclass

from .._ir.value import Value
from .._rule import Rule, Symbols
from .._util.checks import flag, non_negative, setting
from .terms import descend, root


@dataclass(frozen=True, repr=False)
class Adagrad(Rule, id=5):
    """Steps that shrink with each weight's history of gradients, which suits rare features.

        v = v + g*g
        p = p - lr * g / sqrt(v + eps)

    Args:
        lr: The largest step that a weight takes.
        lr_decay: Divides the lr by `1 + (t-1) * lr_decay`.
        weight_decay: Added to the gradient, unless `decay="decoupled"`.
        initial_accumulator_value: Where `v` starts.
        eps: Keeps the denominator from zero.
        eps_in_root: If false, the denominator is `sqrt(v) + eps`.

    Duchi et al., "Adaptive Subgradient Methods for Online Learning and Stochastic Optimization",
    JMLR 12, 2011.
    """

    lr: float = setting(1e-2, non_negative)
    lr_decay: float = setting(0.0, non_negative, term=True)
    weight_decay: float = setting(0.0, non_negative, term=True)
    _: KW_ONLY
    initial_accumulator_value: float = setting(0.1, non_negative)
    eps: float = setting(1e-7, non_negative)
    eps_in_root: bool = setting(True, flag)

    def _update(self, p: Value, g: Value, s: Symbols, h: Symbols) -> Value:
        if self.lr_decay:
            h.lr = h.lr / (1 + (h.t - 1).cast(p.dtype) * h.lr_decay)
        s.sum = s.sum + g * g
        return descend(g / root(s.sum, h.eps, self.eps_in_root), p, h, self.decay)

    def _slots(self) -> dict[str, str | None]:
        return {"sum": "initial_accumulator_value"}
