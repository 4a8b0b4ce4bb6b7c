"""The variables of a model that an optimizer trains, with the name and the rule of each."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import keras

from lion_core import Rule
from lion_core._frontend import resolve
from lion_porting.mapping.known import Known, in_turn
from lion_tf._keras.front_end import FrontEnd
from lion_tf._keras.variables import describe, is_updated, path_of


class Module(Protocol):
    """A Keras model or layer, or a `tf.Module`."""

    @property
    def trainable_variables(self) -> Sequence[Any]: ...


Model: TypeAlias = Module | Mapping[str, Any] | Sequence[Any]

#: By the name of a layer's class, or of a base.
_LAYOUTS = {"BaseConvTranspose": "adjoint", "BaseConv": "inputs_first", "Dense": "inputs_first"}


def named_variables(model: Any) -> dict[str, Any]:
    """Paths need not differ, so a second "dense/kernel" is called "dense/kernel#2"."""
    if isinstance(model, Mapping):
        return dict(model)
    if not (_is_module(model) or isinstance(model, list | tuple)):
        raise TypeError(f"model must be a model or its variables, got {type(model).__name__}")
    seen: Counter[str] = Counter()
    named = {}
    for variable in model if isinstance(model, list | tuple) else model.variables:
        path = path_of(variable)
        seen[path] += 1
        named[path if seen[path] == 1 else f"{path}#{seen[path]}"] = variable
    return named


def trained_variables(optimizer: Any, model: Any) -> dict[str, Any]:
    """The variables that the optimizer trains or will be built for, in its order and by name."""
    named = named_variables(model)
    trainable = model.trainable_variables if _is_module(model) else named.values()
    if not named:
        raise ValueError("the model has no variables: build it first")
    names = {optimizer._var_key(variable): name for name, variable in named.items()}
    found = {}
    for variable in optimizer._trainable_variables if optimizer.built else trainable:
        path = path_of(variable)
        if optimizer._var_key(variable) not in names:
            raise ValueError(f"the optimizer's variable {path!r} is not one of the model's")
        found[names[optimizer._var_key(variable)]] = variable
    return found


def variable_rules(optimizer: Any, rule: Rule, variables: Mapping[str, Any]) -> dict[str, Rule]:
    """The rule of each variable that has one. Without an optimizer, none is excluded."""
    listed = list(variables.values())
    paths, shapes = [path_of(v) for v in listed], [describe(v).shape for v in listed]
    rules = resolve(rule, paths, shapes, optimizer and _excluded(optimizer, listed))
    named = zip(variables.items(), rules, strict=True)
    return {n: own for (n, v), own in named if is_updated(v)}


def layers_of(model: Any) -> list[Any]:
    """With the model itself."""
    return model._flatten_layers() if isinstance(model, keras.Layer) else []


def known_of(model: Any) -> Known:
    names = {id(variable): name for name, variable in named_variables(model).items()}
    layouts: dict[str, str] = {}
    turns: dict[str, bool] = {}
    for layer in layers_of(model):
        kinds = (_LAYOUTS[x.__name__] for x in type(layer).__mro__ if x.__name__ in _LAYOUTS)
        if (kind := next(kinds, None)) and layer.weights and id(layer.weights[0]) in names:
            layouts[names[id(layer.weights[0])]] = kind
        if type(layer).call is keras.Sequential.call:
            turns |= in_turn({str(at): x.path for at, x in enumerate(layer.layers) if x.path})
        elif not type(layer).call.__module__.startswith("keras."):
            turns |= in_turn(_children(layer), type(layer).call)
    return Known("keras", layouts, turns)


def _children(layer: Any) -> dict[str, str]:
    found: dict[str, Any] = {}
    for name, value in vars(layer).items():
        members = {f"{name}.{n}": x for n, x in enumerate(value)} if isinstance(value, list) else {}
        if name != "_layers":
            found |= members or {name: value}
    return {name: x.path for name, x in found.items() if isinstance(x, keras.Layer) and x.path}


def _is_module(model: Any) -> bool:
    return hasattr(type(model), "trainable_variables")


def _excluded(optimizer: Any, variables: list[Any]) -> list[bool]:
    """The outcome of `exclude_from_weight_decay`."""
    if isinstance(optimizer, FrontEnd) and not optimizer.built:
        return optimizer._located_exclusions(variables).of(variables)
    if not optimizer.built and hasattr(optimizer, "_is_excluded_from_weight_decay"):
        return [optimizer._is_excluded_from_weight_decay(variable) for variable in variables]
    return [not optimizer._use_weight_decay(variable) for variable in variables]
