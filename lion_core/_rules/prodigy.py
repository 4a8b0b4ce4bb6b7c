"""Prodigy."""

from dataclasses import KW_ONLY

from .. import extend as ex
from ..extend import Dialect, Slots, Symbol
from .libraries import TORCH
from .terms import average, descend

#: Below this, `(1 - b2) * (d*g)**2` may be 0 in float32.
_UNDERFLOW = 2.0**-58


class Prodigy(ex.Rule, name="Prodigy"):
    """AdamW that finds its own step size `d`, from how far the weights have come since `p0`.

        m = b1*m + (1-b1)*d*g
        v = b2*v + (1-b2)*(d*g)**2
        s = b3*s + lr*d*d/d0 * g
        r = b3*r + lr*d*d/d0 * sum(g * (p0 - p))
        d' = max(d, d_coef * r / sum(abs(s)))
        p = p - lr*d * (m / (sqrt(v) + d'*eps) + weight_decay*p)

    The sums run over the whole model. `d` and `r`, which is the slot `d_numerator`, are shared.

    Args:
        lr: Multiplies `d`. Leave it at 1, and let a schedule take it down.
        betas: `b1` and `b2`, the decay rates of `m` and `v`.
        beta3: `b3`, by default the root of `b2`.
        eps: Keeps the denominator from zero.
        weight_decay: Decoupled, unless `decay="l2"`.
        use_bias_correction: Multiply `lr` by `sqrt(1 - b2**k) / (1 - b1**k)` at step `k`.
        safeguard_warmup: Leave `lr` out of `s`, so that a warm-up does not inflate `d`.
        d0: Where `d` starts. It must not be more than the step size that the model needs.
        d_coef: Scales the estimate. Tune this, between 0.5 and 2, in place of `lr`.
        growth_rate: Once `d` has left `d0`, it grows by at most this factor in a step.
        special_cases: Those of the authors' package, which optax lacks. Tensors at lr 0 rest, and
            stay out of the sums. While all `s` are 0, nothing moves or is counted. With `b1=0`,
            `m` is `d'*g`.

    Mishchenko and Defazio, "Prodigy: An Expeditiously Adaptive Parameter-Free Learner",
    arXiv:2306.06101.
    """

    lr: float = 1.0
    betas: tuple[ex.DecayRate, ex.DecayRate] = (0.9, 0.999)
    beta3: ex.Fraction | None = None
    eps: ex.NonNegative = 1e-8
    weight_decay: float = 0.0
    _: KW_ONLY
    use_bias_correction: bool = False
    safeguard_warmup: bool = False
    d0: ex.Positive = 1e-6
    d_coef: ex.Positive = 1.0
    growth_rate: ex.Positive | None = None
    special_cases: bool = True

    @property
    def slots(self) -> dict[str, ex.Slot]:
        scaled = ex.Slot(second_moment=True)  # By `d`, which takes it below float16's range.
        return {
            "exp_avg": scaled,
            "exp_avg_sq": scaled,
            "s": scaled,
            "p0": ex.Slot(first_weights=True),
            "d": ex.Slot(self.d0, shared=True),
            "d_max": ex.Slot(self.d0, shared=True),
            "d_numerator": ex.Slot(shared=True),
            "k": ex.Slot(shared=True),
        }

    def update(self, p: Symbol, g: Symbol, s: Slots) -> Symbol:
        (b1, b2), d, k = self.betas, s.d, s.k + 1
        b3 = ex.sqrt(b2) if self.beta3 is None else self.beta3
        size = d * self.lr
        if self.use_bias_correction:
            size = size * (ex.sqrt(1 - b2**k) / (1 - b1**k))

        def unless(rests: Symbol | bool, old: Symbol | float, new: Symbol | float) -> Symbol:
            return ex.where(rests, old, new) if self.special_cases else new  # type: ignore[return-value]

        frozen, weight = self.lr == 0, d / self.d0
        m = s.exp_avg = unless(frozen, s.exp_avg, average(s.exp_avg, d * g, b1))
        v = s.exp_avg_sq = unless(frozen, s.exp_avg_sq, average(s.exp_avg_sq, (d * g) ** 2, b2))
        s.s = unless(frozen, s.s, b3 * s.s + weight * (d if self.safeguard_warmup else size) * g)
        gain = ex.sum(unless(frozen, 0, weight * size * g * (s.p0 - p - s.carry)), over="model")
        mass = ex.sum(unless(frozen, 0, abs(s.s)), over="model")

        idle, numerator = mass == 0, b3 * s.d_numerator + gain
        estimate = ex.where(idle, 0, self.d_coef * numerator / mass)
        new_d = d_max = _larger(_larger(d, s.d_max), estimate)
        if self.growth_rate is not None:
            start = ex.where(d == self.d0, _larger(d, estimate), d)
            new_d = ex.minimum(d_max, start * self.growth_rate)
        s.d, s.d_max, s.k = unless(idle, d, new_d), d_max, unless(idle, s.k, k)
        s.d_numerator = unless(idle, s.d_numerator, numerator)

        root = ex.where(v == 0, ex.minimum(abs(m), _UNDERFLOW), ex.sqrt(v))
        direction = m / (root + s.d * self.eps)
        if self.special_cases:
            direction = direction * ex.where(b1 == 0, s.d / d, 1)
        return descend(self, unless(idle, 0, size), direction, p)

    def __post_init__(self) -> None:
        super().__post_init__()
        dtypes = dict(self.slot_dtype) if isinstance(self.slot_dtype, tuple) else {}
        if "float16" in (*dtypes.values(), self.rounding == "nearest" and self.slot_dtype):
            raise ValueError(
                "float16 would round Prodigy's slots to 0, since they are scaled by d: "
                'use "bfloat16" or "int8"'
            )

    dialects = {
        "prodigyopt": Dialect(
            TORCH | {"decay": "decoupled"},
            "prodigyopt.Prodigy",
            "lr betas beta3 eps weight_decay use_bias_correction safeguard_warmup d0 d_coef "
            "growth_rate",
            options={("decay", "l2"): {"decouple": False}},
            flat="s p0",
        ),
        "optax": Dialect(
            {"use_bias_correction": True, "special_cases": False},
            "optax.contrib.prodigy",
            "lr betas beta3 eps d0 d_coef weight_decay * safeguard_warmup",
            names={"betas": "betas", "d0": "estim_lr0", "d_coef": "estim_lr_coef"},
            states="ProdigyState",
            slots={
                "exp_avg": "exp_avg",
                "exp_avg_sq": "exp_avg_sq",
                "s": "grad_sum",
                "p0": "params0",
                "d": "estim_lr",
                "d_max": "estim_lr",
                "d_numerator": "numerator_weighted",
                "k": "count",
            },
        ),
    }


def _larger(old: Symbol, new: Symbol) -> Symbol:
    """`old` if `new` is NaN, so that one bad gradient does not reach every weight through `d`."""
    return ex.where(new > old, new, old)
