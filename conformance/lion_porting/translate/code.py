"""Writing the call that builds an optimizer, as each framework spells it."""

from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

from lion_conformance._common.targets.spelling import LIBRARIES
from lion_core import Clip, NoDecay, Part, Partition, Rule, Schedule
from lion_core._frontend import BUILT_IN, factory_name, to_arguments

_WIDTH = 88
_PACKAGES = {"torch": "lion_torch", "keras": "lion_tf", "jax": "lion_jax"}


def ours(rule: Rule, framework: str) -> str:
    """Code that builds the rule with our adapter."""
    package, settings = _PACKAGES[framework], _settings(rule)
    modules = ["lion_core", package] if any(map(_is_record, settings.values())) else [package]
    parts = rule.parts if isinstance(rule, Partition) else ()
    rules = [rule, *(part.rule for part in parts)]
    named = any(x.names for x in parts) or any(x.no_decay and x.no_decay.names for x in rules)
    params = [f"model.{'named_' if named else ''}parameters()"] if framework == "torch" else []
    if rule._name in BUILT_IN:
        name = factory_name(type(rule)) if framework == "jax" else rule._name
        arguments = written(to_arguments(type(rule), LIBRARIES[framework][0], settings))
        return script(modules, f"{package}.{name}", [*params, *arguments])
    homes = [type(x).__module__ for x in rules if "." in _class_of(x)]
    modules = list(dict.fromkeys([*(["lion_core"] if parts else []), *modules, *homes]))
    return script(modules, f"{package}.from_rule", [_expression(rule), *params])


def written(arguments: Mapping[str, Any]) -> list[str]:
    return [f"{name}={_expression(value)}" for name, value in arguments.items()]


def _expression(value: Any) -> str:
    if isinstance(value, Rule):
        return f"{_class_of(value)}({', '.join(written(_settings(value)))})"
    if _is_record(value):
        found = {x.name: getattr(value, x.name) for x in fields(value)}
        given = {x.name: found[x.name] for x in fields(value) if found[x.name] != x.default}
        return f"lion_core.{type(value).__name__}({', '.join(written(given))})"
    if isinstance(value, tuple) and any(map(_is_record, value)):
        return f"[{', '.join(map(_expression, value))}]"
    return repr(value)


def _settings(rule: Rule) -> dict[str, Any]:
    settings = rule._arguments()
    if isinstance(rule.slot_dtype, tuple):
        settings["slot_dtype"] = dict(rule.slot_dtype)
    return settings


def _class_of(rule: Rule) -> str:
    module, name = type(rule).__module__, type(rule).__qualname__
    if module == "__main__" or "<locals>" in name:  # No import reaches it.
        return type(rule).__name__
    return f"{module}.{name}"


def script(modules: Iterable[str], function: str, arguments: list[str]) -> str:
    """Imports, and the assignment of a call to `optimizer`."""
    line = f"optimizer = {function}({', '.join(arguments)})"
    if len(line) > _WIDTH:
        line = "\n".join([f"optimizer = {function}(", *(f"    {x}," for x in arguments), ")"])
    return "\n".join([*(f"import {module}" for module in modules), "", line])


def _is_record(value: Any) -> bool:
    return isinstance(value, Clip | NoDecay | Part | Schedule)
