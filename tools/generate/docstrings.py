"""The prose of a docstring, and what it says of each argument or attribute."""

import inspect
import re
from typing import Any, NamedTuple


class Parsed(NamedTuple):
    """Each text is one line. Examples and indented formulas are left out."""

    paragraphs: list[str]
    fields: dict[str, str]


def parsed(thing: Any) -> Parsed:
    found = Parsed([], {})
    for block in inspect.cleandoc(thing.__doc__ or "").split("\n\n"):
        heading, _, rest = block.partition("\n")
        if heading in ("Args:", "Attributes:"):
            _, *parts = re.split(r"^    (\w+): ", rest, flags=re.MULTILINE)
            found.fields.update(zip(parts[::2], map(_line, parts[1::2]), strict=True))
        elif block and not block.startswith((">>>", " ", "Example:")):
            found.paragraphs.append(_line(block))
    return found


def _line(text: str) -> str:
    return " ".join(text.split())
