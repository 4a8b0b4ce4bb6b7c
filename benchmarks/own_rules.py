"""Pairs of rules: a user's beside the one of ours with its slots, and int8 beside float32."""

import lion_core
from lion_core import AdamW, Lion, Rule
from lion_core import extend as ex
from tests.support.own_rules import Signum

from .cases import BUILT_IN, FLOAT32_SLOTS, OURS, Case


class AdaBelief(ex.Rule, name="benchmarks.AdaBelief"):
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-16
    slots = {"m": ex.Slot(), "v": ex.Slot()}

    def update(self, p, g, s):
        b1, b2 = self.betas
        s.m = b1 * s.m + (1 - b1) * g
        s.v = b2 * s.v + (1 - b2) * (g - s.m) ** 2 + self.eps
        size = self.lr / (1 - b1**s.step)
        return -size * s.m / (ex.sqrt(s.v * (1 / (1 - b2**s.step))) + self.eps)


_PAIRS = {"Signum": (Signum, Lion), "AdaBelief": (AdaBelief, AdamW)}


def contenders(case: Case) -> dict[str, Rule]:
    """Nothing, if the case holds one of our own rules against peers alone."""
    if case.slots:
        rule = getattr(lion_core, case.rule)(lr=1e-4, weight_decay=0.1)
        return {OURS: rule.replace(slot_dtype=case.slots), FLOAT32_SLOTS: rule}
    pair = zip((OURS, BUILT_IN), _PAIRS.get(case.rule, ()), strict=False)
    return {label: kind(lr=1e-4, weight_decay=0.1) for label, kind in pair}
