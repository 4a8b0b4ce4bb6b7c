"""A package's public names: those that it imports at their first use, and their `__module__`."""

import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any


def doors(
    package: str, homes: Mapping[str, str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`, from the module that holds each name."""

    def attribute(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(homes[name]), name)

    def names() -> list[str]:
        """Without one that `__all__` leaves out: `help` would import what it needs."""
        known = vars(sys.modules[package])
        return sorted({*known, *homes.keys() & known.get("__all__", homes)})

    return attribute, names


def adopt(namespace: Mapping[str, Any]) -> None:
    """Make a public module the `__module__` of its classes. Pickles then name no private module."""
    for name in namespace["__all__"]:
        if isinstance(kind := namespace.get(name), type) and "._" in kind.__module__:
            kind.__module__ = namespace["__name__"]
