"""A mapping's patterns: `*` is any text, and `{a,b}` lists the parts of a fused tensor."""

import re
from collections.abc import Collection, Iterator

_BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")


def is_pattern(text: str) -> bool:
    return "*" in text or bool(_BRACES.search(text))


def alternatives(text: str) -> list[str]:
    found = _BRACES.search(text)
    if found is None:
        return [text]
    if _BRACES.search(text, found.end()):
        raise ValueError(f"the pattern {text!r} has two lists in braces, and may have one")
    return [text[: found.start()] + x.strip() + text[found.end() :] for x in found[1].split(",")]


def matches(pattern: str, names: Collection[str]) -> Iterator[tuple[list[str], list[str]]]:
    """Each match: a name for each alternative, and the text of each star."""
    first, *rest = alternatives(pattern)
    for name in names:
        if (stars := _stars(first, name)) is not None:
            yield [name, *(filled(other, stars) for other in rest)], stars


def filled(pattern: str, stars: list[str]) -> str:
    pieces = pattern.split("*")
    if len(pieces) not in (1, len(stars) + 1):
        raise ValueError(f"{pattern!r} must have as many stars as the pattern that it goes with")
    return (
        "".join(piece + star for piece, star in zip(pieces, [*stars, ""], strict=False))
        if pieces[1:]
        else pattern
    )


def _stars(pattern: str, name: str) -> list[str] | None:
    """Each takes as little as it can."""
    first, *pieces = pattern.split("*")
    if not pieces:
        return [] if name == pattern else None
    if not name.startswith(first) or not name[len(first) :].endswith(pieces[-1]):
        return None
    rest, stars = name[len(first) : len(name) - len(pieces[-1])], []
    for piece in pieces[:-1]:
        if (at := rest.find(piece)) < 0:
            return None
        stars.append(rest[:at])
        rest = rest[at + len(piece) :]
    return [*stars, rest]
