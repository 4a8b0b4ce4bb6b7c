"""From a rule's settings to the arguments of someone else's optimizer."""

import functools
import inspect
from collections.abc import Iterator
from inspect import Parameter
from typing import Any

from lion_core import Rule
from lion_core._clip import kind_and_limit
from lion_core._util.checks import DEFAULT

#: What other libraries call a setting, beside our own name for it.
SPELLINGS = {
    "lr": ("learning_rate",),
    "beta1": ("beta_1", "b1"),
    "beta2": ("beta_2", "b2"),
    "eps": ("epsilon",),
    "alpha": ("rho", "decay"),
    "eps_in_root": ("eps_in_sqrt",),
    "initial_accumulator_value": ("initial_scale",),
    "lr_in_buffer": ("lr_in_momentum",),
    "caution_factor": ("cautious_factor",),
    "cautious_decay": ("cautious_wd",),
}
KERAS_CLIPS = {"value": "clipvalue", "norm": "clipnorm", "global_norm": "global_clipnorm"}
_TIMM_CLIPS = {"global_norm": "max_grad_norm"}
_NAMED = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


def parameters(target: Any) -> dict[str, Parameter]:
    """What a callable takes by name, less what a `partial` has bound.

    A class that passes `**kwargs` on also takes the arguments of its bases.
    """
    if isinstance(target, functools.partial):
        free = list(parameters(target.func).items())[len(target.args) :]
        return {name: about for name, about in free if name not in target.keywords}
    found: dict[str, Parameter] = {}
    for signature in _signatures(target):
        for about in signature:
            if about.kind in _NAMED:
                found.setdefault(about.name, about)
        if not any(about.kind is Parameter.VAR_KEYWORD for about in signature):
            break
    return found


def _signatures(target: Any) -> Iterator[list[Parameter]]:
    yield list(inspect.signature(target).parameters.values())
    for base in target.__mro__[1:] if isinstance(target, type) else ():
        if base is not object and "__init__" in vars(base):
            inherited = list(inspect.signature(base).parameters.values())
            yield [x for x in inherited if x.default is not Parameter.empty or x.kind not in _NAMED]


def name_for(setting: str, taken: dict[str, Parameter]) -> str | None:
    """The argument that stands for a setting, if there is one."""
    return next((name for name in (setting, *SPELLINGS.get(setting, ())) if name in taken), None)


def arguments(rule: Rule, taken: dict[str, Parameter]) -> dict[str, tuple[str, Any]]:
    """For each of the rule's settings that has an argument in `taken`, its name and value."""
    values = {setting: getattr(rule, setting) for setting in rule._settings()}
    if "betas" not in taken and "betas" in values:
        values["beta1"], values["beta2"] = values.pop("betas")
    found = {}
    for setting, value in values.items():
        name = name_for(setting, taken)
        # Our named values and records mean nothing to others, even under the same name.
        portable = isinstance(value, bool | float) or setting == "betas"
        if name is not None and (portable or taken[name].default is DEFAULT):
            found[setting] = name, value
    if rule.clip and "clip" not in found:
        kind, limit = kind_and_limit(rule.clip)
        spellings = [clips[kind] for clips in (KERAS_CLIPS, _TIMM_CLIPS) if kind in clips]
        if names := [name for name in spellings if name in taken]:
            found["clip"] = names[0], limit
    return found
