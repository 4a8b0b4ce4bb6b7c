"""Stochastic gradient descent."""

from dataclasses import KW_ONLY

from .. import extend as ex
from ..extend import Dialect, Slots, Symbol
from .libraries import KERAS, TORCH
from .terms import descend


class SGD(ex.Rule, name="SGD"):
    """Gradient descent: plain, with momentum, or with Nesterov's momentum.

        b = momentum*b + g
        p = p - lr*b                            # With nesterov: lr * (g + momentum*b)

    Args:
        lr: Multiplies the gradient.
        momentum: At 0 there is no slot.
        dampening: From the second step on, the buffer takes in `(1 - dampening) * g`.
        weight_decay: Added to the gradient, unless `decay="decoupled"`.
        nesterov: Look one step of momentum ahead.
        lr_in_buffer: The lr scales what enters the buffer, not what leaves it. The two differ
            once the lr changes.

    Sutskever et al., "On the importance of initialization and momentum in deep learning",
    ICML 2013.
    """

    lr: float = 1e-2
    momentum: ex.Term[ex.Fraction] = 0.0
    dampening: ex.Term[ex.Fraction] = 0.0
    weight_decay: float = 0.0
    _: KW_ONLY
    decay = "l2"
    nesterov: bool = False
    lr_in_buffer: bool = False

    @property
    def slots(self) -> dict[str, ex.Slot]:
        return {"momentum_buffer": ex.Slot()} if self.momentum else {}

    def update(self, p: Symbol, g: Symbol, s: Slots) -> Symbol:
        d = self.lr * g if self.lr_in_buffer else g
        if self.momentum:
            entering = d * ex.where(s.step == 1, 1, 1 - self.dampening) if self.dampening else d
            b = s.momentum_buffer = self.momentum * s.momentum_buffer + entering
            d = d + self.momentum * b if self.nesterov else b
        return -d if self.lr_in_buffer else descend(self, self.lr, d, p)

    dialects = {
        "torch": Dialect(
            TORCH | {"lr": 1e-3},
            "torch.optim.SGD",
            "lr momentum dampening weight_decay nesterov maximize",
            counts=None,
        ),
        "optax": Dialect(
            {},
            "optax.sgd",
            "lr momentum nesterov accumulator_dtype",
            states="TraceState",
            slots={"momentum_buffer": "trace"},
        ),
        "keras": Dialect(
            KERAS | {"lr": 1e-2, "lr_in_buffer": True},
            "keras.optimizers.SGD",
            "lr momentum nesterov weight_decay",
            slots={"momentum_buffer": "-momentums"},
        ),
        "tff": Dialect(),
    }
