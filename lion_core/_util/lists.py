"""Lists and foreign text in messages, cut short where they are long."""

from collections.abc import Mapping
from typing import TypeVar

T = TypeVar("T")

_LISTED = 12
_NAME_LENGTH = 200


def shortened(lines: list[str]) -> list[str]:
    """The first few, and how many more there are."""
    extra = len(lines) - _LISTED
    return [*lines[:_LISTED], f"and {extra} more"] if extra > 1 else lines


def listed(names: list[str]) -> str:
    kept = shortened(names)
    quoted = len(kept) if kept is names else _LISTED
    return ", ".join([*(one_line(repr(n), _NAME_LENGTH) for n in kept[:quoted]), *kept[quoted:]])


def one_line(text: object, limit: int = 500) -> str:
    """The text with its control characters spelled out, and without its middle if it is long."""

    def cut(line: str) -> str:
        return line if len(line) <= limit else f"{line[: limit // 2]}...{line[3 - limit // 2 :]}"

    return cut("".join(c if c.isprintable() else repr(c)[1:-1] for c in cut(str(text))))


def sharing(values: Mapping[str, T]) -> list[tuple[T, list[str]]]:
    """Each value, with the names that have it."""
    found: dict[T, list[str]] = {}
    for name, value in values.items():
        found.setdefault(value, []).append(name)
    return list(found.items())
