"""Keras on TensorFlow: graphs, sparse gradients, `tf.distribute` and `tf.train.Checkpoint`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
import tensorflow as tf

from lion_core._backend import Rule

from .._engine import in_place, tensors
from .._engine.checkpoint import CheckpointGuard
from .._engine.ops import TF
from .._tf_private import GuardedOptimizer, in_xla
from .base import Backend, Update


class TensorFlowBackend(Backend):
    ops = TF
    Optimizer = GuardedOptimizer

    as_reals: Any = staticmethod(tensors.as_reals)
    from_reals: Any = staticmethod(tensors.from_reals)
    dense: Any = staticmethod(tensors.dense)
    gradients: Any = staticmethod(tensors.checked_gradients)
    untranslated: Any = staticmethod(tf.autograph.experimental.do_not_convert)
    once: Any = staticmethod(tf.init_scope)
    guard: Callable[[Rule, Any], Any] = staticmethod(CheckpointGuard)  # type: ignore[assignment]

    def known(self, value: Any) -> Any:
        is_variable = isinstance(value, keras.Variable | tf.Variable)
        return tf.get_static_value(self.read(value) if is_variable else value)

    def read(self, variable: Any) -> Any:
        """In the stored dtype: under mixed precision a Keras variable may cast its value."""
        return tf.convert_to_tensor(_native(variable))

    def copy(self, variable: Any) -> Any:
        return tf.identity(self.read(variable))

    def write(self, variable: Any, value: Any) -> None:
        tf.raw_ops.AssignVariableOp(resource=_native(variable).handle, value=value)

    def elementwise(self, function: Any, dtype: str, values: Mapping[str, Any]) -> Any:
        read = {k: self.read(x) if isinstance(x, tf.Variable) else x for k, x in values.items()}
        return super().elementwise(function, dtype, read)

    def is_rows(self, grad: Any) -> bool:
        return isinstance(grad, tf.IndexedSlices)

    def apply_updates(
        self, updates: Sequence[Update], hypers: Mapping[str, Any], count: Any
    ) -> list[dict[str, Any]]:
        native = [
            update._replace(variables={k: _native(v) for k, v in update.variables.items()})
            for update in updates
        ]
        return in_place.apply_updates(native, hypers, count)

    def after(self, grads: Sequence[Any]) -> AbstractContextManager[Any]:
        return tf.control_dependencies([x for x in grads if isinstance(x, tf.Tensor)][-1:])

    def when(self, condition: Any, action: Callable[[], None], variables: Sequence[Any]) -> None:
        keras.ops.cond(condition, action, lambda: None)

    def can_call_python(self, if_unknown: bool) -> bool:
        return tf.executing_eagerly() or not in_xla(if_unknown=not if_unknown)

    def call_python(self, function: Callable[..., None], tensors: Sequence[Any]) -> None:
        if tf.executing_eagerly():
            super().call_python(function, tensors)
        else:
            tf.numpy_function(function, tensors, [], stateful=True)

    def replicas(self, optimizer: Any = None) -> int:
        strategy = optimizer._distribution_strategy if optimizer else tf.distribute.get_strategy()
        return strategy.num_replicas_in_sync

    def check_variables(self, variables: Sequence[Any]) -> None:
        if tf.distribute.in_cross_replica_context():
            raise ValueError("under a tf.distribute strategy, apply gradients inside strategy.run")
        for variable in variables if self.replicas() > 1 else ():
            if not isinstance(_native(variable), tf.distribute.DistributedValues):
                raise ValueError(
                    f"each replica needs its own copy of {variable.name!r}: create it in the scope "
                    "of a strategy that mirrors variables, such as MirroredStrategy"
                )

    def summed(self, grads: list[Any]) -> list[Any]:
        if self.replicas() == 1:
            return grads
        return tf.distribute.get_replica_context().all_reduce(tf.distribute.ReduceOp.SUM, grads)

    def scope(self, optimizer: Any, beside: Any = None) -> AbstractContextManager[Any]:
        strategy = optimizer._distribution_strategy
        if beside is None:
            return strategy.scope()
        return strategy.extended.colocate_vars_with(_native(beside))


def _native(variable: Any) -> Any:
    """The `tf.Variable` behind a variable of either kind."""
    return variable.value if isinstance(variable, keras.Variable) else variable


BACKEND = TensorFlowBackend()
