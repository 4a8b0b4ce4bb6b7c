"""Yogi."""

from dataclasses import KW_ONLY

from .. import extend as ex
from ..extend import Dialect, Slots, Symbol
from .libraries import OPTAX_MOMENTS
from .moments import Moments
from .terms import average, descend


class Yogi(Moments, name="Yogi"):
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

    lr: float = 1e-2
    eps: float = 1e-3
    _: KW_ONLY
    decay = "decoupled"
    bias_correction = "lr"
    initial_accumulator_value: ex.NonNegative = 1e-6

    @property
    def slots(self) -> dict[str, ex.Slot]:
        return {
            "exp_avg": ex.Slot(),
            "exp_avg_sq": ex.Slot(self.initial_accumulator_value, second_moment=True),
        }

    def update(self, p: Symbol, g: Symbol, s: Slots) -> Symbol:
        m, v = average(s.exp_avg, g, self.betas[0]), s.exp_avg_sq
        v = v + (1 - self.betas[1]) * ex.sign(g * g - v) * (g * g)
        s.exp_avg, s.exp_avg_sq = m, v
        return descend(self, self.lr, self._direction(m, v, s.step), p)

    dialects = {
        "optax": Dialect(
            {"bias_correction": "moments"}, "optax.yogi", "lr betas eps", **OPTAX_MOMENTS
        ),
        "tff": Dialect(),
    }
