"""The rule that made a tensor's state, against the rule that is to take it over."""

import math
from collections.abc import Collection

from .._differences import Difference, differences
from .._rule import Rule

# Relative. Schedulers round differently, and a float32 cosine loses digits towards its end.
_LR_TOLERANCE = 1e-4
# Their outcome is compared instead: each tensor's weight decay, and the dtypes of its slots.
_BY_OUTCOME = ("no_decay", "slot_dtype", "kahan")


def refused_switches(old: Rule, new: Rule, dtype: str, accept: Collection[str]) -> list[Difference]:
    """The changes of formula that stop a restore."""
    switches = [found for found in differences(old, new, dtype) if found.switch]
    return [d for d in switches if d.setting not in accept or not can_accept(old, d)]


def can_accept(old: Rule, switch: Difference) -> bool:
    """Whether the same slots serve either value of a switch."""
    if switch.setting == "rule":
        return False
    try:
        return old._with(**{switch.setting: switch.b})._slots() == old._slots()
    except ValueError:
        return True


def other_numbers(
    old: Rule, new: Rule, dtype: str, count: int, scheduled: tuple[bool, bool]
) -> list[str]:
    """What to report. `scheduled` says on which sides the framework moves the lr.

    There the lr can only be compared as it is for the next step.
    """
    found = [
        d for d in differences(old, new, dtype) if not d.switch and d.setting not in _BY_OUTCOME
    ]
    if any(scheduled):
        found = [d for d in found if d.setting not in ("lr", "schedule")]
        before, after = old._next_lr(count), new._next_lr(count)
        if not math.isclose(before, after, rel_tol=_LR_TOLERANCE):
            found.append(Difference("the lr of the next step", before, after, False))
        moves = scheduled[0] or bool(old.schedule), scheduled[1] or bool(new.schedule)
        if moves[0] != moves[1]:
            lr = ["scheduled" if each else "constant" for each in moves]
            found.append(Difference("the lr", lr[0], lr[1], False))
    return [described(difference) for difference in found]


def described(difference: Difference) -> str:
    return f"{difference.setting} is {difference.a!r} in the snapshot and {difference.b!r} here"


def buffer_scale(old: Rule, new: Rule, count: int) -> float:
    """The factor on the momentum buffer that leaves the next step as it would have been."""
    before, after = (getattr(rule, "lr_in_buffer", False) for rule in (old, new))
    if before == after or "momentum_buffer" not in new._slots():
        return 1.0
    lr = old._next_lr(count)
    if lr == 0:
        raise ValueError("lr_in_buffer cannot change while the snapshot's lr is 0")
    return lr if after else 1 / lr
