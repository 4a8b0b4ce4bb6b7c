"""NAdam."""

from dataclasses import KW_ONLY
from typing import Literal

from .. import extend as ex
from ..extend import Dialect, Slots, Symbol
from .libraries import KERAS, KERAS_MOMENTS, OPTAX_MOMENTS, TORCH, TORCH_DECOUPLED
from .terms import average, looking_ahead


class NAdam(ex.Rule, name="NAdam"):
    """Adam with Nesterov's momentum, with torch.optim's formula and defaults.

        m = b1*m + (1-b1)*g
        v = b2*v + (1-b2)*g*g
        n = mu(t+1) * m/(1-M(t+1)) + (1-mu(t)) * g/(1-M(t))     # M(t) = mu(1) * ... * mu(t)
        p = p - lr * n / (sqrt(v/(1-b2**t)) + eps)

    Args:
        lr: About the largest step that a weight takes.
        betas: `b1` and `b2`.
        eps: Keeps the denominator from zero.
        weight_decay: Added to the gradient, unless `decay="decoupled"`.
        momentum_decay: How fast the momentum rises.
        momentum_schedule: "rising" has `mu(t) = b1 * (1 - 0.96**(t*momentum_decay) / 2)`, and keeps
            `M` in a scalar slot. "constant" has `mu(t) = b1`.
        eps_root: A second epsilon, inside the root, as in optax.

    Dozat, "Incorporating Nesterov Momentum into Adam", ICLR 2016 workshop.
    """

    lr: float = 2e-3
    betas: tuple[ex.DecayRate, ex.DecayRate] = (0.9, 0.999)
    eps: ex.NonNegative = 1e-8
    weight_decay: float = 0.0
    momentum_decay: ex.NonNegative = 4e-3
    _: KW_ONLY
    decay = "l2"
    momentum_schedule: Literal["rising", "constant"] = "rising"
    eps_root: ex.Term[ex.NonNegative] = 0.0

    @property
    def slots(self) -> dict[str, ex.Slot]:
        slots = {"exp_avg": ex.Slot(), "exp_avg_sq": ex.Slot(second_moment=True)}
        if self.momentum_schedule == "rising":
            slots["mu_product"] = ex.Slot(1.0, axes=())
        return slots

    def update(self, p: Symbol, g: Symbol, s: Slots) -> Symbol:
        (b1, b2), t = self.betas, s.step
        s.exp_avg = average(s.exp_avg, g, b1)
        s.exp_avg_sq = average(s.exp_avg_sq, g * g, b2)
        if self.momentum_schedule == "rising":
            mu, mu_next = (b1 * (1 - 0.96 ** (i * self.momentum_decay) / 2) for i in (t, t + 1))
            s.mu_product *= mu
            of_m, of_g = mu_next / (1 - s.mu_product * mu_next), (1 - mu) / (1 - s.mu_product)
            n = of_m * s.exp_avg + of_g * g
        else:
            n = looking_ahead(s.exp_avg, g, b1, t)
        scale = ex.sqrt(s.exp_avg_sq * (1 / (1 - b2**t)) + self.eps_root) + self.eps
        return -self.lr * (n / scale)

    dialects = {
        "torch": Dialect(
            TORCH,
            "torch.optim.NAdam",
            "lr betas eps weight_decay momentum_decay maximize",
            options=TORCH_DECOUPLED,
        ),
        "optax": Dialect(
            {"momentum_schedule": "constant"},
            "optax.nadam",
            "lr betas eps eps_root mu_dtype",
            **OPTAX_MOMENTS,
            variants=[
                Dialect(
                    {"weight_decay": 1e-4, "decay": "decoupled"},
                    "optax.nadamw",
                    "lr betas eps eps_root mu_dtype weight_decay",
                )
            ],
        ),
        "keras": Dialect(
            KERAS | {"eps": 1e-7, "momentum_decay": 1.0},
            "keras.optimizers.Nadam",
            "lr betas eps weight_decay",
            slots=KERAS_MOMENTS | {"mu_product": "_u_product"},
        ),
    }
