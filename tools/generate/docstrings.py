"""The prose of a docstring, and what it says of each argument or attribute."""

import inspect
import re
from typing import Any, NamedTuple


class Parsed(NamedTuple):
    """Each paragraph is one line, or a list. Examples and indented formulas are left out."""

    paragraphs: list[str]
    fields: dict[str, str]
    outcomes: dict[str, str]  # By "Returns", or "Raises" and an exception.


def parsed(thing: Any) -> Parsed:
    found = Parsed([], {}, {})
    for block in inspect.cleandoc(thing.__doc__ or "").split("\n\n"):
        heading, _, rest = block.partition("\n")
        if heading == "Returns:":
            found.outcomes["Returns"] = _line(rest)
        elif heading == "Raises:":
            found.outcomes.update({f"Raises {name}": text for name, text in _fields(rest).items()})
        elif heading in ("Args:", "Attributes:"):
            found.fields.update(_fields(rest))
        elif block and not block.startswith((">>>", " ", "Example:")):
            found.paragraphs.append("\n".join(map(_line, re.split(r"\n(?=- )", block))))
    return found


def _fields(text: str) -> dict[str, str]:
    _, *parts = re.split(r"^    ([*\w]+): ", text, flags=re.MULTILINE)
    return dict(zip(parts[::2], map(_line, parts[1::2]), strict=True))


def _line(text: str) -> str:
    return " ".join(text.split())
