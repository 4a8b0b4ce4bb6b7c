"""Writing the call that builds an optimizer, as each framework spells it."""

from collections.abc import Iterable, Mapping
from typing import Any

from lion_core import Clip, NoDecay, Rule, Schedule

_WIDTH = 88

#: Each framework's names for the settings that it spells differently, and for the two betas.
_SPELLINGS: dict[str, dict[str, Any]] = {
    "torch": {},
    "keras": {
        "lr": "learning_rate",
        "betas": ("beta_1", "beta_2"),
        "eps": "epsilon",
        "alpha": "rho",
    },
    "jax": {"lr": "learning_rate", "betas": ("b1", "b2")},
}
_OPTAX_RMSPROP = {
    "alpha": "decay",
    "decay": "weight_decay_mode",
    "eps_in_root": "eps_in_sqrt",
    "initial_accumulator_value": "initial_scale",
}
_PACKAGES = {"torch": "lion_torch", "keras": "lion_tf", "jax": "lion_jax"}


def ours(rule: Rule, framework: str) -> str:
    """Code that builds the rule with our adapter."""
    package, settings = _PACKAGES[framework], rule._arguments()
    if isinstance(rule.slot_dtype, tuple):
        settings["slot_dtype"] = dict(rule.slot_dtype)
    arguments = written(spelled(settings, rule, framework))
    if framework == "torch":
        named = rule.no_decay and rule.no_decay.names
        arguments.insert(0, "model.named_parameters()" if named else "model.parameters()")
    name = rule._name.lower() if framework == "jax" else rule._name
    records = ["lion_core"] if any(map(_is_record, settings.values())) else []
    return script([*records, package], f"{package}.{name}", arguments)


def spelled(settings: Mapping[str, Any], rule: Rule, framework: str) -> dict[str, Any]:
    """Some of a rule's settings under a framework's names."""
    names = _SPELLINGS[framework]
    if (framework, rule._name) == ("jax", "RMSprop"):
        names = names | _OPTAX_RMSPROP
    arguments: dict[str, Any] = {}
    for setting, value in settings.items():
        name = names.get(setting, setting)
        arguments |= (
            dict(zip(name, value, strict=True)) if isinstance(name, tuple) else {name: value}
        )
    return arguments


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
