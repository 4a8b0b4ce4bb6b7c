"""A factory for each of optax's that a rule computes, with optax's own signature."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import optax

from lion_core import Adafactor, Muon, Rule, Schedule
from lion_core._frontend import scheduled, spelling
from lion_core._util.checks import DEFAULT

from .._engine.transformation import Transformation
from .._engine.unsupported import UnsupportedError
from . import along_axes, schedule_free
from .calls import Meaning, defaults_of, meanings, plainly, stock_factory, transformation_for
from .fallback import DropIn, extends, warn_of_stock
from .layout import StockLayout

Factory = Callable[..., optax.GradientTransformationExtraArgs]
#: From optax's transformation, all of its arguments, and the options of ours that were given.
Serve = Callable[[Any, dict[str, Any], dict[str, Any]], Any]


def factories(rules: Mapping[str, type[Rule]]) -> dict[str, Factory]:
    """By the import path of optax's own, such as "optax.adam"."""
    known = meanings(rules.values())
    found = {
        path: _factory(path, own[0].kind, _own_options(own), partial(_serve, path, own))
        for path, own in known.items()
    }
    if own := known.get(path := "optax.contrib.schedule_free_adamw"):
        serve = partial(schedule_free.serve, partial(_serve, path, own))
        found[path] = _factory(path, own[0].kind, _own_options(own), serve)
        if defaults_of(stock_factory(path))["warmup_steps"] == 0:  # optax 0.2.3's has Adam's state.
            del found[path]
    if Adafactor in rules.values():
        options = along_axes.adafactor_options()
        found["optax.adafactor"] = _factory(
            "optax.adafactor", Adafactor, options, along_axes.adafactor
        )
    muon = stock_factory("optax.contrib.muon")
    if Muon in rules.values() and muon and defaults_of(muon).keys() >= along_axes.MUON_ARGUMENTS:
        serve = partial(along_axes.muon, partial(_serve, "optax.adamw", known["optax.adamw"]))
        found["optax.contrib.muon"] = _factory("optax.contrib.muon", Muon, ["rounding"], serve)
    return dict(sorted(found.items()))


def _serve(
    path: str, choices: list[Meaning], theirs: Any, arguments: dict[str, Any], own: dict[str, Any]
) -> Transformation:
    plain = plainly(stock_factory(path), arguments)
    layout = StockLayout(path.rpartition(".")[2], theirs, plain, extends(own))
    return replace(transformation_for(choices, arguments, own), layout=layout)


def _own_options(choices: list[Meaning]) -> list[str]:
    """Those that the factory takes whichever rule a call asks for."""
    free = [key for key in choices[0].options if all(key in each.options for each in choices)]
    # With a `growth_rate`, Prodigy's `d` falls behind `d_max`, but optax's state has one of them.
    return [key for key in free if key not in (*choices[0].usual, "growth_rate")]


def _factory(path: str, kind: type[Rule], options: list[str], serve: Serve) -> Factory:
    (module, _, name), stock = path.rpartition("."), stock_factory(path)
    signature = inspect.signature(stock)
    # `inject_hyperparams` would put a default that is a number into the state.
    added = [inspect.Parameter(x, inspect.Parameter.KEYWORD_ONLY, default=DEFAULT) for x in options]
    signature = signature.replace(parameters=[*signature.parameters.values(), *added])

    def factory(*args: Any, **kwargs: Any) -> optax.GradientTransformationExtraArgs:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{name}(): {error}") from None
        bound.apply_defaults()
        arguments = bound.arguments
        given = {key: x for key, x in arguments.items() if isinstance(x, Schedule)}
        scheduled.refuse_in_drop_in(given, f"lion_jax.{spelling.factory_name(kind)}")
        own = {key: value for key in options if (value := arguments.pop(key)) is not DEFAULT}
        theirs = stock(**arguments)
        try:
            ours = serve(theirs, arguments, own)
        except UnsupportedError as refusal:
            if extends(own):
                raise
            warn_of_stock(name, refusal)
            return theirs
        drop_in = DropIn(name, ours, None if extends(own) else theirs)
        return optax.GradientTransformationExtraArgs(ours.init, drop_in.update)

    summary = f"`{path}` in our engine. `lion_core.{kind._name}` describes any added options."
    factory.__name__ = factory.__qualname__ = name
    factory.__module__ = f"lion_jax.{module}"
    factory.__doc__ = f"{summary}\n\n{inspect.getdoc(stock)}"
    factory.__signature__ = signature  # type: ignore[attr-defined]
    return factory
