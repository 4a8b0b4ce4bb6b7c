"""LAMB."""

from dataclasses import KW_ONLY, dataclass
from typing import Self

from .._ir.reductions import norm
from .._ir.value import Value, clamp_max, where
from .._rule import Symbols
from .._util.checks import flag, non_negative, one_of, setting
from .moments import Moments
from .terms import average, decayed, descend_scaled


@dataclass(frozen=True, repr=False)
class Lamb(Moments, id=2):
    """Adam whose step is scaled to each tensor's own norm, for very large batches.

        d = adam_direction + weight_decay*p
        p = p - lr * norm(p)/norm(d) * d        # The ratio is 1 if either norm is 0.

    Args:
        lr: The fraction of its norm by which a tensor moves.
        betas: Adam's `b1` and `b2`.
        eps: See also `eps_in_root`, `eps_root` and `bias_correction`.
        weight_decay: Part of `d`, unless `decay` says otherwise.
        decay: "in_ratio" as above; "decoupled" shrinks `p` first, outside the ratio; or "l2".
        trust_ratio: Which tensors get the ratio: "always"; "unless_no_decay" for all but those
            that `no_decay` matches; "if_decayed" for those whose weight decay is not 0; "never".
        trust_clip: Limit the ratio to 1.
        ratio_guard: The ratio is 1 if "either" norm is 0, or only if "both" are. With "both", a
            tensor of zeros never trains.

    You et al., "Large Batch Optimization for Deep Learning", arXiv:1904.00962.
    """

    eps: float = setting(1e-6, non_negative)
    _: KW_ONLY
    decay: str = setting("in_ratio", one_of("l2", "decoupled", "in_ratio"))
    trust_ratio: str = setting(
        "unless_no_decay", one_of("always", "unless_no_decay", "if_decayed", "never")
    )
    trust_clip: bool = setting(False, flag)
    ratio_guard: str = setting("either", one_of("either", "both"))

    def _update(self, p: Value, g: Value, s: Symbols, h: Symbols) -> Value:
        s.exp_avg = average(s.exp_avg, g, h.beta1)
        s.exp_avg_sq = average(s.exp_avg_sq, g * g, h.beta2)
        d, weights = self._direction(s.exp_avg, s.exp_avg_sq, h), p
        if self.decay == "in_ratio":
            d = decayed(d, h.weight_decay * p, h)
        elif self.decay == "decoupled":
            weights = decayed(p, -(h.lr * h.weight_decay) * p, h)
        step_size = h.lr * self._ratio(norm(weights), norm(d), h)
        return descend_scaled(step_size * d, p, h, self.decay)

    def _ratio(self, p_norm: Value, d_norm: Value, h: Symbols) -> Value:
        if self.trust_ratio == "never":
            return p_norm.like(1)
        ratio = where(d_norm == 0, 1, p_norm / where(d_norm == 0, 1, d_norm))
        if self.ratio_guard == "either":
            ratio = where(p_norm == 0, 1, ratio)
        if self.trust_clip:
            ratio = clamp_max(ratio, 1)
        return where(h.weight_decay == 0, 1, ratio) if self.trust_ratio == "if_decayed" else ratio

    def _excluded(self) -> Self:
        rule = super()._excluded()
        return rule._with(trust_ratio="never") if self.trust_ratio == "unless_no_decay" else rule
