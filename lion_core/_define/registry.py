"""Rules by name and by number, which is how files and saved state refer to them."""

import zlib
from typing import Any

#: Every rule whose class is loaded.
RULES: dict[str, Any] = {}
#: Those that we ship.
BUILT_IN: dict[str, Any] = {}

# Saved state holds these numbers. Every other rule's comes from its name.
_FIRST = ("Lion", "Lamb", "SGD", "Yogi", "Adagrad", "Adam", "AdamW", "RMSprop")
_LOWEST, _END = 2**8, 2**24  # A float32 holds any of them.


class Unknown(ValueError):
    """A file may be sound, and still have a rule that is not loaded or is of a later version."""


def id_for(name: str) -> int:
    if name in _FIRST:
        return _FIRST.index(name) + 1
    return _LOWEST + zlib.crc32(name.encode()) % (_END - _LOWEST)


def register(name: str, kind: type) -> None:
    """A class may take the place of its own earlier definition, as when a cell is run again."""
    if not isinstance(name, str) or not name or not name.isprintable():
        raise TypeError(f'a rule\'s name must be a string such as "mylab.Signum", got {name!r}')
    for known, other in RULES.items():
        if id_for(known) == id_for(name) and (known, origin(other)) != (name, origin(kind)):
            clash = "is taken" if known == name else f"has the same checksum as {known!r}, taken"
            raise ValueError(f"the name {name!r} {clash} by {origin(other)}: choose another")
    RULES[name] = kind
    if origin(kind).startswith("lion_core._rules.") and name == kind.__name__:
        BUILT_IN[name] = kind


def origin(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def named(name: str) -> Any:
    """The class of a rule that a file names. A file never makes us import anything."""
    if name not in RULES:
        raise Unknown(
            f"unknown rule {name!r}; the known ones are {', '.join(BUILT_IN)}. If it is your own, "
            "its class is not loaded: import its module first (in a command: --import MODULE)"
        )
    return RULES[name]


def name_of_id(number: int) -> str:
    found = (name for name in RULES if id_for(name) == number)
    return next(found, f"an unknown rule (number {number})")
