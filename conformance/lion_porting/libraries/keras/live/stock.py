"""Reading the rule and the slots out of a Keras optimizer: ours, or one of Keras's own."""

from collections.abc import Sequence
from typing import Any

import keras

from lion_core import Rule
from lion_porting.trace import as_stock
from lion_tf._backends import BACKEND
from lion_tf._backends.base import UnsupportedError
from lion_tf._keras import drop_in
from lion_tf._keras.arguments import rule_lr
from lion_tf._keras.dialect import DIALECTS
from lion_tf._keras.drop_in import DropIn
from lion_tf._keras.front_end import FrontEnd
from lion_tf._keras.own import RuleOptimizer


def unwrapped(optimizer: Any) -> Any:
    """The optimizer inside a LossScaleOptimizer, or else the argument."""
    wraps = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    return optimizer.inner_optimizer if wraps else optimizer


def rule_of(optimizer: Any, variables: Sequence[Any] = ()) -> Rule:
    """The rule as it is now, with its live lr, and without `exclude_from_weight_decay`."""
    optimizer = unwrapped(optimizer)
    variables = variables or optimizer._trainable_variables
    if isinstance(optimizer, RuleOptimizer):
        rule = optimizer._rule()
    elif isinstance(optimizer, DropIn):
        optimizer._rule()  # It refuses a subclass with another formula.
        rule = optimizer._rule_for(variables)
    else:
        rule = DIALECTS[_stock(optimizer)].rule(optimizer, {}, variables)
    lr = BACKEND.known(optimizer.learning_rate)  # None in a step that JAX is tracing.
    return rule if lr is None else rule.replace(lr=rule_lr(lr))


def as_stored(optimizer: Any, rule: Rule, dtype: str) -> Rule:
    """A weight's rule, with the dtypes in which this optimizer keeps its slots."""
    if isinstance(optimizer, DropIn):
        return drop_in.as_stored(rule, dtype)
    return rule if isinstance(optimizer, RuleOptimizer) else as_stock(rule, dtype)


def slots_of(optimizer: Any, variable: Any) -> dict[str, Any]:
    """A built optimizer's variables for one weight, by our names."""
    if isinstance(optimizer, FrontEnd):
        return optimizer._slots_of(variable)
    return DIALECTS[_stock(optimizer)].slots(optimizer, variable)


def shared_of(optimizer: Any, rule: Rule) -> dict[str, Any]:
    """Likewise, the variables of the shared slots that a weight with this rule reads."""
    held = optimizer._own.shared if isinstance(optimizer, FrontEnd) else {}
    return {slot: held[key] for slot, key in rule._shared_keys.items() if key in held}


def scalar_slots(optimizer: Any, rule: Rule) -> list[str]:
    """Those that a stock optimizer keeps once for all weights, in the dtype of the first."""
    scalars = [name for name, slot in rule.slots.items() if slot.axes == ()]
    return scalars if is_stock(optimizer) else []


def has_modes(optimizer: Any) -> bool:
    return isinstance(optimizer, RuleOptimizer) and optimizer._own.mode is not None


def is_evaluating(optimizer: Any) -> bool:
    return has_modes(optimizer) and optimizer._is_evaluating()


def is_stock(optimizer: Any) -> bool:
    """Whether it keeps its slots as Keras's own class does."""
    return not isinstance(optimizer, RuleOptimizer)


def _stock(optimizer: Any) -> type:
    """A subclass of a stock optimizer is unknown, but for the one that Keras makes on torch."""
    own = type(optimizer)
    stock: Any
    for stock in DIALECTS:
        if stock.__name__ == own.__name__ and own is type(stock.__new__(stock)):
            return stock
    raise UnsupportedError(
        f"{own.__module__}.{own.__qualname__} is not an optimizer whose formula is known: "
        f"those are lion_tf's own, and Keras's {', '.join(x.__name__ for x in DIALECTS)}"
    )
