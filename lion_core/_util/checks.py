"""The checks that a setting's value must pass."""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .._util.dtypes import FORMATS, HALF, name_of


class _Default:
    def __repr__(self) -> str:
        return "DEFAULT"

    def __reduce__(self) -> str:
        return "DEFAULT"


#: An argument that was left out: the dialect decides, and then the rule's own default.
DEFAULT: Any = _Default()

#: Takes a setting's name and value, and returns the value in its one canonical form.
Check = Callable[[str, Any], Any]

MAX_COUNT = 2**31 - 2  # Counts stop here, so that the next step's number is an int32.
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def _number(name: str, value: Any) -> float:
    if not isinstance(value, bool | np.bool_ | str | bytes | np.complexfloating):
        try:
            return float(value)
        except OverflowError:
            return math.inf if value > 0 else -math.inf
        except (TypeError, ValueError, RuntimeError):
            pass
    raise TypeError(f"{name} must be a number, got {value!r}")


def finite(name: str, value: Any) -> float:
    """Also the check of a live lr, which a scheduler's rounding may leave just below 0."""
    number = _number(name, value)
    if not abs(number) <= _FLOAT32_MAX:
        raise ValueError(f"{name} must be finite, got {number}")
    return number


class Overshot(float):
    """A setting that a running optimizer has below 0. No rule starts so, but one may hold it."""


def live(value: Any) -> Any:
    """A running optimizer's setting, for a rule. What float32 has only rounded below 0 is 0."""
    if isinstance(value, float) and value < 0:
        return Overshot(value) if value < -(2.0**-23) else 0.0
    return value


def non_negative(name: str, value: Any) -> float:
    if isinstance(value, Overshot):
        return Overshot(finite(name, value))
    number = _number(name, value)
    if not 0 <= number <= _FLOAT32_MAX:
        raise ValueError(f"{name} must be finite and at least 0, got {number}")
    return number


def positive(name: str, value: Any) -> float:
    number = _number(name, value)
    if not 0 < number <= _FLOAT32_MAX:
        raise ValueError(f"{name} must be finite and greater than 0, got {number}")
    if number < FORMATS["float32"].tiny:
        raise ValueError(f"{name} must be greater than 0, but {number} counts as 0 in float32")
    return number


def fraction(name: str, value: Any) -> float:
    if isinstance(value, Overshot):
        return non_negative(name, value)
    number = _number(name, value)
    if not 0 <= number <= 1:
        raise ValueError(f"{name} must lie in [0, 1], got {number}")
    return number


def decay_rate(name: str, value: Any) -> float:
    number = _number(name, value)
    if not 0 <= number < 1:
        raise ValueError(f"{name} must lie in [0, 1), got {number}")
    if number >= 1 - 2.0**-25:
        raise ValueError(f"{name} must lie in [0, 1), but {number} is 1 in float32")
    return number


def whole_number(name: str, value: Any) -> int:
    number = _number(name, value)
    if not (0 <= number <= MAX_COUNT and number == math.floor(number)):
        raise ValueError(f"{name} must be a whole number from 0 to {MAX_COUNT}, got {value!r}")
    return int(number)


def axis_numbers(name: str, value: Any) -> tuple[int, ...] | None:
    """None, one axis or several. They may count from the end."""
    if value is None:
        return None
    axes = tuple(value) if isinstance(value, tuple | list) else (value,)
    if not all(isinstance(axis, int | np.integer) and not isinstance(axis, bool) for axis in axes):
        raise TypeError(f"{name} must be an integer, a tuple of integers or None, got {value!r}")
    return tuple(map(int, axes))


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, got {value!r}")
    return value


def regular_expression(name: str, value: Any) -> str:
    try:
        re.compile(text(name, value))
    except re.error as error:
        raise ValueError(f"{name} must be a regular expression, got {value!r}: {error}") from None
    return value


def flag(name: str, value: Any) -> bool:
    if not (isinstance(value, int | np.bool_) and value in (0, 1)):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


@dataclasses.dataclass(frozen=True)
class OneOf:
    """The check of an option with named values."""

    choices: tuple[str, ...]

    def __call__(self, name: str, value: Any) -> str:
        if not isinstance(value, str) or value not in self.choices:
            known = ", ".join(map(repr, self.choices))
            raise ValueError(f"{name} must be one of {known}, got {value!r}")
        return value


@dataclasses.dataclass(frozen=True)
class Optional:
    """The check of a value that may be None."""

    given: Check

    def __call__(self, name: str, value: Any) -> Any:
        return None if value is None else self.given(name, value)


@dataclasses.dataclass(frozen=True)
class Several:
    """The check of a tuple."""

    each: Check
    length: int | None = None

    def __call__(self, name: str, values: Any) -> tuple[Any, ...]:
        if isinstance(values, str) or not isinstance(values, Sequence | np.ndarray):
            raise TypeError(f"{name} must be a tuple or list, got {values!r}")
        if self.length is not None and len(values) != self.length:
            raise ValueError(f"{name} must hold {self.length} values, got {values!r}")
        return tuple(self.each(f"{name}[{at}]", value) for at, value in enumerate(values))


def record(kind: type, example: str) -> Check:
    """The check of a setting that is None, one of our dataclasses, or that as a dict."""

    def check(name: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            refuse_unknown(name, value, [field.name for field in dataclasses.fields(kind)])
            return kind(**value)
        if value is not None and not isinstance(value, kind):
            raise TypeError(
                f"{name} must be a lion_core.{kind.__name__} or None, got {value!r}. "
                f"For example: {name}={example}"
            )
        return value

    return check


def slot_dtypes(name: str, value: Any) -> Any:
    """None, one dtype's name for all slots, or sorted pairs of a slot and its dtype's name."""
    if value is None:
        return None
    if isinstance(value, Mapping | tuple | list):
        try:
            pairs = sorted(dict(value).items())
        except (TypeError, ValueError):
            raise TypeError(f"{name} must be a dtype or a dict by slot, got {value!r}") from None
        return tuple((slot, _slot_dtype(f"{name}[{slot!r}]", kind)) for slot, kind in pairs) or None
    return _slot_dtype(name, value)


def _slot_dtype(name: str, value: Any) -> str:
    if name_of(value) not in ("int8", *HALF, "float32"):
        raise TypeError(f"{name} must be int8, bfloat16, float16 or float32, got {value!r}")
    return name_of(value)


def refuse_unknown(owner: str, given: Any, known: Sequence[str]) -> None:
    if unknown := [name for name in given if name not in known]:
        raise ValueError(
            f"{owner} has no {', '.join(map(repr, unknown))}; it has {', '.join(known) or 'none'}"
        )


def brief(instance: Any) -> str:
    """The call that builds a dataclass, without the arguments that have their default."""
    values = {field: getattr(instance, field.name) for field in dataclasses.fields(instance)}
    given = [f"{field.name}={value!r}" for field, value in values.items() if value != field.default]
    return f"{type(instance).__name__}({', '.join(given)})"


def checked(instance: Any, owner: str, **checks: Check) -> None:
    """Replace the fields of a frozen dataclass by their checked values."""
    for name, check in checks.items():
        object.__setattr__(instance, name, check(f"{owner}.{name}", getattr(instance, name)))
