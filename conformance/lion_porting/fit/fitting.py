"""A whole fit: the search, then its simplest form and what it leaves undetermined."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lion_core import Rule
from lion_core._frontend import reads_shapes

from ..differences import differences
from ..relatives import relatives
from . import search
from .candidates import REDUNDANT, can_fit, changed, families, variants
from .model import Model
from .sample import Run, Sample, sample
from .solving import Point, point, solve
from .tidy import allowance, shortened, tidy


@dataclass(frozen=True)
class Fit:
    """The rule that came nearest to some runs.

    Attributes:
        rule: With the shortest values that fit, and no `like`. If every step's lr was known, its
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
    """Search all rules and settings for those that reproduce the runs.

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
    if near and not can_fit(near):
        how = "along axes" if reads_shapes(near) else "over the whole model"
        raise ValueError(f"{near._name} works {how}, and a fit reads single elements")
    data = sample(runs, varying_lr)
    if near is None:
        best = _fewest_slots(search.search(data, known or {}))
    else:
        best = search.climb(_point(near, data), known or {})
    allowed = allowance(best.loss)
    best, hypers = tidy(_simplest(best, allowed), allowed)

    lrs = None
    if varying_lr:
        factors = best.model.step_factors(best.model.updates(best.hypers))
        lrs = tuple(shortened(lr, 5) for lr in factors.ravel() * best.hypers["lr"])
        hypers["lr"] = max(lrs)
    rule = _usual_form(best.model.rule_with(hypers))
    undetermined = tuple(dict.fromkeys(_undetermined(best, allowed)))
    return Fit(rule, search.explains(best), best.loss, undetermined, lrs, data, allowed)


def explains(rule: Rule, runs: Sequence[Run]) -> bool:
    """Whether a rule, which has no schedule, reproduces the part of the runs that `fit` reads."""
    return search.explains(_point(rule, sample(runs, varying_lr=False)))


def _point(rule: Rule, data: Sample) -> Point:
    return point(Model(rule, data), dict(rule._hypers))


def _fewest_slots(best: Point) -> Point:
    """A rule with a slot to spare can imitate one without it, as AdEMAMix can Adam."""
    rule = best.model.rule
    options = {name: getattr(rule, name) for name in Rule._settings() if name != "lr"}
    for first, *_ in families() if search.explains(best) else ():
        has_fewer = first.slots and first.slots.keys() < rule.slots.keys()
        for other in changed(first, **options) if has_fewer else ():
            if search.explains(found := solve(search.moved(best, other), rounds=2)):
                return found
    return best


def _simplest(best: Point, allowed: float) -> Point:
    """Without the options that the search took on its way, and that the end does not need."""
    for name, default in best.model.rule._defaults().items():
        rule = best.model.rule
        is_option = name != "decay" and not isinstance(default, float | tuple)
        if is_option and getattr(rule, name) != default and (name, default) not in REDUNDANT:
            for other in changed(rule, **{name: default}):
                found = solve(search.moved(best, other), rounds=1)
                best = found if found.loss <= allowed else best
    return best


def _usual_form(rule: Rule) -> Rule:
    """The same computation, as people write it."""
    settings = {name: getattr(rule, name) for name in rule._settings()}
    if settings.get("eps_root") and settings.get("eps") == 0 and "eps_in_root" in settings:
        settings |= {"eps": settings["eps_root"], "eps_root": 0.0, "eps_in_root": True}
    if not rule.weight_decay:
        settings["decay"] = rule._defaults()["decay"]
    kinds = (kind for kind in relatives(rule) if kind._defaults()["decay"] == settings["decay"])
    return next(kinds, type(rule))(**settings)


def _undetermined(best: Point, allowed: float) -> Iterator[str]:
    found = best.model.rule_with(best.hypers)
    for name, rule in variants(found):
        if differences(found, rule) and _point(rule, best.model.sample).loss <= allowed:
            yield name
    for name in best.model.free:
        value = best.hypers[name]
        others = [value * 0.8, *([1 - (1 - value) * 0.8] if name in best.model.rates else [])]
        if value and np.min(best.model.losses({**best.hypers, name: others})) <= allowed:
            yield best.model.owners[name]
