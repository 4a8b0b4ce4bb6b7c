"""LAMB."""

from dataclasses import KW_ONLY, replace
from typing import Literal, Self

from .. import extend as ex
from ..extend import Dialect, Slots, Symbol
from .libraries import KERAS, KERAS_MOMENTS, OPTAX_MOMENTS, TIMM_DECOUPLED
from .moments import Moments
from .terms import average, decayed


class Lamb(Moments, name="Lamb"):
    """Adam whose step is scaled to each tensor's own norm, for very large batches.

        d = adam_direction + weight_decay*p
        p = p - lr * norm(p)/norm(d) * d        # The ratio is 1 if either norm is 0.

    Args:
        lr: The fraction of its norm by which a tensor moves.
        betas: Adam's `b1` and `b2`.
        eps: See also `eps_in_root`, `eps_root` and `bias_correction`.
        weight_decay: Part of `d`, unless `decay` says otherwise.
        decay: "in_ratio" as above; "decoupled" shrinks `p` first, outside the ratio, and so
            does "cautious"; or "l2".
        trust_ratio: Which tensors get the ratio: "always"; "unless_no_decay" for all but those
            that `no_decay` matches; "if_decayed" for those whose weight decay is not 0; "never".
        trust_clip: Limit the ratio to 1.
        ratio_guard: The ratio is 1 if "either" norm is 0, or only if "both" are. With "both", a
            tensor of zeros never trains.

    You et al., "Large Batch Optimization for Deep Learning", arXiv:1904.00962.
    """

    eps = 1e-6
    _: KW_ONLY
    decay: Literal["l2", "decoupled", "cautious", "in_ratio"] = "in_ratio"
    trust_ratio: Literal["always", "unless_no_decay", "if_decayed", "never"] = "unless_no_decay"
    trust_clip: bool = False
    ratio_guard: Literal["either", "both"] = "either"

    def update(self, p: Symbol, g: Symbol, s: Slots) -> Symbol:
        s.exp_avg = average(s.exp_avg, g, self.betas[0])
        s.exp_avg_sq = average(s.exp_avg_sq, g * g, self.betas[1])
        d = self._direction(s.exp_avg, s.exp_avg_sq, s.step)
        if self.decay == "in_ratio":
            d = decayed(self, d, self.weight_decay * p)
        if self.decay != "decoupled":
            return -(self.lr * self._ratio(p, d) * d)
        shrink = -(self.lr * self.weight_decay) * p
        return decayed(self, -(self.lr * self._ratio(decayed(self, p, shrink), d) * d), shrink)

    def _ratio(self, p: Symbol, d: Symbol) -> Symbol | float:
        if self.trust_ratio == "never":
            return 1
        p_norm, d_norm = ex.norm(p), ex.norm(d)
        ratio = ex.where(d_norm == 0, 1, p_norm / ex.where(d_norm == 0, 1, d_norm))
        if self.ratio_guard == "either":
            ratio = ex.where(p_norm == 0, 1, ratio)
        if self.trust_clip:
            ratio = ex.minimum(ratio, 1)
        if self.trust_ratio == "if_decayed":
            ratio = ex.where(self.weight_decay == 0, 1, ratio)
        return ratio

    def excluded_from_decay(self) -> Self:
        rule = super().excluded_from_decay()
        return replace(rule, trust_ratio="never") if self.trust_ratio == "unless_no_decay" else rule

    dialects = {
        "optax": Dialect(
            {"trust_ratio": "always"},
            "optax.lamb",
            "lr betas eps eps_root weight_decay",
            **OPTAX_MOMENTS,
        ),
        "keras": Dialect(
            KERAS | {"eps": 1e-7, "trust_ratio": "always"},
            "keras.optimizers.Lamb",
            "lr betas eps weight_decay",
            slots=KERAS_MOMENTS,
        ),
        "timm": Dialect(
            {"weight_decay": 0.01, "clip": {"global_norm": 1.0}, "trust_ratio": "if_decayed"},
            "timm.optim.Lamb",
            "lr betas eps weight_decay trust_clip",
            options={
                **TIMM_DECOUPLED,
                ("bias_correction", "none"): {"bias_correction": False},
                ("trust_ratio", "always"): {"always_adapt": True},
                ("trust_ratio", "unless_no_decay"): {"always_adapt": True},
            },
            counts="group",
        ),
        "flax": Dialect({"trust_ratio": "always", "ratio_guard": "both"}),
    }
