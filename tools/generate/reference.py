"""docs/reference/api.md: each public function and class, from its signature and docstring."""

import importlib
import inspect
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from lion_core import Rule
from lion_core._define.registry import BUILT_IN

from . import docstrings

_HEAD = """# API reference

Generated from the docstrings. [The rules](rules.md) has the optimizers, each of which is also a
class in `lion_torch` and `lion_tf`, and a function in `lion_jax`.
`lion-suite COMMAND --help` describes each command."""
_MODULES = (
    "lion_core",
    "lion_core.extend",
    "lion_torch",
    "lion_jax",
    "lion_tf",
    "lion_conformance",
)


def page() -> str:
    seen: list[Any] = []
    sections, rules = [_HEAD], {name.lower() for name in BUILT_IN}
    for name in _MODULES:
        module, lines = importlib.import_module(name), []
        for key in module.__all__:
            thing = getattr(module, key)
            is_rule = key.lower() in rules and (inspect.isclass(thing) or name == "lion_jax")
            if _is_ours(thing) and not is_rule and thing not in seen:
                seen.append(thing)
                lines += _entry(f"**`{key}{_signature(thing)}`**", thing, "")
                lines += _members(thing) if inspect.isclass(thing) else []
        sections += [f"## {name}", "\n".join(lines)]
    return "\n\n".join(sections) + "\n"


def _is_ours(thing: Any) -> bool:
    return (inspect.isclass(thing) or inspect.isroutine(thing)) and "lion_" in (
        getattr(thing, "__module__", None) or ""
    )


def _members(kind: type) -> Iterator[str]:
    """Its documented methods and properties, without those that it has as a `Rule`."""
    for key in sorted(dir(kind)):
        member = inspect.getattr_static(kind, key)
        is_inherited = kind is not Rule and issubclass(kind, Rule) and hasattr(Rule, key)
        if key.startswith("_") or is_inherited or not member.__doc__:
            continue
        if isinstance(member, property | cached_property):
            yield from _entry(f"`.{key}`", member, "  ")
        elif _is_ours(method := getattr(kind, key, None)):
            yield from _entry(f"`.{key}{_signature(method)}`", method, "  ")


def _entry(title: str, thing: Any, indent: str) -> Iterator[str]:
    paragraphs, fields = docstrings.parsed(thing)
    yield f"{indent}- {title} {' '.join(paragraphs)}"
    yield from (f"{indent}  - *{name}*: {text}" for name, text in fields.items())


def _signature(thing: Any) -> str:
    """Without annotations. A class that users do not build shows none."""
    if inspect.isclass(thing) and (thing.__init__.__doc__ or "").startswith("Private"):
        return ""
    signature = inspect.signature(thing)
    kept = [
        x.replace(annotation=x.empty)
        for x in signature.parameters.values()
        if x.name not in ("self", "cls") and not x.name.startswith("_")
    ]
    return str(inspect.Signature(kept))
