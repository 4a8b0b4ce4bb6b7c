"""The errors for gradients and state that do not fit, worded alike on every backend."""

from collections.abc import Iterable, Sequence

from .definition import Definition
from .registry import name_of_id


def check_shape(what: str, path: str, shape: Sequence[int], expected: Sequence[int]) -> None:
    """`what` has the parameter's shape, as "the gradient" does."""
    if tuple(shape) != tuple(expected):
        raise ValueError(
            f"{what} of {path!r} has shape {tuple(shape)}, but the parameter has {tuple(expected)}"
        )


def check_slot_shape(
    rule: Definition, slot: str, path: str, shape: Sequence[int], parameter: Sequence[int]
) -> None:
    expected = rule._slot_shape(slot, parameter)
    if expected == tuple(parameter):
        check_shape(f"slot {slot!r}", path, shape, parameter)
    elif tuple(shape) != expected:
        raise ValueError(f"slot {slot!r} of {path!r} has shape {tuple(shape)}, not {expected}")


def check_slot_dtype(slot: str, path: str, dtype: str, expected: str) -> None:
    if dtype != expected:
        raise TypeError(f"slot {slot!r} of {path!r} has dtype {dtype}, but must have {expected}")


def check_slot_names(rule: Definition, found: Iterable[str], expected: Iterable[str]) -> None:
    if sorted(found) != sorted(expected):
        raise ValueError(
            f"the state has the slots {sorted(found)}, "
            f"but this {rule._name} needs {sorted(expected)}"
        )


def check_rule_id(rule: Definition, found: int) -> None:
    """No rule has the number 0, which is left in a state that was reset by zeroing it."""
    if found not in (rule._id, 0):
        raise ValueError(f"the state belongs to {name_of_id(found)}, not to {rule._name}")
