"""The optimizer for any rule."""

from typing import Any, Unpack

import keras

from lion_core import Rule
from lion_core._frontend import BUILT_IN, check_rule, for_weights, named

from . import _optimizers
from ._keras.arguments import KerasOptions, to_arguments
from ._keras.layers import weights_of
from ._keras.own import RuleOptimizer


@keras.saving.register_keras_serializable(package="lion_tf")
class FromRule(RuleOptimizer):
    """The optimizer of every rule that is not ours. Its config names the rule."""

    def __init__(self, /, rule: str | type[Rule], **keras_options: Any) -> None:
        super().__init__(locals(), named(rule) if isinstance(rule, str) else rule)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "rule": self._kind._name}


def from_rule(
    rule: Rule, model: Any = None, **keras_options: Unpack[KerasOptions]
) -> RuleOptimizer:
    """The Keras optimizer that follows a rule: one of lion_core, or your own.

    A `learning_rate` that is a `LearningRateSchedule` or a function takes the place of its lr.
    From the layers of a built `model`, `Partition.muon()` learns what each variable is.

    The other options are those of every Keras optimizer, such as `global_clipnorm`, `use_ema`,
    `loss_scale_factor` and `gradient_accumulation_steps`.
    """
    if model is not None:
        rule = for_weights(rule, weights_of(model))
    arguments = to_arguments(vars(check_rule(rule)), type(rule))
    for name, value in keras_options.items():
        if arguments.get(name) is not None and not (name == "learning_rate" and callable(value)):
            raise ValueError(f"the rule already sets {name}: change it there")
    if rule._name in BUILT_IN:
        return getattr(_optimizers, rule._name)(**arguments | keras_options)
    return FromRule(type(rule), **arguments | keras_options)
