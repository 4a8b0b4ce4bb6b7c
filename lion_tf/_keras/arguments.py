"""Between a rule's settings and the arguments of a Keras optimizer."""

import re
from collections.abc import Mapping
from typing import Any, TypedDict

import keras
import tensorflow as tf

from lion_core import Clip, Rule
from lion_core._util.checks import DEFAULT, Several, fraction

#: Keras's name for each setting that it spells differently. `betas` and `clip` have several.
_SPELLING = {"lr": "learning_rate", "eps": "epsilon", "alpha": "rho"}
_BETAS = ("beta_1", "beta_2")
_CLIPS = {"value": "clipvalue", "norm": "clipnorm", "global_norm": "global_clipnorm"}

_NAMES_IN_ERRORS = {
    **_SPELLING,
    **{f"betas[{at}]": name for at, name in enumerate(_BETAS)},
    **{f"clip.{kind}": name for kind, name in _CLIPS.items()},
}


class KerasOptions(TypedDict, total=False):
    """What every Keras optimizer takes."""

    clipnorm: float | None
    clipvalue: float | None
    global_clipnorm: float | None
    use_ema: bool
    ema_momentum: float
    ema_overwrite_frequency: int | None
    loss_scale_factor: float | None
    gradient_accumulation_steps: int | None
    name: str | None


def argument_names(kind: type[Rule]) -> list[str]:
    """The arguments that describe a rule of this kind."""
    names = ["like", *_CLIPS.values()]
    for setting in kind._settings():
        names += _BETAS if setting == "betas" else [_SPELLING.get(setting, setting)]
    return names


def to_arguments(settings: Mapping[str, Any], kind: type[Rule]) -> dict[str, Any]:
    """Every argument of `argument_names`, from a rule's fields or from its JSON form."""
    arguments = {_SPELLING.get(name, name): settings[name] for name in ("like", *kind._settings())}
    if "betas" in arguments:
        arguments |= zip(_BETAS, arguments.pop("betas"), strict=True)
    clip = arguments["clip"] or {}
    limits = vars(clip) if isinstance(clip, Clip) else clip
    return {**arguments, "clip": None, **{new: limits.get(old) for old, new in _CLIPS.items()}}


def to_rule(arguments: Mapping[str, Any], kind: type[Rule]) -> Rule:
    """The rule that the arguments describe. An error names the argument as Keras spells it."""
    for name, value in arguments.items():
        if isinstance(value, tf.Variable | keras.Variable):
            raise TypeError(f"{name} must be a number: a variable would be read only once")
    try:
        return kind(**_settings(arguments, kind))
    except (TypeError, ValueError) as error:
        respelled = re.sub(r"^\S+", lambda word: _NAMES_IN_ERRORS.get(word[0], word[0]), str(error))
        raise type(error)(respelled) from None


def rule_lr(live: Any) -> float:
    """An optimizer's present lr as a rule holds it: 0 if a schedule has rounded it below that."""
    return max(float(tf.convert_to_tensor(live)), 0.0)


def from_older_lion(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Lion's arguments, with `lr` and `betas` moved to their Keras names."""
    if arguments["use_triton"]:
        raise ValueError("use_triton=True is for lion_torch; in TensorFlow, XLA compiles the step")
    moved = {}
    if arguments["lr"] is not DEFAULT:
        moved["learning_rate"] = arguments["lr"]
    if arguments["betas"] is not DEFAULT:
        moved |= zip(_BETAS, Several(fraction, 2)("betas", arguments["betas"]), strict=True)
    for name in moved:
        if arguments[name] is not DEFAULT:
            raise ValueError(f"give {name} or {'betas' if name in _BETAS else 'lr'}, not both")
    return {**arguments, **moved}


def _settings(arguments: Mapping[str, Any], kind: type[Rule]) -> dict[str, Any]:
    names = ("like", *kind._settings())
    settings = {name: arguments.get(_SPELLING.get(name, name), DEFAULT) for name in names}
    if settings["weight_decay"] is None:
        settings["weight_decay"] = 0.0
    if "betas" in settings:
        settings["betas"] = [arguments[name] for name in _BETAS]
        for at, beta in enumerate(settings["betas"]):
            if beta is DEFAULT:
                settings["betas"][at] = vars(kind(like=settings["like"]))["betas"][at]
    limits = {old: arguments[new] for old, new in _CLIPS.items() if arguments.get(new) is not None}
    if len(limits) + (settings["clip"] not in (None, DEFAULT)) > 1:
        raise ValueError(f"give only one of clip, {', '.join(_CLIPS.values())}")
    if limits:
        settings["clip"] = Clip(**limits)
    return settings
