"""What Adam and its relatives share: two moments, and the direction that they give."""

from dataclasses import KW_ONLY
from typing import Literal

from .. import extend as ex
from ..extend import Symbol
from .terms import root


class Moments(ex.Rule):
    """The settings of a rule with a first moment `m` and a second moment `v`.

    Args:
        betas: `b1` and `b2`, the decay rates of `m` and `v`.
        eps: Keeps the denominator from zero.
        eps_in_root: Use `sqrt(v + eps)`, not `sqrt(v) + eps`.
        eps_root: A second epsilon, always inside the root, as in optax.
        bias_correction: With `k = 1 - b**t`, "moments" uses `m/k1` and `v/k2`; "lr" multiplies the
            direction by `sqrt(k2)/k1`, so that eps meets the raw `v`; "none" does neither.
    """

    betas: tuple[ex.DecayRate, ex.DecayRate] = (0.9, 0.999)
    eps: ex.NonNegative = 1e-8
    weight_decay: float = 0.0
    _: KW_ONLY
    decay = "l2"
    eps_in_root: bool = False
    eps_root: ex.Term[ex.NonNegative] = 0.0
    bias_correction: Literal["moments", "lr", "none"] = "moments"

    @property
    def slots(self) -> dict[str, ex.Slot]:
        return {"exp_avg": ex.Slot(), "exp_avg_sq": ex.Slot(second_moment=True)}

    def _direction(self, m: Symbol, v: Symbol, step: Symbol, raw_v: bool = False) -> Symbol:
        k1, k2 = (1 - beta**step for beta in self.betas)
        if raw_v and self.bias_correction != "none":
            m = m * (1 / k1)
        elif self.bias_correction == "moments":
            m, v = m * (1 / k1), v * (1 / k2)
        elif self.bias_correction == "lr":
            m = m * (ex.sqrt(k2) / k1)
        return m / root(v + self.eps_root, self.eps, self.eps_in_root)
