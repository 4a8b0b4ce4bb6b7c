"""Reading the rule and the slots out of a Keras optimizer: ours, or one of Keras's own."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from lion_core._backend import BUILT_IN, Rule, working

from .._keras.arguments import argument_names, rule_lr, to_rule
from .._keras.optimizer import RuleOptimizer

#: Our rule for each of the classes in `keras.optimizers`, by its name.
_KINDS = {
    kind.dialects["keras"].optimizer.removeprefix("keras.optimizers."): kind
    for kind in BUILT_IN.values()
    if "keras" in kind.dialects and kind.dialects["keras"].optimizer
}


def unwrapped(optimizer: Any) -> Any:
    """The optimizer inside a LossScaleOptimizer, or else the argument."""
    wraps = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    return optimizer.inner_optimizer if wraps else optimizer


def rule_of(optimizer: Any) -> Rule:
    """The rule as it is now, with its live lr, and without `exclude_from_weight_decay`."""
    optimizer = unwrapped(optimizer)
    if isinstance(optimizer, RuleOptimizer):
        return optimizer._current_rule()
    kind = _kind(optimizer)
    arguments = {n: getattr(optimizer, n) for n in argument_names(kind) if hasattr(optimizer, n)}
    lr = rule_lr(optimizer.learning_rate)
    return to_rule({**arguments, "like": "keras", "learning_rate": lr}, kind)


def slots_of(optimizer: Any, variable: Any) -> dict[str, Any]:
    """A built optimizer's variables for one weight, by our names. See also `converted`."""
    if isinstance(optimizer, RuleOptimizer):
        return optimizer._slots_of(variable)
    found, at = {}, optimizer._get_variable_index(variable)
    for slot, attribute in _kind(optimizer).dialects["keras"].slots.items():
        held = getattr(optimizer, attribute.removeprefix("-"), [])
        if isinstance(held, keras.Variable) or held:
            found[slot] = held if isinstance(held, keras.Variable) else held[at]
    return found


def scalar_slots(optimizer: Any, rule: Rule) -> list[str]:
    """Those that a stock optimizer keeps once for all weights, in the dtype of the first."""
    scalars = [name for name, slot in rule.slots.items() if slot.axes == ()]
    return [] if isinstance(optimizer, RuleOptimizer) else scalars


def converted(optimizer: Any, rule: Rule, dtype: str, slots: Mapping[str, Any]) -> dict[str, Any]:
    """A weight's arrays with our signs and our dtype for a scalar. It also gives the signs back."""
    if isinstance(optimizer, RuleOptimizer):
        return dict(slots)
    names = rule.dialects["keras"].slots
    found = {slot: np.asarray(-x) if names[slot][0] == "-" else x for slot, x in slots.items()}
    scalars = found.keys() & scalar_slots(optimizer, rule)
    return found | {slot: found[slot].real.astype(working(dtype)) for slot in scalars}


def _kind(optimizer: Any) -> type[Rule]:
    """A subclass of a stock optimizer is unknown: its step may be anything."""
    own = type(optimizer)
    if own.__name__ not in _KINDS or own is not getattr(keras.optimizers, own.__name__):
        raise TypeError(
            f"{own.__module__}.{own.__qualname__} is not an optimizer whose formula is known: "
            f"those are lion_tf's own, and Keras's {', '.join(_KINDS)}"
        )
    return _KINDS[own.__name__]
