"""Stochastic gradient descent."""

from dataclasses import KW_ONLY, dataclass

from .._ir.value import Value, where
from .._rule import Rule, Symbols
from .._util.checks import flag, fraction, non_negative, setting
from .terms import descend, descend_scaled


@dataclass(frozen=True, repr=False)
class SGD(Rule, id=3):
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

    lr: float = setting(1e-2, non_negative)
    momentum: float = setting(0.0, fraction, term=True)
    dampening: float = setting(0.0, fraction, term=True)
    weight_decay: float = setting(0.0, non_negative, term=True)
    _: KW_ONLY
    nesterov: bool = setting(False, flag)
    lr_in_buffer: bool = setting(False, flag)

    def _update(self, p: Value, g: Value, s: Symbols, h: Symbols) -> Value:
        d = h.lr * g if self.lr_in_buffer else g
        if self.momentum:
            entering = d * where(h.t == 1, 1, 1 - h.dampening) if self.dampening else d
            b = s.momentum_buffer = h.momentum * s.momentum_buffer + entering
            d = d + h.momentum * b if self.nesterov else b
        return (descend_scaled if self.lr_in_buffer else descend)(d, p, h, self.decay)

    def _slots(self) -> dict[str, str | None]:
        return {"momentum_buffer": None} if self.momentum else {}
