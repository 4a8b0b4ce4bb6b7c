"""The optimizer for any rule."""

from typing import Unpack

from lion_core import Rule
from lion_core._rule import check_rule

from . import _classes
from ._keras.arguments import KerasOptions, to_arguments
from ._keras.optimizer import RuleOptimizer


def from_rule(rule: Rule, **keras_options: Unpack[KerasOptions]) -> RuleOptimizer:
    """The Keras optimizer that follows a rule of lion_core."""
    check_rule(rule)
    optimizer = getattr(_classes, rule._name)
    arguments = to_arguments(vars(rule), optimizer._kind)
    for name in keras_options:
        if arguments.get(name) is not None:
            raise ValueError(f"the rule already sets {name}: change it there")
    return optimizer(**{**arguments, **keras_options})
