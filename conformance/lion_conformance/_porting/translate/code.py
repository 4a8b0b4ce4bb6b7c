"""Writing the call that builds an optimizer, as each framework spells it."""

from collections.abc import Iterable, Mapping
from typing import Any

from lion_core import Clip, NoDecay, Rule, Schedule
from lion_core._define.registry import BUILT_IN
from lion_core._define.spelling import to_arguments

from ..._common.targets.spelling import LIBRARIES

_WIDTH = 88
_PACKAGES = {"torch": "lion_torch", "keras": "lion_tf", "jax": "lion_jax"}


def ours(rule: Rule, framework: str) -> str:
    """Code that builds the rule with our adapter."""
    package, settings = _PACKAGES[framework], rule._arguments()
    if isinstance(rule.slot_dtype, tuple):
        settings["slot_dtype"] = dict(rule.slot_dtype)
    modules = ["lion_core", package] if any(map(_is_record, settings.values())) else [package]
    named = rule.no_decay and rule.no_decay.names
    params = [f"model.{'named_' if named else ''}parameters()"] if framework == "torch" else []
    if rule._name in BUILT_IN:
        name = rule._name.lower() if framework == "jax" else rule._name
        arguments = written(to_arguments(type(rule), LIBRARIES[framework][0], settings))
        return script(modules, f"{package}.{name}", [*params, *arguments])
    module, name = type(rule).__module__, type(rule).__qualname__
    if module == "__main__" or "<locals>" in name:  # No import reaches it.
        name = type(rule).__name__
    else:
        modules, name = [*modules, module], f"{module}.{name}"
    built = f"{name}({', '.join(written(settings))})"
    return script(modules, f"{package}.from_rule", [built, *params])


def written(arguments: Mapping[str, Any]) -> list[str]:
    return [
        f"{name}={'lion_core.' if _is_record(value) else ''}{value!r}"
        for name, value in arguments.items()
    ]


def script(modules: Iterable[str], function: str, arguments: list[str]) -> str:
    """Imports, and the assignment of a call to `optimizer`."""
    line = f"optimizer = {function}({', '.join(arguments)})"
    if len(line) > _WIDTH:
        line = "\n".join([f"optimizer = {function}(", *(f"    {x}," for x in arguments), ")"])
    return "\n".join([*(f"import {module}" for module in modules), "", line])


def _is_record(value: Any) -> bool:
    return isinstance(value, Clip | NoDecay | Schedule)
