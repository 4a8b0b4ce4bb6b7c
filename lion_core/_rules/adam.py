"""Adam and AdamW."""

from dataclasses import KW_ONLY, dataclass

from .._ir.value import Value, clamp_min
from .._rule import Symbols
from .._util.checks import flag, non_negative, one_of, setting
from .moments import Moments
from .terms import average, descend


@dataclass(frozen=True, repr=False)
class _Adam(Moments):
    _: KW_ONLY
    amsgrad: bool = setting(False, flag)

    def _update(self, p: Value, g: Value, s: Symbols, h: Symbols) -> Value:
        m = s.exp_avg = average(s.exp_avg, g, h.beta1)
        v = s.exp_avg_sq = average(s.exp_avg_sq, g * g, h.beta2)
        if self.amsgrad:
            v = s.max_exp_avg_sq = clamp_min(v, s.max_exp_avg_sq)
        return descend(self._direction(m, v, h), p, h, self.decay)

    def _slots(self) -> dict[str, str | None]:
        return super()._slots() | ({"max_exp_avg_sq": None} if self.amsgrad else {})


@dataclass(frozen=True, repr=False)
class Adam(_Adam, id=6):
    """Adaptive moments, with torch.optim's formula and defaults. For weight decay, prefer AdamW.

        m = b1*m + (1-b1)*g
        v = b2*v + (1-b2)*g*g
        p = p - lr * (m/(1-b1**t)) / (sqrt(v/(1-b2**t)) + eps)

    Args:
        lr: About the largest step that a weight takes.
        betas: `b1` and `b2`.
        eps: See also `eps_in_root`, `eps_root` and `bias_correction`.
        weight_decay: Added to the gradient, unless `decay="decoupled"`.
        amsgrad: Divide by the largest `v` so far.

    Kingma and Ba, "Adam: A Method for Stochastic Optimization", arXiv:1412.6980.
    """


@dataclass(frozen=True, repr=False)
class AdamW(_Adam, id=7):
    """Adam with decoupled weight decay, 0.01 by default. It takes Adam's arguments.

        p = p - lr * (adam_direction + weight_decay*p)

    Loshchilov and Hutter, "Decoupled Weight Decay Regularization", arXiv:1711.05101.
    """

    weight_decay: float = setting(1e-2, non_negative, term=True)
    _: KW_ONLY
    decay: str = setting("decoupled", one_of("l2", "decoupled"))
