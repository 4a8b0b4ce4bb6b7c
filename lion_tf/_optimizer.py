"""What the eight Keras optimizers share."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import keras
import tensorflow as tf

from lion_core import Rule
from lion_core._program import program_for
from lion_core._settings import DEFAULT, MAX_COUNT
from lion_core._whole import tensor_rules

from ._arguments import argument_names, to_arguments, to_rule
from ._in_place import Update, apply_updates
from ._tensors import Parameter, dense_gradients, describe, initial_slots


class RuleOptimizer(keras.optimizers.Optimizer):
    _kind: ClassVar[type[Rule]]

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        options = dict(arguments["keras_options"])
        given = {name: arguments[name] for name in argument_names(self._kind) if name in arguments}
        given |= {name: options.pop(name) for name in argument_names(self._kind) if name in options}
        schedule = given["learning_rate"] if callable(given["learning_rate"]) else None
        if schedule:
            given["learning_rate"] = DEFAULT
        rule = to_rule(given, self._kind)
        super().__init__(learning_rate=schedule or (lambda: rule.lr), **options)
        for name, value in to_arguments(vars(rule), self._kind).items():
            if name != "learning_rate":
                setattr(self, name, value)
        if not schedule:
            self._learning_rate = self.add_variable(
                (),
                lambda shape, dtype: tf.constant(rule.lr, dtype),
                "float64",
                "only_first_replica",
                name="learning_rate",
            )

    def build(self, variables: Sequence[Any]) -> None:
        if self.built:
            return
        variables = list(variables)
        parameters = [_describe(v) for v in variables]
        rule = self._rule()
        super().build(variables)
        slots = []
        for p in parameters:
            slots.append(
                {
                    name: self.add_variable(
                        p.shape,
                        lambda shape, dtype, value=value: tf.fill(shape, value),
                        value.dtype.name,
                        name=f"{p.path.replace('/', '_')}_{name}",
                    )
                    for name, value in initial_slots(rule, p).items()
                }
            )
        vars(self).update(_slots=slots, _parameters=parameters)

    def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        variables = list(
            self._trainable_variables if trainable_variables is None else trainable_variables
        )
        super().apply(dense_gradients(grads, [_describe(v) for v in variables]), variables)

    def _slots_of(self, variable: Any) -> dict[str, Any]:
        return self._slots[self._get_variable_index(variable)]

    def _current_rule(self) -> Rule:
        return self._rule()._with(lr=float(self.learning_rate))

    def _rule(self) -> Rule:
        names = [name for name in argument_names(self._kind) if name != "learning_rate"]
        return to_rule({name: getattr(self, name) for name in names}, self._kind)

    def _clip_gradients(self, grads: list[Any]) -> list[Any]:
        return grads

    def _apply_weight_decay(self, variables: list[Any]) -> None:
        pass

    def _backend_update_step(self, grads: list[Any], variables: list[Any], lr: Any) -> None:
        rule = self._rule()
        rules = tensor_rules(
            rule, [p.path for p in self._parameters], [len(p.shape) for p in self._parameters]
        )
        updates = []
        for grad, variable in zip(grads, variables, strict=True):
            at = self._get_variable_index(variable)
            program = program_for(rules[at], self._parameters[at].dtype, grad.dtype.name)
            held = {"param": variable, **self._slots[at]}
            updates.append(
                Update(
                    program,
                    grad,
                    {k: v.value if isinstance(v, keras.Variable) else v for k, v in held.items()},
                )
            )
        apply_updates(updates, {**rule._hypers, "lr": lr}, tf.minimum(self.iterations, MAX_COUNT))


def _describe(variable: Any) -> Parameter:
    return describe(getattr(variable, "path", None) or variable.name.removesuffix(":0"), variable)
