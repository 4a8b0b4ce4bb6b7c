"""Writes all that derives from the files in lion_core/_rules. Run `python -m tools.generate`."""

import importlib
import pkgutil
from pathlib import Path

from lion_core import _rules

from . import commands, differences, reference, rules_page, signatures

ROOT = Path(__file__).parents[2]


def texts() -> dict[Path, str]:
    """Each generated source file and page, as it should be."""
    for module in pkgutil.iter_modules(_rules.__path__):  # A new rule is not exported yet.
        importlib.import_module(f"{_rules.__name__}.{module.name}")
    found = signatures.sources() | signatures.torch_stub()
    found["docs/reference/commands.md"] = commands.page()
    found["docs/reference/differences.md"] = differences.page()
    found["docs/reference/api.md"] = reference.page()
    found["docs/reference/rules.md"] = signatures.ruff(["format"], "rules.md", rules_page.page())
    return {ROOT / name: text for name, text in found.items()}
