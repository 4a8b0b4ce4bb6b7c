"""A factory for each of optax's that a rule's dialect names, with optax's own signature."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import optax

from lion_core._backend import DEFAULT, Rule

from .._engine.arguments import is_live
from .calls import MASKS, Meaning, meanings, stock_factory, transformation_for
from .transformation import REFUSALS, DropIn, warn_of_stock

Factory = Callable[..., optax.GradientTransformationExtraArgs]


def factories(rules: Mapping[str, type[Rule]]) -> dict[str, Factory]:
    """By the import path of optax's own, such as "optax.adam"."""
    return {path: _factory(path, own) for path, own in meanings(rules.values()).items()}


def _own_options(choices: list[Meaning]) -> list[str]:
    """Those that the factory takes whichever rule a call asks for."""
    free = [key for key in choices[0].options if all(key in each.options for each in choices)]
    return [key for key in free if key not in choices[0].usual]


def _factory(path: str, choices: list[Meaning]) -> Factory:
    (module, _, name), stock, options = (
        path.rpartition("."),
        stock_factory(path),
        _own_options(choices),
    )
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
        own = {key: value for key in options if (value := arguments.pop(key)) is not DEFAULT}
        theirs = stock(**arguments)
        try:
            ours = transformation_for(choices, arguments, own)
        except REFUSALS as refusal:
            if own:
                raise
            warn_of_stock(name, refusal, stacklevel=2)
            return theirs
        plain = {k: _plain(k, x) for k, x in arguments.items()}
        drop_in = DropIn(name, theirs, partial(stock, **plain), ours, extended=bool(own))
        return optax.GradientTransformationExtraArgs(drop_in.init, drop_in.update)

    summary = f"`{path}` in our engine. `lion_core.{choices[0].kind._name}` has the added options."
    factory.__name__ = factory.__qualname__ = name
    factory.__module__ = f"lion_jax.{module}"
    factory.__doc__ = f"{summary}\n\n{inspect.getdoc(stock)}"
    factory.__signature__ = signature  # type: ignore[attr-defined]
    return factory


def _plain(name: str, value: Any) -> Any:
    """An argument without its mask, schedule or array. A dtype can be called too."""
    return None if name in MASKS else 0.5 if is_live(value) and "dtype" not in name else value
