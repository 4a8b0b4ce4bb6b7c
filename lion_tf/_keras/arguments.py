"""Between a rule's settings and the arguments of a Keras optimizer."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypedDict

import keras

from lion_core import Clip, Rule
from lion_core._frontend import KERAS_CLIPS, spelling
from lion_core._util.checks import DEFAULT, Several, fraction, live

from .._backends import BACKEND
from .variables import is_variable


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


def _argument_names(kind: type[Rule]) -> dict[str, str]:
    """Each argument that describes a rule of this kind, and what `spelling` calls it.

    A user's setting with a name that the optimizer needs, such as `iterations`, ends in "_" here.
    """
    spelled = spelling.argument_names(kind, "keras")
    taken = {*dir(keras.optimizers.Optimizer), *KerasOptions.__annotations__}
    taken |= {"built", "exclusions", "rule"}
    found = {"learning_rate": spelled.pop("lr")[0], "like": "like"}
    for name in (name for names in spelled.values() for name in names):
        own = name
        while own in taken or own in found:
            own += "_"
        found[own] = name
    return found | {name: name for name in KERAS_CLIPS.values()}


argument_names: Callable[..., dict[str, str]] = cache(_argument_names)


def to_arguments(settings: Mapping[str, Any], kind: type[Rule]) -> dict[str, Any]:
    """Every argument of `argument_names`, from a rule's fields or from its JSON form."""
    spelled, clip = spelling.to_arguments(kind, "keras", settings), settings["clip"] or {}
    limits = vars(clip) if isinstance(clip, Clip) else clip
    arguments = {own: spelled.get(name) for own, name in argument_names(kind).items()}
    return arguments | {"clip": None} | {x: limits.get(k) for k, x in KERAS_CLIPS.items()}


def to_rule(arguments: Mapping[str, Any], kind: type[Rule]) -> Rule:
    """The rule that the arguments describe. An error names the argument as Keras spells it."""
    for name, value in arguments.items():
        if is_variable(value):
            raise TypeError(f"{name} must be a number: a variable would be read only once")
    rest, names = dict(arguments), argument_names(kind)
    limits = {k: rest.pop(name, None) for k, name in KERAS_CLIPS.items()}
    limits = {k: limit for k, limit in limits.items() if limit is not None and limit is not DEFAULT}
    if len(limits) + (rest.get("clip") not in (None, DEFAULT)) > 1:
        raise ValueError(f"give only one of clip, {', '.join(KERAS_CLIPS.values())}")
    if rest["weight_decay"] is None:
        rest["weight_decay"] = 0.0
    with spelling.errors_spelled(kind, "keras"):
        settings = spelling.to_settings(kind, "keras", {names[k]: x for k, x in rest.items()})
        if limits:
            settings["clip"] = Clip(**limits)
        return kind(**settings)


def rule_lr(present: Any) -> float:
    """An optimizer's present lr as a rule holds it."""
    lr: float = live(float(BACKEND.known(present)))
    return lr


def from_older_lion(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Lion's arguments, with `lr` and `betas` moved to their Keras names."""
    if arguments["use_triton"]:
        raise ValueError("use_triton=True is for lion_torch; Keras has no Triton kernel")
    moved = dict(arguments)
    for old in (name for name in ("lr", "betas") if arguments[name] is not DEFAULT):
        value = Several(fraction, 2)(old, arguments[old]) if old == "betas" else [arguments[old]]
        for name, given in zip(spelling.USUAL["keras"][old], value, strict=True):
            if arguments[name] is not DEFAULT:
                raise ValueError(f"give {name} or {old}, not both")
            moved[name] = given
    return moved
