"""Keras on TensorFlow: graphs, sparse gradients, `tf.distribute` and `tf.train.Checkpoint`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
import tensorflow as tf

from lion_core import Rule
from lion_core._frontend import Form, SharedSlots, is_row_local, program_for
from lion_engines.tensorflow import Update, apply_updates
from lion_engines.tensorflow.ops import TF, as_reals, from_reals
from lion_engines.tensorflow.private import in_xla

from .._keras.checkpoint import CheckpointGuard
from .._tf_private import GuardedOptimizer, RestoredVariable, WidenedVariable, convert_as
from . import tf_tensors
from .base import Backend, Step, Stepped, UnsupportedError, Values, Weight


class TensorFlowBackend(Backend):
    ops = TF
    Optimizer, Variable, Widened = GuardedOptimizer, RestoredVariable, WidenedVariable
    has_stateless_steps = False

    as_reals: Any = staticmethod(as_reals)
    from_reals: Any = staticmethod(from_reals)
    dense: Any = staticmethod(tf_tensors.dense)
    gradients: Any = staticmethod(tf_tensors.checked_gradients)
    untranslated: Any = staticmethod(tf.autograph.experimental.do_not_convert)
    once: Any = staticmethod(tf.init_scope)
    guard: Callable[[Rule, Any], Any] = staticmethod(CheckpointGuard)  # type: ignore[assignment]

    def known(self, value: Any) -> Any:
        is_variable = isinstance(value, keras.Variable | tf.Variable)
        return tf.get_static_value(self.read(value) if is_variable else value)

    def read(self, variable: Any) -> Any:
        """In the stored dtype: under mixed precision a Keras variable may cast its value."""
        return _native(variable).value()

    def copy(self, variable: Any) -> Any:
        return tf.identity(self.read(variable))

    def write(self, variable: Any, value: Any) -> None:
        tf.raw_ops.AssignVariableOp(resource=_native(variable).handle, value=value)

    def protect(self, variable: Any) -> Callable[[Any], Any]:
        """The `tf.Variable` reads as the Keras one too. A step goes through its handle."""

        def refuse(*args: Any, **kwargs: Any) -> None:
            raise TypeError(f"{variable.path!r} holds int8 codes: only its assign can change it")

        native = _native(variable)
        store, native.numpy = native.assign, variable.numpy
        convert_as(native, variable)
        for name in dir(type(native)):
            if "assign" in name or "scatter" in name:
                setattr(native, name, variable.assign if name == "assign" else refuse)
        return store

    def elementwise(self, function: Any, dtype: str, values: Mapping[str, Any]) -> Any:
        read = {k: self.read(x) if isinstance(x, tf.Variable) else x for k, x in values.items()}
        return super().elementwise(function, dtype, read)

    def stepper(self, weights: Sequence[Weight], shared: SharedSlots, is_partial: bool) -> Step:
        def step(grads: list[Any], values: Values, hypers: Mapping, count: Any) -> Stepped:
            updates = list(map(_update, weights, grads, values))
            return apply_updates(updates, hypers, count, shared, is_regular=not is_partial)

        return step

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

    def check_variables(self, variables: Sequence[Any], optimizer: Any = None) -> None:
        if not optimizer and tf.distribute.in_cross_replica_context():
            raise UnsupportedError(
                "under a tf.distribute strategy, apply gradients inside strategy.run"
            )
        for variable in variables if self.replicas(optimizer) > 1 else ():
            if not isinstance(_native(variable), tf.distribute.DistributedValues):
                raise UnsupportedError(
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


def _update(weight: Weight, grad: Any, values: dict[str, Any]) -> Update:
    (path, shape, dtype), rule, variables = weight
    if isinstance(grad, tf.IndexedSlices) and not is_row_local(rule, dtype):
        grad = tf_tensors.dense(grad, weight.parameter)
    program = program_for(rule, dtype, grad.dtype.name, Form(shape, -1, path))
    return Update(program, grad, {k: _native(x) for k, x in variables.items()}, values)


def _native(variable: Any) -> Any:
    """The `tf.Variable` behind a variable of any kind."""
    return variable if isinstance(variable, tf.Variable) else variable.value


BACKEND = TensorFlowBackend()
