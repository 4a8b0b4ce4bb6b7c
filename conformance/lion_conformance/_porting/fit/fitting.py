"""A whole fit: the search, then its simplest form and what it leaves undetermined."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lion_core import Adam, AdamW, Rule
from lion_core._porting.differences import differences

from . import search
from .model import Model
from .numbers import RATES, Point, free_names, point, solve
from .sample import Run, Sample, sample
from .tidy import allowance, shortened, tidy


@dataclass(frozen=True)
class Fit:
    """The rule that came nearest to some runs.

    Attributes:
        rule: With the shortest numbers that fit, and no `like`. If every step's lr was known, its
            `lr` is the largest of them.
        explains: Whether rounding explains all its errors, on the elements that were looked at.
        error: The root mean square of those errors, as a share of each element's usual step.
        undetermined: The settings with another value that computes something else in general, and
            fits these runs as well.
        lrs: Under `varying_lr`, the lr of each step.
    """

    rule: Rule
    explains: bool
    error: float
    undetermined: tuple[str, ...]
    lrs: tuple[float, ...] | None
    _sample: Sample = field(repr=False)
    _allowed: float = field(repr=False)

    def allows(self, other: Rule) -> bool:
        """Whether another rule fits the runs as well as this one."""
        own = _point(self.rule, self._sample).loss
        return _point(other, self._sample).loss <= max(self._allowed, 1.05 * own)


def fit(
    runs: Sequence[Run],
    *,
    known: Mapping[str, Any] | None = None,
    near: Rule | None = None,
    varying_lr: bool = False,
) -> Fit:
    """Search all rules, switches and numbers for those that reproduce the runs.

    It reads the first `STEPS` steps of each run once, and keeps a few hundred elements. So confirm
    the rule on the rest.

    Args:
        runs: Of one optimizer, each from a fresh state.
        known: Values of `maximize`, `clip` or `no_decay`, which are then not searched for. A
            clip's limit is only a first guess.
        near: Start from this rule, and try no other kind.
        varying_lr: Allow each step an lr of its own, for runs under a schedule that is not known.
            That hides whatever else scales a whole step, such as `bias_correction="lr"`.

    Raises:
        ValueError: No tensor has a gradient and finite values at every step.
    """
    data = sample(runs, varying_lr)
    if near is None:
        best = search.search(data, known or {})
    else:
        best = search.climb(_point(near, data), known or {})
    allowed = allowance(best.loss)
    best, numbers = tidy(_simplest(best, allowed), allowed)

    lrs = None
    if varying_lr:
        factors = best.model.step_factors(best.model.updates(best.numbers))
        lrs = tuple(shortened(lr, 5) for lr in factors.ravel() * best.numbers["lr"])
        numbers["lr"] = max(lrs)
    rule = _usual_form(best.model.with_numbers(numbers))
    undetermined = tuple(dict.fromkeys(_undetermined(best, allowed)))
    return Fit(rule, search.explains(best), best.loss, undetermined, lrs, data, allowed)


def explains(rule: Rule, runs: Sequence[Run]) -> bool:
    """Whether a rule, which has no schedule, reproduces the part of the runs that `fit` reads."""
    return search.explains(_point(rule, sample(runs, varying_lr=False)))


def _point(rule: Rule, data: Sample) -> Point:
    return point(Model(rule, data), dict(rule._hypers))


def _simplest(best: Point, allowed: float) -> Point:
    """Without the switches that the search took on its way, and that the end does not need."""
    plain = type(best.model.rule)()
    for name in plain._settings():
        rule, default = best.model.rule, getattr(plain, name)
        is_switch = not isinstance(default, float | tuple)
        if is_switch and name not in ("trust_ratio", "decay") and getattr(rule, name) != default:
            found = solve(search.moved(best, rule._with(**{name: default})), rounds=1)
            best = found if found.loss <= allowed else best
    return best


def _usual_form(rule: Rule) -> Rule:
    """The same computation, as people write it."""
    settings = {name: getattr(rule, name) for name in rule._settings()}
    if settings.get("eps_root") and not settings["eps"]:
        settings |= {"eps": settings["eps_root"], "eps_root": 0.0, "eps_in_root": True}
    if not settings["weight_decay"]:
        settings["decay"] = type(rule)().decay
    elif isinstance(rule, Adam) and rule.decay == "decoupled":
        return AdamW(**settings)
    return type(rule)(**settings)


def _undetermined(best: Point, allowed: float) -> Iterator[str]:
    found = best.model.with_numbers(best.numbers)
    for name, rule in search.switched(found):
        if differences(found, rule) and _point(rule, best.model.sample).loss <= allowed:
            yield name
    for name in free_names(best.model):
        value = best.numbers[name]
        others = [value * 0.8] if name not in RATES else [value * 0.8, 1 - (1 - value) * 0.8]
        if value and np.min(best.model.losses({**best.numbers, name: others})) <= allowed:
            yield {"beta1": "betas", "beta2": "betas", "clip_limit": "clip"}.get(name, name)
