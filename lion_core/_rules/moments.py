"""What Adam, Yogi and LAMB share: two moments, and the direction that they give."""

from dataclasses import KW_ONLY, dataclass

from .._ir.reductions import one_minus_power
from .._ir.value import Value, sqrt
from .._rule import Rule, Symbols
from .._util.checks import decay_rate, flag, non_negative, one_of, setting, several
from .terms import root

BIAS_CORRECTIONS = one_of("moments", "lr", "none")


@dataclass(frozen=True, repr=False)
class Moments(Rule):
    """The settings of a rule with a first moment `m` and a second moment `v`.

    Args:
        betas: `b1` and `b2`, the decay rates of `m` and `v`.
        eps: Keeps the denominator from zero.
        eps_in_root: Use `sqrt(v + eps)`, not `sqrt(v) + eps`.
        eps_root: A second epsilon, always inside the root, as in optax.
        bias_correction: With `k = 1 - b**t`, "moments" uses `m/k1` and `v/k2`; "lr" multiplies the
            direction by `sqrt(k2)/k1`, so that eps meets the raw `v`; "none" does neither.
    """

    betas: tuple[float, float] = setting((0.9, 0.999), several(decay_rate, 2))
    eps: float = setting(1e-8, non_negative)
    weight_decay: float = setting(0.0, non_negative, term=True)
    _: KW_ONLY
    eps_in_root: bool = setting(False, flag)
    eps_root: float = setting(0.0, non_negative, term=True)
    bias_correction: str = setting("moments", BIAS_CORRECTIONS)

    def _direction(self, m: Value, v: Value, h: Symbols) -> Value:
        k1, k2 = one_minus_power(h.beta1, h.t), one_minus_power(h.beta2, h.t)
        if self.bias_correction == "moments":
            m, v = m * (1 / k1), v * (1 / k2)
        elif self.bias_correction == "lr":
            m = m * (sqrt(k2) / k1)
        return m / root(v + h.eps_root, h.eps, self.eps_in_root)

    def _slots(self) -> dict[str, str | None]:
        return {"exp_avg": None, "exp_avg_sq": None}
