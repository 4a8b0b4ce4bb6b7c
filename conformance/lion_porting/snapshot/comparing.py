"""The rule that made a tensor's state, against the rule that is to take it over."""

import math
from collections.abc import Collection
from functools import lru_cache
from typing import Any, NamedTuple

from lion_core import Muon, Rule
from lion_core._frontend import STORAGE, Form
from lion_core._ir.shapes import asked_of
from lion_core._util.checks import MAX_COUNT
from lion_core._util.lists import one_line

from ..differences import Difference, differences
from .forecast import AHEAD, Forecast

# Relative. Schedulers round differently, and a float32 cosine loses digits towards its end.
_LR_TOLERANCE = 1e-4
# Of the highest lr to come. At a decay's very end, rounding is all that is left.
_LR_FLOOR = 1e-6
# Their outcome is compared instead: each tensor's weight decay, and the dtypes of its slots. Muon's
# precision only rounds.
_BY_OUTCOME = ("no_decay", "precision", *STORAGE)


class Side(NamedTuple):
    """A tensor's rule, whether the framework moves its lr, and where to if that is known."""

    rule: Rule
    scheduled: bool
    forecast: Forecast | None

    @property
    def moves(self) -> bool:
        return self.scheduled or self.rule.schedule is not None

    def later_lrs(self, count: int) -> dict[int, float]:
        """By the steps from now, with the rule's own schedule applied."""
        lrs = (self.forecast or ()) if self.scheduled else [(n, self.rule.lr) for n in AHEAD]
        unit = self.rule.replace(lr=1.0)
        return {n: lr * unit._next_lr(min(count + n, MAX_COUNT)) for n, lr in lrs}


def refused_options(old: Rule, new: Rule, dtype: str, accept: Collection[str]) -> list[Difference]:
    """The changes of formula that stop a restore."""
    options = [found for found in differences(old, new, dtype) if found.in_formula]
    return [d for d in options if d.setting not in accept or not can_accept(old, d)]


def can_accept(old: Rule, option: Difference) -> bool:
    """Whether the same slots serve either value of an option."""
    if option.setting == "rule":
        return False
    try:
        return old.replace(**{option.setting: option.b}).slots == old.slots
    except ValueError:
        return True


@lru_cache(maxsize=256)
def other_hyperparameters(old: Side, new: Side, dtype: str, count: int) -> tuple[str, ...]:
    """What to report. Where a framework moves the lr, its values stand in for the schedule."""
    found = differences(old.rule, new.rule, dtype)
    numbers = [d for d in found if not d.in_formula and d.setting not in _BY_OUTCOME]
    if not (old.scheduled or new.scheduled):
        return tuple(map(described, numbers))
    others = [described(d) for d in numbers if d.setting not in ("lr", "schedule")]
    return (*others, *_other_lrs(old, new, count))


def _other_lrs(old: Side, new: Side, count: int) -> list[str]:
    found = []
    before, after = old.rule._next_lr(count), new.rule._next_lr(count)
    if not math.isclose(before, after, rel_tol=_LR_TOLERANCE):
        found.append(both("the lr of the next step", before, after))
    if old.moves != new.moves:
        found.append(both("the lr", *("scheduled" if s.moves else "constant" for s in (old, new))))
    if found:
        return found
    for side, which in ((old, "the snapshot's scheduler"), (new, "the scheduler here")):
        if side.scheduled and side.forecast is None:
            return [f"the lr is compared for the next step only: {which} cannot be foreseen"]
    olds, news = old.later_lrs(count), new.later_lrs(count)
    floor = _LR_FLOOR * max([before, *olds.values()])
    gaps = {
        steps: abs(lr - news[steps])
        for steps, lr in olds.items()
        if not math.isclose(lr, news.get(steps, lr), rel_tol=_LR_TOLERANCE, abs_tol=floor)
    }
    if not gaps:
        return []
    worst = max(gaps, key=gaps.__getitem__)
    return [both(f"the schedule differs: the lr {worst} steps on", olds[worst], news[worst])]


def other_plateau(old: dict[str, Any] | None, new: dict[str, Any] | None) -> list[str]:
    """What to report of a ReduceLROnPlateau, from the counters of both sides' schedulers."""
    before, after = ((counters or {}).get("plateau") for counters in (old, new))
    if before and not after:
        return ["the snapshot's ReduceLROnPlateau has no counterpart here"]
    return [
        both(f"ReduceLROnPlateau's {name}", before[name], value)
        for name, value in (after or {}).items()
        if before and before.get(name, value) != value
    ]


def described(difference: Difference) -> str:
    return both(difference.setting, difference.a, difference.b)


def both(what: str, old: Any, new: Any) -> str:
    return f"{what} is {one_line(repr(old))} in the snapshot and {one_line(repr(new))} here"


def buffer_scale(old: Rule, new: Rule, count: int) -> float:
    """The factor on the momentum buffer that leaves the next step as it would have been."""
    before, after = (getattr(rule, "lr_in_buffer", False) for rule in (old, new))
    if before == after or "momentum_buffer" not in new.slots:
        return 1.0
    lr = old._next_lr(count)
    if lr == 0:
        raise ValueError("lr_in_buffer cannot change while the snapshot's lr is 0")
    return lr if after else 1 / lr


def other_matrix(old: Rule, before: Form, new: Rule, after: Form) -> list[str]:
    """Where Muon would take a tensor for other matrices than it did, or scale them otherwise."""
    if not isinstance(old, Muon) or not isinstance(new, Muon):
        return []
    was, now = asked_of(before, old._sizes), asked_of(after, new._sizes)
    has_sides = new.adjust_lr_fn in ("original", "rms_to_rms")
    if was == now or (was == now[::-1] and not has_sides):
        return []
    return [
        f"Muon saw {was[0]} outputs and {was[1]} inputs, and will see {now[0]} and {now[1]}: "
        "set out_axes or batch_axes"
    ]
