"""Lion."""

from dataclasses import KW_ONLY
from typing import Literal

from .. import extend as ex
from ..extend import Dialect, Slots, Symbol
from .libraries import KERAS, TORCH
from .terms import average, decayed


class Lion(ex.Rule, name="Lion"):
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
        cautious_decay: As `decay="cautious"`, but it also spares a weight whose step is 0.
        decay_scale: What multiplies a decoupled `weight_decay * p`: "lr"; "relative" for
            `lr / reference_lr`, which does not depend on the lr's scale; or "squared" for
            `lr**2 / reference_lr`.
        reference_lr: For those two. By default the `lr` that the rule is built with.

    Chen et al., "Symbolic Discovery of Optimization Algorithms", arXiv:2302.06675. `caution` is
    from Liang et al., "Cautious Optimizers", arXiv:2411.16085.
    """

    lr: float = 1e-4
    betas: tuple[ex.Fraction, ex.Fraction] = (0.9, 0.99)
    weight_decay: float = 0.0
    _: KW_ONLY
    caution: bool = False
    caution_factor: ex.Fraction = 0.0
    caution_floor: ex.Positive = 1e-3
    cautious_decay: bool = False
    decay_scale: Literal["lr", "relative", "squared"] = "lr"
    reference_lr: ex.Positive | None = None

    slots = {"exp_avg": ex.Slot()}

    def update(self, p: Symbol, g: Symbol, s: Slots) -> Symbol:
        direction = ex.sign(average(s.exp_avg, g, self.betas[0]))
        s.exp_avg = average(s.exp_avg, g, self.betas[1])
        if self.caution:
            direction = self._cautious(direction, g)
        if self.decay == "decoupled":
            direction = decayed(self, direction, self._decay_term(direction, p))
        return -self.lr * direction

    def _cautious(self, direction: Symbol, g: Symbol) -> Symbol:
        """Liang et al., "Cautious Optimizers", arXiv:2411.16085."""
        agrees = direction * g > 0
        kept = ex.mean(agrees)
        scale = 1 / ex.maximum(kept + self.caution_factor * (1 - kept), self.caution_floor)
        return direction * ex.where(agrees, scale, self.caution_factor * scale)

    def _decay_term(self, direction: Symbol, p: Symbol) -> Symbol:
        rate = self.weight_decay
        if self.decay_scale != "lr" and self.reference_lr is not None:
            rate = rate / self.reference_lr
        if self.decay_scale == "squared":
            rate = rate * self.lr
        return ex.where(direction * p > 0, rate * p, 0) if self.cautious_decay else rate * p

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.decay == "l2" and (self.cautious_decay or self.decay_scale != "lr"):
            raise ValueError('cautious_decay and decay_scale need decay="decoupled"')
        if self.decay_scale != "lr" and self.reference_lr is None:
            if not self.lr:
                raise ValueError(
                    "with a decay_scale and no reference_lr, lr must be greater than 0"
                )
            object.__setattr__(self, "reference_lr", self.lr)
            super().__post_init__()

    dialects = {
        "lion-pytorch": Dialect(
            TORCH | {"caution_floor": 1e-5},
            "lion_pytorch.Lion",
            "lr betas weight_decay",
            names={"caution_factor": "cautious_factor", "cautious_decay": "cautious_wd"},
            options={("decay_scale", "relative"): {"decoupled_weight_decay": True}},
            counts=None,
        ),
        "timm": Dialect(
            TORCH,
            "timm.optim.Lion",
            "lr betas weight_decay caution maximize",
            options={("decay_scale", "squared"): {"corrected_weight_decay": True}},
            counts=None,
        ),
        "optax": Dialect(
            {"weight_decay": 1e-3},
            "optax.lion",
            "lr betas mu_dtype weight_decay",
            states="ScaleByLionState",
            slots={"exp_avg": "mu"},
        ),
        "keras": Dialect(
            KERAS, "keras.optimizers.Lion", "lr betas weight_decay", slots={"exp_avg": "_momentums"}
        ),
    }
