"""AdEMAMix."""

from dataclasses import KW_ONLY

from .. import extend as ex
from ..extend import Dialect, Slots, Symbol
from .libraries import TORCH
from .terms import average


class AdEMAMix(ex.Rule, name="AdEMAMix"):
    """AdamW with a second, far slower momentum, with its authors' formula and defaults.

    It pays in long runs. Warm up `alpha` and `b3`, as the authors do over the whole run.

        m = b1*m + (1-b1)*g
        n = b3*n + (1-b3)*g
        v = b2*v + (1-b2)*g*g
        p = p - lr * ((m/(1-b1**t) + alpha*n) / (sqrt(v/(1-b2**t)) + eps) + weight_decay*p)

    Args:
        lr: As AdamW's.
        betas: `b1`, `b2` and `b3`.
        alpha: The weight of the slow momentum.
        beta3_warmup: The steps in which `b3` rises from `b1`, with a half-life that grows evenly.
        alpha_warmup: The steps in which `alpha` rises evenly from 0.
        eps: Keeps the denominator from zero.
        weight_decay: Decoupled, unless `decay="l2"`.
        eps_root: A second epsilon, inside the root, as in optax.

    Pagliardini et al., "The AdEMAMix Optimizer: Better, Faster, Older", arXiv:2409.03137.
    """

    lr: float = 1e-3
    betas: tuple[ex.DecayRate, ex.DecayRate, ex.DecayRate] = (0.9, 0.999, 0.9999)
    alpha: ex.NonNegative = 2.0
    beta3_warmup: ex.Term[ex.NonNegative | None] = None
    alpha_warmup: ex.Term[ex.NonNegative | None] = None
    eps: ex.NonNegative = 1e-8
    weight_decay: float = 0.0
    _: KW_ONLY
    eps_root: ex.Term[ex.NonNegative] = 0.0

    slots = {
        "exp_avg": ex.Slot(),
        "exp_avg_slow": ex.Slot(),
        "exp_avg_sq": ex.Slot(second_moment=True),
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("beta3_warmup", "alpha_warmup"):  # pytorch_optimizer would divide by a 0.
            object.__setattr__(self, name, getattr(self, name) or None)

    def update(self, p: Symbol, g: Symbol, s: Slots) -> Symbol:
        (b1, b2, _), t = self.betas, s.step
        s.exp_avg = average(s.exp_avg, g, b1)
        s.exp_avg_slow = average(s.exp_avg_slow, g, self._beta3(t))
        s.exp_avg_sq = average(s.exp_avg_sq, g * g, b2)
        share = ex.minimum(t / self.alpha_warmup, 1) if self.alpha_warmup else 1
        mixed = s.exp_avg * (1 / (1 - b1**t)) + share * self.alpha * s.exp_avg_slow
        scale = ex.sqrt(s.exp_avg_sq * (1 / (1 - b2**t)) + self.eps_root) + self.eps
        return -self.lr * (mixed / scale)

    def _beta3(self, t: Symbol) -> Symbol | float:
        """A half-life is in proportion to `-1 / log(beta)`."""
        first, _, last = self.betas
        if not self.beta3_warmup:
            return last
        share = t / self.beta3_warmup
        half_life = (1 - share) / -ex.log(first) + share / -ex.log(last)
        return ex.where(share < 1, ex.exp(-1 / half_life), last)

    dialects = {
        "pytorch_optimizer": Dialect(
            TORCH | {"alpha": 5.0, "decay": "l2"},
            "pytorch_optimizer.AdEMAMix",
            "lr betas weight_decay alpha alpha_warmup beta3_warmup eps",
            names=dict.fromkeys(("alpha_warmup", "beta3_warmup"), "t_alpha_beta3"),
            options={("decay", "decoupled"): {"weight_decouple": True}},
            counts="group",
        ),
        "optax": Dialect(
            {"alpha": 5.0},
            "optax.contrib.ademamix",
            "lr betas alpha eps eps_root mu_dtype weight_decay",
            states="ScaleByAdemamixState",
            slots={"exp_avg": "m1", "exp_avg_slow": "m2", "exp_avg_sq": "nu"},
        ),
    }
