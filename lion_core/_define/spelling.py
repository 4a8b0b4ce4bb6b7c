"""A rule's settings under the names that Keras, optax and the others give their arguments."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from .._util.checks import DEFAULT
from .definition import Definition
from .dialect import Dialect
from .registry import BUILT_IN
from .settings import numbers_in

#: The names that a library uses in every optimizer. A pair takes two arguments.
USUAL: dict[str, dict[str, tuple[str, ...]]] = {
    "keras": {"lr": ("learning_rate",), "betas": ("beta_1", "beta_2"), "eps": ("epsilon",)},
    "optax": {"lr": ("learning_rate",), "betas": ("b1", "b2")},
}
#: Keras's argument for each kind of `Clip`.
KERAS_CLIPS = {"value": "clipvalue", "norm": "clipnorm", "global_norm": "global_clipnorm"}
#: optax's arguments for the dtype of one slot.
OPTAX_SLOT_DTYPES = {
    "mu_dtype": "exp_avg",
    "accumulator_dtype": "momentum_buffer",
    "state_dtype": "z",
}


def argument_names(kind: type[Definition], library: str) -> dict[str, tuple[str, ...]]:
    """For each setting its one argument, or one for each of its values."""
    settings, own = kind._settings(), kind.dialects.get(library, Dialect()).names
    names: dict[str, tuple[str, ...]] = {name: (own.get(name, name),) for name in settings}
    for name, usual in USUAL.get(library, {}).items():
        free = name in settings and name not in own and settings.keys().isdisjoint(usual)
        length = getattr(settings[name].check, "length", 1) if free else 0
        if (name, length) == ("betas", 3) and kind in BUILT_IN.values():  # Users' keep "betas".
            usual += (usual[0].replace("1", "3"),)
        if len(usual) == length:
            names[name] = usual
    return names


def factory_name(kind: type[Definition]) -> str:
    """Its name in `lion_jax`, which has underscores where optax's has."""
    theirs = (kind.dialects.get("optax", Dialect()).optimizer or "").rpartition(".")[2]
    return theirs if theirs.replace("_", "") == kind._name.lower() else kind._name.lower()


def stock_settings(kind: type[Definition], library: str) -> list[str]:
    """The settings that the library's own optimizer has an argument for."""
    return [name for name in kind.dialects[library].arguments.split() if name in kind._settings()]


def to_arguments(
    kind: type[Definition], library: str, settings: Mapping[str, Any]
) -> dict[str, Any]:
    """Keys that are no setting, such as "like", stay as they are."""
    arguments: dict[str, Any] = {}
    spelled = argument_names(kind, library)
    for setting, value in settings.items():
        names = spelled.get(setting, (setting,))
        arguments |= zip(names, value if names[1:] else [value], strict=True)
    return arguments


def to_settings(
    kind: type[Definition], library: str, arguments: Mapping[str, Any]
) -> dict[str, Any]:
    """The inverse of `to_arguments`, without what is `DEFAULT`. Half a pair is filled up."""
    rest = {name: value for name, value in arguments.items() if value is not DEFAULT}
    settings = {}
    for setting, names in argument_names(kind, library).items():
        if rest.keys() & names:
            usual = (kind._defaults() | kind._preset(rest.get("like")))[setting]
            pair = names[1:] and [rest.pop(name, x) for name, x in zip(names, usual, strict=True)]
            settings[setting] = pair or rest.pop(names[0])
    return rest | settings


@contextmanager
def errors_spelled(kind: type[Definition], library: str) -> Iterator[None]:
    """A complaint about a setting names the argument as the caller wrote it."""
    try:
        yield
    except (TypeError, ValueError) as error:
        names = {f"clip.{k}": name for k, name in KERAS_CLIPS.items() if library == "keras"}
        for setting, own in argument_names(kind, library).items():
            names |= {f"{setting}[{at}]" if own[1:] else setting: x for at, x in enumerate(own)}
        message = re.sub(r"^\S+(?= must)", lambda word: names.get(word[0], word[0]), str(error))
        raise type(error)(message) from None


def hyperparameter_names(rule: Definition) -> dict[str, str]:
    """For each of optax's arguments that is one number, its name in `rule._hypers`."""
    names: dict[str, str] = {}
    for setting, arguments in argument_names(type(rule), "optax").items():
        if len(own := numbers_in(setting, getattr(rule, setting))) == len(arguments):
            names |= zip(arguments, own, strict=True)
    return names
