"""Reading the rule and the slots out of a Keras optimizer: ours, or one of Keras's own."""

from typing import Any

import keras

from lion_core import Rule
from lion_core._define.registry import BUILT_IN

from .._keras.arguments import argument_names, rule_lr, to_rule
from .._keras.optimizer import RuleOptimizer

_MOMENTS = {"exp_avg": "_momentums", "exp_avg_sq": "_velocities"}
_ADAM = {**_MOMENTS, "max_exp_avg_sq": "_velocity_hats"}

#: For each of Keras's classes, the attribute that lists each slot's variables.
_SLOTS = {
    "Lion": {"exp_avg": "_momentums"},
    "Lamb": _MOMENTS,
    "SGD": {"momentum_buffer": "momentums"},
    "Adagrad": {"sum": "_accumulators"},
    "Adam": _ADAM,
    "AdamW": _ADAM,
    "RMSprop": {
        "square_avg": "_velocities",
        "momentum_buffer": "_momentums",
        "grad_avg": "_average_gradients",
    },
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
    kind = BUILT_IN[_stock_name(optimizer)]
    arguments = {n: getattr(optimizer, n) for n in argument_names(kind) if hasattr(optimizer, n)}
    lr = rule_lr(optimizer.learning_rate)
    return to_rule({**arguments, "like": "keras", "learning_rate": lr}, kind)


def slots_of(optimizer: Any, variable: Any) -> dict[str, Any]:
    """A built optimizer's variables for one weight, by our names. See also `negated`."""
    if isinstance(optimizer, RuleOptimizer):
        return optimizer._slots_of(variable)
    lists = {s: getattr(optimizer, a, []) for s, a in _SLOTS[_stock_name(optimizer)].items()}
    at = optimizer._get_variable_index(variable)
    return {slot: variables[at] for slot, variables in lists.items() if variables}


def negated(optimizer: Any) -> frozenset[str]:
    """The slots whose sign is the opposite of ours: Keras's SGD adds its buffer to the weights."""
    return frozenset(["momentum_buffer"] if type(optimizer) is keras.optimizers.SGD else [])


def _stock_name(optimizer: Any) -> str:
    """A subclass of a stock optimizer is unknown: its step may be anything."""
    kind = type(optimizer)
    if kind.__name__ not in _SLOTS or kind is not getattr(keras.optimizers, kind.__name__):
        raise TypeError(
            f"{kind.__module__}.{kind.__qualname__} is not an optimizer whose formula is known: "
            f"those are lion_tf's own, and Keras's {', '.join(_SLOTS)}"
        )
    return kind.__name__
