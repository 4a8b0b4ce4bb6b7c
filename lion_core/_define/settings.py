"""From a rule's annotated fields to its settings: the default of each, and its check."""

import types
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin

from .._schedule import Schedule
from .._util import checks
from .._util.checks import Check

_T = TypeVar("_T")
_TERM, _ADDED = object(), object()

#: A float of at least 0.
NonNegative = Annotated[float, checks.non_negative]
#: A float above 0.
Positive = Annotated[float, checks.positive]
#: A float in [0, 1].
Fraction = Annotated[float, checks.fraction]
#: A float in [0, 1), as a bias correction needs.
DecayRate = Annotated[float, checks.decay_rate]
#: One axis of a tensor or several, as a tuple, or None.
Axes = Annotated[Any, checks.axis_numbers]
#: `Term[float]` is a float that `if` may test: at 0, its part of the formula is left out.
Term = Annotated[_T, _TERM]
#: `Added[bool]` is newer than the rule's saved files. At its default, JSON leaves it out.
Added = Annotated[_T, _ADDED]

_PLAIN: dict[Any, Check] = {
    float: checks.finite,
    bool: checks.flag,
    int: checks.whole_number,
    str: checks.text,
}


class Setting(NamedTuple):
    """A float is a hyperparameter, fed to the formula at run time. Anything else is an option."""

    default: Any
    check: Check
    term: bool = False
    added: bool = False

    @property
    def choices(self) -> tuple[Any, ...]:
        """All values of an option that has few."""
        return (False, True) if self.check is checks.flag else getattr(self.check, "choices", ())


def setting_for(name: str, hint: Any, default: Any, inherited: Setting | None) -> Setting:
    """A field that is declared again with a plain type keeps its range."""
    if default is checks.DEFAULT:
        raise TypeError(f"the setting {name!r} needs a default")
    if inherited and hint is type(inherited.default):
        return inherited._replace(default=inherited.check(name, default))
    check = _check_for(name, hint)
    marks = getattr(hint, "__metadata__", ())
    return Setting(check(name, default), check, _TERM in marks, _ADDED in marks)


def hyperparameters(name: str, value: Any) -> dict[str, float]:
    """The floats in a setting's value, if it has nothing else."""
    return numbers_in(name, value, float)


def numbers_in(name: str, value: Any, kinds: Any = (float, Schedule)) -> dict[str, Any]:
    """The floats and schedules in a setting's value. Those of `betas` are "beta1" and "beta2"."""
    if isinstance(value, tuple) and all(isinstance(x, kinds) for x in value):
        return {f"{name.removesuffix('s')}{at}": x for at, x in enumerate(value, 1)}
    return {name: value} if isinstance(value, kinds) and name != "schedule" else {}


def _check_for(name: str, hint: Any) -> Check:
    origin, args = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return next(filter(callable, args[1:]), None) or _check_for(name, args[0])
    if origin is Literal and all(isinstance(choice, str) for choice in args):
        return checks.OneOf(args)
    if origin in (Union, types.UnionType) and args[1:] == (types.NoneType,):
        return checks.Optional(_check_for(name, args[0]))
    if origin is tuple and len(set(args) - {...}) == 1 and get_origin(args[0]) is not tuple:
        return checks.Several(_check_for(name, args[0]), None if ... in args else len(args))
    if hint not in _PLAIN:
        raise TypeError(
            f"the setting {name!r} has the type {hint!r}, but must be a float, bool, int, str or "
            "Literal of strings, a tuple of one of those, or that `| None`"
        )
    return _PLAIN[hint]
