"""Yogi."""

from dataclasses import KW_ONLY, dataclass

from .._ir.value import Value, sign
from .._rule import Symbols
from .._util.checks import non_negative, one_of, setting
from .moments import BIAS_CORRECTIONS, Moments
from .terms import average, descend


@dataclass(frozen=True, repr=False)
class Yogi(Moments, id=4):
    """Adam with a second moment that changes additively, so that steps do not grow abruptly.

        m = b1*m + (1-b1)*g
        v = v + (1-b2) * sign(g*g - v) * g*g
        p = p - lr * sqrt(1-b2**t)/(1-b1**t) * m / (sqrt(v) + eps)

    Args:
        lr: Usually 5 to 10 times Adam's.
        betas: `b1` and `b2`.
        eps: See also `eps_in_root`, `eps_root` and `bias_correction`.
        weight_decay: Decoupled, unless `decay="l2"`.
        initial_accumulator_value: Where `v` starts.

    Zaheer et al., "Adaptive Methods for Nonconvex Optimization", NeurIPS 2018.
    """

    lr: float = setting(1e-2, non_negative)
    eps: float = setting(1e-3, non_negative)
    _: KW_ONLY
    decay: str = setting("decoupled", one_of("l2", "decoupled"))
    bias_correction: str = setting("lr", BIAS_CORRECTIONS)
    initial_accumulator_value: float = setting(1e-6, non_negative)

    def _update(self, p: Value, g: Value, s: Symbols, h: Symbols) -> Value:
        s.exp_avg = average(s.exp_avg, g, h.beta1)
        s.exp_avg_sq = s.exp_avg_sq + (1 - h.beta2) * sign(g * g - s.exp_avg_sq) * (g * g)
        return descend(self._direction(s.exp_avg, s.exp_avg_sq, h), p, h, self.decay)

    def _slots(self) -> dict[str, str | None]:
        return {"exp_avg": None, "exp_avg_sq": "initial_accumulator_value"}
