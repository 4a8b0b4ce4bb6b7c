"""Lion."""

from dataclasses import KW_ONLY, dataclass

from .._ir.reductions import share
from .._ir.value import Value, clamp_min, sign, where
from .._rule import Rule, Symbols
from .._util.checks import (
    flag,
    fraction,
    non_negative,
    one_of,
    optional,
    positive,
    setting,
    several,
)
from .terms import average, decayed


@dataclass(frozen=True, repr=False)
class Lion(Rule, id=1):
    """Evolved sign momentum: every weight moves by the same amount, and there is one slot.

    It wants an lr 3 to 10 times smaller than AdamW's, and a weight decay as much larger.

        c = b1*m + (1-b1)*g
        p = p - lr * (sign(c) + weight_decay*p)
        m = b2*m + (1-b2)*g

    Args:
        lr: The size of each step.
        betas: `b1` and `b2`.
        weight_decay: Decoupled, unless `decay="l2"`.
        caution: Keep only the steps that agree with the gradient, scaled up to the same mean size.
        caution_factor: With `caution`, the weight of a step that disagrees.
        caution_floor: With `caution`, the least mean weight that steps are divided by.
        cautious_decay: Decay only the weights that the step also moves towards zero.
        decay_scale: What multiplies a decoupled `weight_decay * p`: "lr"; "relative" for
            `lr / reference_lr`, which does not depend on the lr's scale; or "squared" for
            `lr**2 / reference_lr`.
        reference_lr: For those two. By default the `lr` that the rule is built with.

    Chen et al., "Symbolic Discovery of Optimization Algorithms", arXiv:2302.06675.
    """

    lr: float = setting(1e-4, non_negative)
    betas: tuple[float, float] = setting((0.9, 0.99), several(fraction, 2))
    weight_decay: float = setting(0.0, non_negative, term=True)
    _: KW_ONLY
    decay: str = setting("decoupled", one_of("l2", "decoupled"))
    caution: bool = setting(False, flag)
    caution_factor: float = setting(0.0, fraction)
    caution_floor: float = setting(1e-3, positive)
    cautious_decay: bool = setting(False, flag)
    decay_scale: str = setting("lr", one_of("lr", "relative", "squared"))
    reference_lr: float | None = setting(None, optional(positive))

    def _update(self, p: Value, g: Value, s: Symbols, h: Symbols) -> Value:
        direction = sign(average(s.exp_avg, g, h.beta1))
        s.exp_avg = average(s.exp_avg, g, h.beta2)
        if self.caution:
            direction = _cautious(direction, g, h)
        if self.decay == "decoupled":
            direction = decayed(direction, self._decay_term(direction, p, h), h)
        return -h.lr * direction

    def _decay_term(self, direction: Value, p: Value, h: Symbols) -> Value:
        rate = h.weight_decay
        if self.decay_scale != "lr":
            rate = rate / h.reference_lr
        if self.decay_scale == "squared":
            rate = rate * h.lr
        return where(direction * p > 0, rate * p, 0) if self.cautious_decay else rate * p

    def _slots(self) -> dict[str, str | None]:
        return {"exp_avg": None}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.decay == "l2" and (self.cautious_decay or self.decay_scale != "lr"):
            raise ValueError('cautious_decay and decay_scale need decay="decoupled"')
        if self.decay_scale != "lr" and self.reference_lr is None:
            name = f"with decay_scale={self.decay_scale!r} and no reference_lr, lr"
            object.__setattr__(self, "reference_lr", positive(name, self.lr))


def _cautious(direction: Value, g: Value, h: Symbols) -> Value:
    """Liang et al., "Cautious Optimizers", arXiv:2411.16085."""
    agrees = direction * g > 0
    kept = share(agrees, g.dtype)
    scale = 1 / clamp_min(kept + h.caution_factor * (1 - kept), h.caution_floor)
    return direction * where(agrees, scale, h.caution_factor * scale)
