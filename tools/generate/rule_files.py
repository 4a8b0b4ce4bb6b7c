"""The source of the built-in rules. `inspect` cannot find it, since their module is public."""

import ast
from pathlib import Path

from lion_core import _rules


def classes() -> dict[str, tuple[str, ast.ClassDef]]:
    """By name, each class's module in `lion_core._rules` and its definition, parsed anew."""
    return {
        node.name: (path.stem, node)
        for path in Path(_rules.__file__).parent.glob("*.py")
        for node in ast.parse(path.read_text(encoding="utf-8")).body
        if isinstance(node, ast.ClassDef)
    }
