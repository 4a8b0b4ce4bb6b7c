"""From a rule's settings to the arguments of someone else's optimizer."""

import functools
import inspect
from collections.abc import Iterator
from inspect import Parameter
from typing import Any

from lion_core import Rule
from lion_core._frontend import (
    BUILT_IN,
    KERAS_CLIPS,
    USUAL,
    argument_names,
    foreign,
    hyperparameters,
    kind_and_limit,
)
from lion_core._util.checks import DEFAULT

_FOR_TORCH = [like for kind in BUILT_IN.values() for like in foreign.dialects_of(kind)]
#: The libraries with optimizers for each framework. Our adapter spells settings as the first does.
LIBRARIES = {
    "torch": tuple(dict.fromkeys(["torch", "timm", *_FOR_TORCH])),
    "keras": ("keras",),
    "jax": ("optax",),
}

#: optax's factories whose arguments their dialect does not describe.
OPTAX_BY_HAND = {"Adafactor": "optax.adafactor", "Muon": "optax.contrib.muon"}

_TIMM_CLIPS = {"global_norm": "max_grad_norm"}
_NAMED = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


def stock_path(kind: type[Rule], library: str) -> str:
    """The import path of a library's optimizer for a rule, or "" if it has none."""
    by_hand = OPTAX_BY_HAND.get(kind._name) if library == "optax" else None
    return (library in kind.dialects and (kind.dialects[library].optimizer or by_hand)) or ""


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


def lr_name(taken: dict[str, Parameter]) -> str | None:
    """The argument that stands for the lr, if there is one."""
    names = ["lr", *(usual["lr"][0] for usual in USUAL.values())]
    return next((name for name in names if name in taken), None)


def arguments(rule: Rule, taken: dict[str, Parameter]) -> Iterator[tuple[str, str, Any]]:
    """Each setting that has an argument in `taken`, with that argument's name and value."""
    free = dict(taken)
    # Our named values and records mean nothing to others, even under the same name.
    ours = (rule if rule._name in BUILT_IN else Rule)._settings()
    spellings = [argument_names(type(rule), library) for library in (*USUAL, *rule.dialects)]
    for setting in rule._settings():
        value = getattr(rule, setting)
        hypers = hyperparameters(setting, value)
        portable = hypers or isinstance(value, bool) or setting not in ours
        portable = portable or (setting == "warmup_steps" and value)
        for names in [(setting,), tuple(hypers), *(each[setting] for each in spellings)]:
            given = zip(names, value if names[1:] else [value], strict=False)
            usable = [(n, x) for n, x in given if n in free and (portable or _is_ours(free[n]))]
            yield from ((setting, free.pop(name).name, x) for name, x in usable)
            if usable:
                break
    if rule.clip and not ("clip" in taken and _is_ours(taken["clip"])):
        kind, limit = kind_and_limit(rule.clip)
        clips = [each[kind] for each in (KERAS_CLIPS, _TIMM_CLIPS) if each.get(kind) in free]
        yield from (("clip", name, limit) for name in clips[:1])


def _is_ours(argument: Parameter) -> bool:
    return argument.default is DEFAULT
