"""What `tf.distribute` adds to a step: gradients are summed, then each replica updates its copy."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf


def native(variable: Any) -> Any:
    """The `tf.Variable` behind a variable of either kind."""
    return variable.value if isinstance(variable, keras.Variable) else variable


def check_variables(variables: Sequence[Any]) -> None:
    """Refuse a step that several replicas would each apply to one shared variable."""
    if tf.distribute.in_cross_replica_context():
        raise ValueError("under a tf.distribute strategy, apply gradients inside strategy.run")
    strategy = tf.distribute.get_strategy()
    if strategy.num_replicas_in_sync == 1:
        return
    for variable in variables:
        if not isinstance(native(variable), tf.distribute.DistributedValues):
            raise ValueError(
                f"each replica needs its own copy of {variable.name!r}: create it in the scope of "
                "a strategy that mirrors variables, such as MirroredStrategy"
            )


def summed(grads: list[Any]) -> list[Any]:
    """The sum of each gradient over the replicas."""
    context = tf.distribute.get_replica_context()
    if context.num_replicas_in_sync == 1:
        return grads
    return context.all_reduce(tf.distribute.ReduceOp.SUM, grads)
