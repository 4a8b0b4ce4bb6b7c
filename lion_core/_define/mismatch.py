"""The errors for gradients and state that do not fit, worded alike on every backend."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .._rule import Rule


def check_shape(what: str, path: str, shape: Sequence[int], expected: Sequence[int]) -> None:
    """`what` is "the gradient" or a slot, such as "slot 'exp_avg'"."""
    if tuple(shape) != tuple(expected):
        raise ValueError(
            f"{what} of {path!r} has shape {tuple(shape)}, but the parameter has {tuple(expected)}"
        )


def check_slot_dtype(slot: str, path: str, dtype: str, expected: str) -> None:
    if dtype != expected:
        raise TypeError(f"slot {slot!r} of {path!r} has dtype {dtype}, but must have {expected}")


def check_slot_names(rule: "Rule", found: Iterable[str], expected: Iterable[str]) -> None:
    if sorted(found) != sorted(expected):
        raise ValueError(
            f"the state has the slots {sorted(found)}, "
            f"but this {rule._name} needs {sorted(expected)}"
        )


def check_rule_id(rule: "Rule", found: int) -> None:
    """No rule has the number 0, which is left in a state that was reset by zeroing it."""
    from .._rule import RULES  # A rule calls the reference, which calls this.

    if found not in (rule._id, 0):
        names = {kind._id: name for name, kind in RULES.items()}
        owner = names.get(found, f"an unknown rule (number {found})")
        raise ValueError(f"the state belongs to {owner}, not to {rule._name}")
