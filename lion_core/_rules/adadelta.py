"""Adadelta."""

from .. import extend as ex
from ..extend import Dialect, Slots, Symbol
from .libraries import KERAS, TORCH
from .terms import average


class Adadelta(ex.Rule, name="Adadelta"):
    """Steps that take their size from the recent steps, with torch.optim's formula and defaults.

        v = rho*v + (1-rho)*g*g
        d = sqrt(u + eps) / sqrt(v + eps) * g
        u = rho*u + (1-rho)*d*d
        p = p - lr*d

    Args:
        lr: The paper has none, which is 1.
        rho: The decay rate of `v` and `u`.
        eps: Its root is the size of the first steps, so it matters far more than Adam's.
        weight_decay: Added to the gradient, unless `decay="decoupled"`.

    Zeiler, "ADADELTA: An Adaptive Learning Rate Method", arXiv:1212.5701.
    """

    lr: float = 1.0
    rho: ex.Fraction = 0.9
    eps: ex.NonNegative = 1e-6
    weight_decay: float = 0.0
    decay = "l2"

    slots = {"square_avg": ex.Slot(second_moment=True), "acc_delta": ex.Slot(second_moment=True)}

    def update(self, p: Symbol, g: Symbol, s: Slots) -> Symbol:
        s.square_avg = average(s.square_avg, g * g, self.rho)
        d = ex.sqrt(s.acc_delta + self.eps) / ex.sqrt(s.square_avg + self.eps) * g
        s.acc_delta = average(s.acc_delta, d * d, self.rho)
        return -self.lr * d

    dialects = {
        "torch": Dialect(TORCH, "torch.optim.Adadelta", "lr rho eps weight_decay maximize"),
        "optax": Dialect(
            {},
            "optax.adadelta",
            "lr rho eps weight_decay",
            states="ScaleByAdaDeltaState",
            slots={"square_avg": "e_g", "acc_delta": "e_x"},
        ),
        "keras": Dialect(
            KERAS | {"rho": 0.95, "eps": 1e-7},
            "keras.optimizers.Adadelta",
            "lr rho eps weight_decay",
            slots={"square_avg": "_accumulated_grads", "acc_delta": "_accumulated_delta_vars"},
        ),
    }
