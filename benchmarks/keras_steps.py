"""The contenders in Keras: `apply` within a `tf.function`, with or without XLA."""

from typing import Any

import keras
import tensorflow as tf

import lion_tf

from . import own_rules
from .cases import OURS, Case
from .measure import Step
from .shapes import random_arrays


def optimizer_steps(case: Case) -> dict[str, Step]:
    grads = [tf.constant(x, case.dtype) for x in random_arrays(case.model, 1e-3)]

    def step_of(optimizer: Any) -> Step:
        variables = [keras.Variable(x, dtype=case.dtype) for x in random_arrays(case.model, 0.02)]
        optimizer.build(variables)

        @tf.function(jit_compile=case.suite == "keras-xla")
        def step(grads: list[tf.Tensor]) -> None:
            optimizer.apply(grads, variables)

        return lambda: (step(grads), optimizer.iterations.numpy())

    if rules := own_rules.contenders(case):
        return {name: step_of(lion_tf.from_rule(rule)) for name, rule in rules.items()}
    return {
        name: step_of(getattr(library, case.rule)(1e-4, weight_decay=0.1))
        for name, library in {OURS: lion_tf, "Keras": keras.optimizers}.items()
    }
