"""Adamax."""

from dataclasses import KW_ONLY

from .. import extend as ex
from ..extend import Dialect, Slots, Symbol
from .libraries import KERAS, TORCH
from .terms import average


class Adamax(ex.Rule, name="Adamax"):
    """Adam with the largest recent gradient as its scale, with torch.optim's formula and defaults.

        m = b1*m + (1-b1)*g
        u = max(b2*u, |g| + eps)
        p = p - lr/(1-b1**t) * m / u

    Args:
        lr: About the largest step that a weight takes.
        betas: `b1` and `b2`.
        eps: Keeps the denominator from zero.
        weight_decay: Added to the gradient, unless `decay="decoupled"`.
        eps_in_max: If false, `u = max(b2*u, |g|)` and the denominator is `u + eps`.

    Kingma and Ba, "Adam: A Method for Stochastic Optimization", arXiv:1412.6980, section 7.1.
    """

    lr: float = 2e-3
    betas: tuple[ex.DecayRate, ex.DecayRate] = (0.9, 0.999)
    eps: ex.NonNegative = 1e-8
    weight_decay: float = 0.0
    _: KW_ONLY
    decay = "l2"
    eps_in_max: bool = True

    slots = {"exp_avg": ex.Slot(), "exp_inf": ex.Slot(second_moment=True)}

    def update(self, p: Symbol, g: Symbol, s: Slots) -> Symbol:
        inside, outside = (self.eps, 0.0) if self.eps_in_max else (0.0, self.eps)
        s.exp_avg = average(s.exp_avg, g, self.betas[0])
        s.exp_inf = ex.maximum(self.betas[1] * s.exp_inf, ex.abs(g) + inside)
        return -self.lr / (1 - self.betas[0] ** s.step) * (s.exp_avg / (s.exp_inf + outside))

    dialects = {
        "torch": Dialect(TORCH, "torch.optim.Adamax", "lr betas eps weight_decay maximize"),
        "optax": Dialect(
            {},
            "optax.adamax",
            "lr betas eps",
            states="ScaleByAdamState",
            slots={"exp_avg": "mu", "exp_inf": "nu"},
            variants=[
                Dialect(
                    {"weight_decay": 1e-4, "decay": "decoupled"},
                    "optax.adamaxw",
                    "lr betas eps weight_decay",
                )
            ],
        ),
        "keras": Dialect(
            KERAS | {"eps": 1e-7, "eps_in_max": False},
            "keras.optimizers.Adamax",
            "lr betas eps weight_decay",
            slots={"exp_avg": "_m", "exp_inf": "_u"},
        ),
    }
