"""The rule that one of Keras's own optimizers computes, and its slots among that one's state."""

import inspect
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import keras

from lion_core._backend import BUILT_IN, KERAS_CLIPS, Clip, Rule, rules

from .._backends.base import UnsupportedError
from . import muon
from .arguments import KerasOptions, argument_names, to_arguments, to_rule
from .codes import raw

#: Our rule for each of the classes in `keras.optimizers` that has one.
KINDS: dict[type, type[Rule]] = {
    getattr(keras.optimizers, name): kind
    for kind in BUILT_IN.values()
    if "keras" in kind.dialects
    and hasattr(keras.optimizers, name := (kind.dialects["keras"].optimizer or "").split(".")[-1])
    # Before it had `rms_rate`, Keras's Muon had another formula.
    and (kind is not rules.Muon or hasattr(keras.optimizers.Muon, "lr_adjust"))
}

#: With a class's own methods, they hold its formula. A subclass that overrides one has another.
_FORMULA = (
    *("update_step", "assign", "assign_add", "assign_sub"),
    *("_backend_update_step", "_apply_weight_decay", "_clip_gradients", "_clip_by_norm"),
)
#: Settings that stock fixes. It limits Adafactor's lr whatever `relative_step` says.
_FIXED: dict[type[Rule], Any] = {
    rules.Adafactor: ("relative_step", "factor", "min_dim_size_to_factor")
}


def stock_rule(
    optimizer: Any, stock: type, options: Mapping[str, Any], variables: Sequence[Any] = ()
) -> Rule:
    """The rule that a stock optimizer's attributes describe, with its default lr.

    Muon's depends on the variables, which are by default those that it was built for.
    """
    kind, arguments = KINDS[stock], {}
    known = muon.ARGUMENTS if kind is rules.Muon else argument_names(kind)
    for name, default in formula_arguments(stock).items():
        value = getattr(optimizer, name)
        if name not in known and value != default and (value or default):
            raise UnsupportedError(f"no rule has {name}={value!r}")
        if name in known and name not in _FIXED.get(kind, ()):
            arguments[name] = value
    limits = {k: getattr(optimizer, name) for k, name in KERAS_CLIPS.items()}
    limits = {k: x for k, x in limits.items() if not _is_off(x)}
    clips = {name: limits.get(k) for k, name in KERAS_CLIPS.items()}
    try:  # Only settings are checked here. Keras takes some that no rule does.
        if kind is not rules.Muon:
            return to_rule({**arguments, **clips, **options, "like": "keras"}, kind)
        shared = {"clip": Clip(**limits) if limits else None, **options}
        return muon.partition_of(optimizer, shared, variables or optimizer._trainable_variables)
    except (TypeError, ValueError) as error:
        raise UnsupportedError(str(error)) from None


def _is_off(limit: Any) -> bool:
    return limit is None or (isinstance(limit, int | float) and limit <= 0)  # As in Keras.


def stock_slots(optimizer: Any, kind: type[Rule], variable: Any) -> dict[str, Any]:
    """A built stock optimizer's variables for one weight, by our names and with its own signs."""
    found, at = {}, optimizer._get_variable_index(variable)
    attributes = kind.dialects["keras"].slots
    if kind is rules.Muon and optimizer.adam_velocities[at] is not None:
        attributes = muon.ADAMW_SLOTS
    elif kind is rules.Adafactor:  # Stock makes all three, and reads only these.
        attributes = {slot: attributes[slot] for slot in kind()._slots_of(variable.shape)}
    for slot, attribute in attributes.items():
        held = getattr(optimizer, attribute.removeprefix("-"), [])
        found[slot] = held if isinstance(held, keras.Variable) else held[at] if held else None
    return {slot: raw(held) for slot, held in found.items() if held is not None}


@cache
def formula_methods(stock: type) -> set[str]:
    own = {name for name, member in vars(stock).items() if inspect.isfunction(member)}
    return {*_FORMULA, *own} - {"__init__", "build", "get_config"}


@cache
def formula_arguments(stock: type) -> dict[str, Any]:
    """The default of each argument but the lr and those that every Keras optimizer has."""
    common = ("learning_rate", *KerasOptions.__annotations__)
    found = inspect.signature(stock.__init__).parameters.values()  # type: ignore[misc]
    return {x.name: x.default for x in found if x.default is not x.empty and x.name not in common}


@cache
def own_options(stock: type) -> dict[str, Any]:
    """The default of each setting of the rule for which stock has no argument."""
    kind = KINDS[stock]
    defaults = to_arguments(vars(kind(like="keras", kahan=False)), kind)
    taken = {"learning_rate", "like", "clip", *KERAS_CLIPS.values(), *formula_arguments(stock)}
    taken |= {*_FIXED.get(kind, ())}
    names = muon.OPTIONS if kind is rules.Muon else defaults.keys() - taken
    return {name: value for name, value in defaults.items() if name in names}


def negated_slots(kind: type[Rule]) -> tuple[str, ...]:
    """Those that stock keeps with the opposite sign."""
    slots = kind.dialects["keras"].slots if "keras" in kind.dialects else {}  # Not a partition's.
    return tuple(name for name, held in slots.items() if held[0] == "-")
