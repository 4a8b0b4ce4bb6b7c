"""Schedule-Free AdamW."""

from dataclasses import KW_ONLY
from typing import Literal

from .. import extend as ex
from ..extend import Dialect, Slots, Symbol
from .libraries import TORCH
from .terms import average, decayed


class ScheduleFreeAdamW(ex.Rule, name="ScheduleFreeAdamW"):
    """AdamW with an average in place of a schedule, so that a run may stop at any step.

        v = b2*v + (1-b2)*g*g
        z = z - lr * (g / (sqrt(v/(1-b2**t)) + eps) + weight_decay*p)
        x = (1-c)*x + c*z
        p = (1-b1)*z + b1*x

    It trains `p`, and `x` is what to evaluate and ship. `x` is not stored, since `p` and `z` give
    it. `c` is this step's share of the sum of `k**r * lr_max**weight_lr_power` in its `k` steps.

    Args:
        lr: Up to 10 times what AdamW takes with a schedule.
        betas: `b1`, which must be above 0, and `b2`. Long runs may want a `b1` of 0.95 or 0.98.
        eps: Keeps the denominator from zero.
        weight_decay: Decoupled, unless `decay="l2"`.
        warmup_steps: The lr rises linearly over these.
        r: Above 0, later steps weigh more in the average.
        weight_lr_power: At 0, the steps of the warm-up weigh as much as the others.
        warmup_from_zero: The warm-up starts at an lr of 0, one step behind `lr_max`, as in optax.
        weight_lr: The lr that `lr_max` follows, if it is not `lr`. With `like="optax"`, a
            `learning_rate` that is a function sets it to the next step's, as in optax.
        decayed: "p" takes the weight decay from `p` alone, and without the warm-up, as in Keras.
        interpolate: If false, `p` is `x`, as if `b1` were 1. Keras's class computes that on
            TensorFlow and torch, and so does `like="keras"`. On JAX it interpolates.

    `slot_dtype="int8"` leaves `z` as it is, since 8 bits cannot hold weights.

    Defazio et al., "The Road Less Scheduled", arXiv:2405.15682.
    """

    lr: float = 0.0025
    betas: tuple[ex.DecayRate, ex.DecayRate] = (0.9, 0.999)
    eps: ex.NonNegative = 1e-8
    weight_decay: float = 0.0
    warmup_steps: int = 0
    r: ex.Term[ex.NonNegative] = 0.0
    weight_lr_power: ex.Term[ex.NonNegative] = 2.0
    _: KW_ONLY
    warmup_from_zero: bool = False
    weight_lr: ex.NonNegative | None = None
    decayed: Literal["z", "p"] = "z"
    interpolate: bool = True

    @property
    def slots(self) -> dict[str, ex.Slot]:
        slots = {"z": ex.Slot(), "exp_avg_sq": ex.Slot(second_moment=True)}
        if self.r or self.weight_lr_power:
            slots |= dict.fromkeys(("weight_sum", "lr_max", "k"), ex.Slot(shared=True))
        return slots

    def update(self, p: Symbol, g: Symbol, s: Slots) -> Symbol:
        b1, b2, z = self._b1, self.betas[1], ex.where(s.step == 1, p, _z(p, s))
        k, c = s.step, 1 / s.step
        if self.r or self.weight_lr_power:
            k = s.k = s.k + 1  # The sum's own count: a tensor or a group may join late.
            peak = self.lr if self.weight_lr is None else self.weight_lr
            s.lr_max = ex.maximum(s.lr_max, self._warmed(peak, k))
            weight = k**self.r * s.lr_max**self.weight_lr_power
            s.weight_sum = s.weight_sum + weight
            c = ex.where(s.weight_sum == 0, 0, weight / s.weight_sum)
        lr = self._warmed(self.lr, k - int(self.warmup_from_zero))

        s.exp_avg_sq = average(s.exp_avg_sq, g * g, b2)
        direction = g / (ex.sqrt(s.exp_avg_sq * (1 / (1 - b2**s.step))) + self.eps)
        pull = c * (z - p - s.carry)
        if self.decay == "decoupled" and self.decayed == "z":
            direction = decayed(self, direction, self.weight_decay * p)
        elif self.decay == "decoupled":
            pull = decayed(self, pull, (c - 1) * self.lr * self.weight_decay * p)
        s.z = z - lr * direction
        return pull + lr * (b1 * (1 - c) - 1) * direction

    def evaluate(self, p: Symbol, s: Slots) -> Symbol:
        return p + (1 - self._b1) / self._b1 * (p - _z(p, s))

    def invert_evaluate(self, p: Symbol, s: Slots) -> Symbol:
        return p + (1 - self._b1) * (_z(p, s) - p)

    @property
    def _b1(self) -> float:
        return self.betas[0] if self.interpolate else 1.0

    def _warmed(self, lr: Symbol | float, step: Symbol) -> Symbol | float:
        return lr * ex.minimum(step / self.warmup_steps, 1) if self.warmup_steps else lr

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.betas[0]:
            raise ValueError("betas[0] must be above 0, or the weights hold nothing of the average")
        if self.slot_dtype == "int8":
            object.__setattr__(self, "slot_dtype", (("exp_avg_sq", "int8"),))
        elif isinstance(self.slot_dtype, tuple) and ("z", "int8") in self.slot_dtype:
            raise ValueError('z holds weights, which 8 bits cannot: give it "bfloat16"')

    dialects = {
        "schedulefree": Dialect(
            TORCH,
            "schedulefree.AdamWScheduleFree",
            "lr betas eps weight_decay warmup_steps r weight_lr_power",
            counts="group",
        ),
        "optax": Dialect(
            {"warmup_from_zero": True},
            "optax.contrib.schedule_free_adamw",
            "lr warmup_steps betas eps weight_decay * weight_lr_power state_dtype",
            states="ScheduleFreeState ScaleByRmsWithCountState",
            slots={
                "z": "z",
                "exp_avg_sq": "nu",
                "weight_sum": "weight_sum",
                "lr_max": "max_lr",
                "k": "count",
            },
        ),
        "keras": Dialect(
            {"weight_lr_power": 0.0, "decayed": "p", "interpolate": False},
            "keras.optimizers.ScheduleFreeAdamW",
            "lr betas eps warmup_steps weight_decay",
            slots={"z": "_momentums", "exp_avg_sq": "_velocities"},
        ),
    }


def _z(p: Symbol, s: Slots) -> Symbol:
    """It starts at the weight, however late the first gradient. Until then both slots are 0."""
    return ex.where(s.exp_avg_sq == 0, ex.where(s.z == 0, p, s.z), s.z)
