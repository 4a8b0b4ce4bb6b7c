"""An optimizer that keeps slots in 16 bits, which no fit explains down to rounding."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from lion_core import Adam, AdamW, Rule
from lion_core._util.dtypes import HALF

from ..fit import Fit, Run, fit
from ..fit.tidy import shortened
from . import confirm
from .labels import labelled
from .probed import SHAPES, Probed

#: What 16 bits may do to a fit's error, to the lr, to another number, and to one less a rate.
_NEAR, _LR, _NUMBER, _RATE = 0.03, 0.005, 0.05, 0.12
_SLOW = 0.993


def with_narrow_slots(
    probed: Probed, found: Fit, runs: list[Run], known: dict[str, Any]
) -> list[Rule]:
    """As `labelled`. Empty unless the state is in 16 bits, and those explain what is left."""
    dtypes = list(_halves(probed.saved_state()))
    if not dtypes or found.error > _NEAR:
        return []
    # Under that noise, one of Adam's neighbours often comes nearer than Adam.
    near_adam = [fit(runs, known=known, near=Adam(found.rule.lr))] if found.rule.slots else []
    fits = (x for x in (*near_adam, found) if x.error <= _NEAR and x.rule.slots)
    for each, rule in ((x, rule) for x in fits for rule in _guesses(_rounded(x.rule))):
        slots = list(rule.slots)[: max(len(dtypes) // len(SHAPES), 1)]
        stored = dtypes[0] if len(slots) == len(rule.slots) else dict.fromkeys(slots, dtypes[0])
        rules = labelled(replace(each, rule=rule), probed.framework) or [rule]
        rules = [x.replace(slot_dtype=stored) for x in rules]
        if not confirm.departure(probed, rules[0]):
            return rules
    return []


def _guesses(rule: Rule) -> list[Rule]:
    """The noise hides a slow second moment's rate, and amsgrad. So the usual ones come first."""
    if not isinstance(rule, Adam | AdamW):
        return [rule]
    plain = rule.replace(amsgrad=False, amsgrad_correction="after")
    slow = [plain.replace(betas=(rule.betas[0], 0.999))] if rule.betas[1] > _SLOW else []
    return list(dict.fromkeys([*slow, plain, rule]))


def _halves(state: Any) -> Iterator[str]:
    """The dtype of each 16-bit array in a nest."""
    if isinstance(state, Mapping | list | tuple):
        for part in state.values() if isinstance(state, Mapping) else state:
            yield from _halves(part)
    elif (dtype := str(getattr(state, "dtype", "")).removeprefix("torch.")) in HALF:
        yield dtype


def _rounded(rule: Rule) -> Rule:
    def short(x: float, share: float) -> float:
        near = (shortened(x, digits) for digits in range(1, 6))
        return next((y for y in near if abs(y - x) <= share * x), x)

    def number(name: str, x: Any) -> Any:
        if isinstance(x, tuple):
            return tuple(number(name, each) for each in x)
        if not isinstance(x, float) or not x:
            return x
        if name in ("betas", "momentum", "alpha", "rho"):
            return round(1 - short(1 - x, _RATE), 12)
        return short(x, _LR if name == "lr" else _NUMBER)

    return rule.replace(**{name: number(name, getattr(rule, name)) for name in rule._settings()})
