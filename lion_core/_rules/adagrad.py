"""Adagrad."""

from dataclasses import KW_ONLY

from .. import extend as ex
from ..extend import Dialect, Slots, Symbol
from .libraries import KERAS, TORCH
from .terms import descend, root


class Adagrad(ex.Rule, name="Adagrad"):
    """Steps that shrink with each weight's history of gradients, which suits rare features.

        v = v + g*g
        p = p - lr * g / sqrt(v + eps)

    Args:
        lr: The largest step that a weight takes.
        lr_decay: Divides the lr by `1 + (t-1) * lr_decay`.
        weight_decay: Added to the gradient, unless `decay="decoupled"`.
        initial_accumulator_value: Where `v` starts.
        eps: Keeps the denominator from zero.
        eps_in_root: If false, the denominator is `sqrt(v) + eps`.

    Duchi et al., "Adaptive Subgradient Methods for Online Learning and Stochastic Optimization",
    JMLR 12, 2011.
    """

    lr: float = 1e-2
    lr_decay: ex.Term[ex.NonNegative] = 0.0
    weight_decay: float = 0.0
    _: KW_ONLY
    decay = "l2"
    initial_accumulator_value: ex.NonNegative = 0.1
    eps: ex.NonNegative = 1e-7
    eps_in_root: bool = True

    @property
    def slots(self) -> dict[str, ex.Slot]:
        return {"sum": ex.Slot(self.initial_accumulator_value, second_moment=True)}

    def update(self, p: Symbol, g: Symbol, s: Slots) -> Symbol:
        lr = self.lr / (1 + (s.step - 1) * self.lr_decay) if self.lr_decay else self.lr
        s.sum += g * g
        return descend(self, lr, g / root(s.sum, self.eps, self.eps_in_root), p)

    dialects = {
        "torch": Dialect(
            TORCH | {"initial_accumulator_value": 0.0, "eps": 1e-10, "eps_in_root": False},
            "torch.optim.Adagrad",
            "lr lr_decay weight_decay initial_accumulator_value eps maximize",
        ),
        "optax": Dialect(
            {},
            "optax.adagrad",
            "lr initial_accumulator_value eps",
            states="ScaleByRssState",
            slots={"sum": "sum_of_squares"},
            unless={"eps": 0.0, "initial_accumulator_value": 0.0},  # It takes 0/0 for 0.
        ),
        "keras": Dialect(
            KERAS,
            "keras.optimizers.Adagrad",
            "lr initial_accumulator_value eps weight_decay",
            slots={"sum": "_accumulators"},
        ),
        "tff": Dialect(),
    }
