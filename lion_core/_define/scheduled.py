"""Settings that hold a `Schedule` in place of a number."""

from collections.abc import Callable, Mapping
from functools import partial, wraps
from typing import Any

from .._schedule import Schedule, as_schedule, divided, levels, to_dict

# Their own values are schedules or dicts, but for the last, which is a unit.
_NEVER = ("schedule", "clip", "no_decay", "slot_dtype", "parts", "reference_lr")


def holds_schedule(value: Any) -> bool:
    """Whether a setting's value, or an item of it, is a schedule or the JSON form of one."""
    if isinstance(value, tuple | list):
        return any(map(holds_schedule, value))
    return isinstance(value, Schedule) or (isinstance(value, dict) and "kind" in value)


def scheduled_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in settings.items() if name not in _NEVER and holds_schedule(x)}


def refuse_in_drop_in(arguments: Mapping[str, Any], instead: str) -> None:
    """A stock optimizer's state and files have numbers there, and may have no count."""
    for name in scheduled_settings(arguments):
        raise TypeError(f"a drop-in takes no Schedule for {name}: use {instead}")


def replaced(value: Any, change: Callable[[Schedule], Any]) -> Any:
    """A setting's value, with `change` applied to each schedule in it."""
    if isinstance(value, tuple | list):
        return tuple(replaced(item, change) for item in value)
    return change(as_schedule("schedule", value)) if holds_schedule(value) else value


def plain(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The JSON form of those that are scheduled."""
    return {name: replaced(x, to_dict) for name, x in scheduled_settings(settings).items()}


def over_schedules(post_init: Callable[[Any], None]) -> Callable[[Any], None]:
    """A rule's checks see only numbers: each schedule's lowest, and then each one's highest."""

    @wraps(post_init)
    def checked(rule: Any) -> None:
        own = vars(rule)
        if "lr" in (given := scheduled_settings(own)):
            _take_lr(own, as_schedule("lr", given.pop("lr")))
        if not given:
            post_init(rule)
            return
        low, high = (_twin(rule, given, end) for end in (min, max))
        derived = [name for name in own.keys() - given if vars(low)[name] != vars(high)[name]]
        if derived or low._all_slots != high._all_slots:
            raise ValueError(
                f"{' or '.join(given)} cannot be a Schedule, as it decides "
                f"{min(derived, default='how a slot starts')}"
            )
        cached = {name for name in vars(high).keys() - own if hasattr(type(rule), name)}
        own |= {name: x for name, x in vars(high).items() if name not in cached}
        for name, value in given.items():
            own[name] = _with_schedules(name, value, own[name])

    return checked


def _take_lr(own: dict[str, Any], schedule: Schedule) -> None:
    """The lr stays a number, which loops and loggers read and set: the schedule's peak."""
    if isinstance(own["schedule"], Schedule | Mapping):
        raise ValueError("lr is a Schedule, and so is schedule: keep one")
    own["lr"] = lr = (not schedule.parts and schedule.peak) or max(levels(schedule))
    own["schedule"] = divided(schedule, lr or 1.0)


def _twin(rule: Any, given: Mapping[str, Any], end: Callable[..., float]) -> Any:
    twin = object.__new__(type(rule))
    vars(twin).update(vars(rule))
    for name, value in given.items():
        vars(twin)[name] = replaced(value, partial(_level, end, rule._declared[name].term))
    try:
        twin.__post_init__()
    except (TypeError, ValueError) as error:
        which = "lowest" if end is min else "highest"
        said = f", with the Schedule of {' and '.join(given)} at its {which}"
        raise type(error)(f"{error}{said * any(name in str(error) for name in given)}") from None
    return twin


def _level(end: Callable[..., float], is_term: bool, schedule: Schedule) -> float:
    """A term with a schedule is in the formula even where that is 0."""
    return end((x for x in levels(schedule) if x or not is_term), default=0.0)


def at_highest(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: replaced(x, partial(_level, max, False)) for name, x in settings.items()}


def _with_schedules(name: str, given: Any, checked: Any) -> Any:
    """The `checked` numbers, with the schedules back in their places."""
    if not holds_schedule(given):
        return checked
    if isinstance(given, tuple | list) and len(given) == len(checked):
        return tuple(_with_schedules(name, *pair) for pair in zip(given, checked, strict=True))
    if not isinstance(checked, float):
        raise TypeError(f"{name} cannot be a Schedule: only a float can, or one in a flat tuple")
    return as_schedule(name, given)
