"""RMSprop."""

from dataclasses import KW_ONLY, dataclass

from .._ir.value import Value
from .._rule import Rule, Symbols
from .._util.checks import decay_rate, flag, fraction, non_negative, setting
from .terms import average, descend, descend_scaled, root


@dataclass(frozen=True, repr=False)
class RMSprop(Rule, id=8):
    """Gradients divided by their recent size, with torch.optim's formula and defaults.

        v = alpha*v + (1-alpha)*g*g
        p = p - lr * g / (sqrt(v) + eps)

    Args:
        lr: About the size of a step.
        alpha: The decay rate of `v`.
        eps: Keeps the denominator from zero.
        weight_decay: Added to the gradient, unless `decay="decoupled"`.
        momentum: Sum the directions in a buffer, as SGD does.
        centered: Divide by the gradient's deviation from its running mean.
        eps_in_root: Use `sqrt(v + eps)`.
        initial_accumulator_value: Where `v` starts.
        lr_in_buffer: The lr scales what enters the momentum buffer, not what leaves it.

    Tieleman and Hinton, "Neural Networks for Machine Learning", lecture 6.5, 2012.
    """

    lr: float = setting(1e-2, non_negative)
    alpha: float = setting(0.99, decay_rate)
    eps: float = setting(1e-8, non_negative)
    weight_decay: float = setting(0.0, non_negative, term=True)
    _: KW_ONLY
    momentum: float = setting(0.0, fraction, term=True)
    centered: bool = setting(False, flag)
    eps_in_root: bool = setting(False, flag)
    initial_accumulator_value: float = setting(0.0, non_negative)
    lr_in_buffer: bool = setting(False, flag)

    def _update(self, p: Value, g: Value, s: Symbols, h: Symbols) -> Value:
        v = s.square_avg = average(s.square_avg, g * g, h.alpha)
        if self.centered:
            s.grad_avg = average(s.grad_avg, g, h.alpha)
            v = v - s.grad_avg * s.grad_avg
        d = g / root(v, h.eps, self.eps_in_root)
        if self.lr_in_buffer:
            d = h.lr * d
        if self.momentum:
            d = s.momentum_buffer = h.momentum * s.momentum_buffer + d
        return (descend_scaled if self.lr_in_buffer else descend)(d, p, h, self.decay)

    def _slots(self) -> dict[str, str | None]:
        slots: dict[str, str | None] = {"square_avg": "initial_accumulator_value"}
        if self.momentum:
            slots["momentum_buffer"] = None
        if self.centered:
            slots["grad_avg"] = None
        return slots
