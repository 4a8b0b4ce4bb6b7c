"""Adam and AdamW."""

from dataclasses import KW_ONLY
from typing import Literal

from .. import extend as ex
from ..extend import Dialect, Slots, Symbol
from .libraries import KERAS, KERAS_MOMENTS, OPTAX_MOMENTS, TORCH, TORCH_DECOUPLED
from .moments import Moments
from .terms import average, descend

_EPS_BEFORE_CORRECTION = {"bias_correction": "lr", "eps": 1e-7}
_KERAS_SLOTS = KERAS_MOMENTS | {"max_exp_avg_sq": "_velocity_hats"}
_OPTAX_AMSGRAD = Dialect(
    {"amsgrad": True, "amsgrad_correction": "before"},
    "optax.amsgrad",
    options={
        ("bias_correction", "none"): {"bias_correction_mu": False},
        ("amsgrad_correction", "none"): {"bias_correction_nu": False},
    },
    states="ScaleByAmsgradState",
    slots={"max_exp_avg_sq": "nu_max"},
)


class _Adam(Moments):
    _: KW_ONLY
    amsgrad: bool = False
    amsgrad_correction: ex.Added[Literal["after", "before", "none"]] = "after"

    @property
    def slots(self) -> dict[str, ex.Slot]:
        slots = {"exp_avg": ex.Slot(), "exp_avg_sq": ex.Slot(second_moment=True)}
        if self.amsgrad:
            slots["max_exp_avg_sq"] = ex.Slot(second_moment=True)
        return slots

    def update(self, p: Symbol, g: Symbol, s: Slots) -> Symbol:
        m = s.exp_avg = average(s.exp_avg, g, self.betas[0])
        v = s.exp_avg_sq = average(s.exp_avg_sq, g * g, self.betas[1])
        if self.amsgrad_correction == "before":
            v = v * (1 / (1 - self.betas[1] ** s.step))
        if self.amsgrad:
            v = s.max_exp_avg_sq = ex.maximum(v, s.max_exp_avg_sq)
        direction = self._direction(m, v, s.step, raw_v=self.amsgrad_correction != "after")
        return descend(self, self.lr, direction, p)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.amsgrad_correction != "after" and not self.amsgrad:
            raise ValueError("amsgrad_correction needs amsgrad=True")


class Adam(_Adam, name="Adam"):
    """Adaptive moments, with torch.optim's formula and defaults. For weight decay, prefer AdamW.

        m = b1*m + (1-b1)*g
        v = b2*v + (1-b2)*g*g
        p = p - lr * (m/(1-b1**t)) / (sqrt(v/(1-b2**t)) + eps)

    Args:
        lr: About the largest step that a weight takes.
        betas: `b1` and `b2`.
        eps: See also `eps_in_root`, `eps_root` and `bias_correction`.
        weight_decay: Added to the gradient, unless `decay="decoupled"`.
        amsgrad: Divide by the largest `v` so far.
        amsgrad_correction: With `amsgrad`, "after" leaves the bias of the largest `v` to
            `bias_correction`; "before" keeps the largest corrected `v`, as optax does; "none"
            corrects no `v`.

    Kingma and Ba, "Adam: A Method for Stochastic Optimization", arXiv:1412.6980.
    """

    dialects = {
        "torch": Dialect(
            TORCH,
            "torch.optim.Adam",
            "lr betas eps weight_decay amsgrad maximize",
            options=TORCH_DECOUPLED,
        ),
        "optax": Dialect(
            {},
            "optax.adam",
            "lr betas eps eps_root mu_dtype",
            **OPTAX_MOMENTS,
            variants=[_OPTAX_AMSGRAD],
        ),
        "keras": Dialect(
            KERAS | _EPS_BEFORE_CORRECTION,
            "keras.optimizers.Adam",
            "lr betas eps amsgrad weight_decay",
            slots=_KERAS_SLOTS,
        ),
        "tff": Dialect(_EPS_BEFORE_CORRECTION),
    }


class AdamW(_Adam, name="AdamW"):
    """Adam with decoupled weight decay, 0.01 by default. It takes Adam's arguments.

        p = p - lr * (adam_direction + weight_decay*p)

    Loshchilov and Hutter, "Decoupled Weight Decay Regularization", arXiv:1711.05101.
    """

    weight_decay = 1e-2
    decay = "decoupled"

    dialects = {
        "torch": Dialect(TORCH, "torch.optim.AdamW", "lr betas eps weight_decay amsgrad maximize"),
        "optax": Dialect(
            {"weight_decay": 1e-4},
            "optax.adamw",
            "lr betas eps eps_root mu_dtype weight_decay",
            **OPTAX_MOMENTS,
        ),
        "keras": Dialect(
            KERAS | _EPS_BEFORE_CORRECTION | {"weight_decay": 4e-3},
            "keras.optimizers.AdamW",
            "lr weight_decay * betas eps amsgrad",
            slots=_KERAS_SLOTS,
        ),
        "tff": Dialect(_EPS_BEFORE_CORRECTION | {"weight_decay": 4e-3}),
    }
