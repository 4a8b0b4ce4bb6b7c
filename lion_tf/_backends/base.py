"""All that an optimizer asks of a backend, with the answers that need only `keras.ops`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import keras
import numpy as np

from lion_core import Rule
from lion_core._backend import Function, Ops
from lion_core._frontend import SharedSlots, check_shape
from lion_core._util.dtypes import check_gradient, name_of


class UnsupportedError(TypeError, ValueError):
    """No rule can take this step. Only for this does a drop-in fall back to Keras's code."""


class Parameter(NamedTuple):
    """What is known of a parameter without reading it."""

    path: str
    shape: tuple[int, ...]
    dtype: str


class Weight(NamedTuple):
    """A variable that takes part in a step.

    Attributes:
        variables: It as the "param", and its slots of the same shape.
    """

    parameter: Parameter
    rule: Rule
    variables: dict[str, Any]


#: For each weight, the values of its other slots, which are small.
Values = list[dict[str, Any]]
#: The new `Values`, and the shared slots that have changed.
Stepped = tuple[Values, dict[str, Any]]
#: Takes the gradients, the `Values`, the hyperparameters with the shared slots, and the count of
#: earlier steps. It updates the variables.
Step = Callable[[list[Any], Values, Mapping[str, Any], Any], Stepped]


class NoGuard:
    """Stands in for the guard of a `tf.train.Checkpoint`, which only TensorFlow has."""

    awaits_kept = False

    def __init__(self) -> None:
        self.state = SimpleNamespace(made=[], added=[])

    def build(self, layout: list[str], paths: list[str], variables: list[Any]) -> None:
        pass


class Backend:
    """Runs eagerly, in one replica. A subclass adds an engine, and what else it has."""

    ops: Ops
    #: From a complex tensor to the reals that `ops` take, and back to a dtype.
    as_reals: Callable[[Any], Any]
    from_reals: Callable[[Any, str], Any]
    #: What our own optimizer classes extend.
    Optimizer: Any = keras.optimizers.Optimizer
    #: What a variable extends that converts what is `restored`, and one that is saved `narrow` too.
    Variable: Any = keras.Variable
    Widened: Any = keras.Variable
    #: Whether `stateless_apply` works, so that an optimizer's state passes through a user's hands.
    has_stateless_steps = True

    # Tensors and variables.

    def storable(self, dtype: str) -> str:
        """The dtype that a variable which asks for this one really gets."""
        return dtype

    def can_shard(self, dtype: str) -> bool:
        return True

    def known(self, value: Any) -> Any:
        """A tensor or variable in NumPy, or None while it is traced. Anything else as it is."""
        is_array = isinstance(value, keras.Variable) or keras.ops.is_tensor(value)
        return keras.ops.convert_to_numpy(value) if is_array else value

    def read(self, variable: Any) -> Any:
        return variable.value

    def copy(self, variable: Any) -> Any:
        """A value that no later step changes."""
        return self.read(variable)

    def write(self, variable: Any, value: Any) -> None:
        """Change this replica's copy."""
        variable.assign(value)

    def holds_value(self, variable: Any) -> bool:
        """Whether it can be read now."""
        return True

    def read_only(self, tensor: Any) -> Any:
        """The tensor, such that changing it in place is an error."""
        return tensor

    def protect(self, variable: Any) -> Callable[[Any], Any]:
        """Keep writes to its `value` from going round its `assign`. Returns a way round."""
        return partial(keras.Variable.assign, variable)

    def prepare_count(self, count: Any) -> None:
        """Once, for an optimizer's count of steps."""

    def dense(self, grad: Any, parameter: Parameter) -> Any:
        """One gradient as a checked, dense tensor."""
        given = name_of(getattr(grad, "dtype", parameter.dtype))
        check_gradient(parameter.path, given, parameter.dtype)
        tensor = keras.ops.convert_to_tensor(grad, self.storable(given))
        check_shape("the gradient", parameter.path, tensor.shape, parameter.shape)
        return tensor

    def gradients(
        self, grads: Sequence[Any], parameters: Sequence[Parameter], is_direct: bool
    ) -> list[Any]:
        """The checked gradients. None stays None.

        If `is_direct` they go straight to a `stepper`, and may be rows. Otherwise they are dense.
        """
        pairs = zip(grads, parameters, strict=True)
        return [None if grad is None else self.dense(grad, p) for grad, p in pairs]

    # Running a program.

    def computing(self) -> AbstractContextManager[Any]:
        """The context that `ops` need."""
        return nullcontext()

    def elementwise(self, function: Function, dtype: str, values: Mapping[str, Any]) -> Any:
        """The one result, in that dtype, of a function of tensors, variables and numbers."""

        def operand(value: Any, its_dtype: str) -> Any:
            value = self.read(value) if isinstance(value, keras.Variable) else value
            is_tensor = keras.ops.is_tensor(value)
            return self.ops.constant(self.as_reals(value) if is_tensor else value, its_dtype)

        with self.computing():
            operands = {k: operand(values[k], x) for k, x in function.inputs.items()}
            (result,) = self.ops.call(function, operands).values()
            return self.from_reals(result, dtype)

    def stepper(self, weights: Sequence[Weight], shared: SharedSlots, is_partial: bool) -> Step:
        """If `is_partial`, the optimizer has other weights too, and may step any of them next."""
        raise NotImplementedError

    # Tracing.

    def untranslated(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The function, kept from a compiler that would rewrite its Python."""
        return function

    def once(self) -> AbstractContextManager[Any]:
        """A context outside any function that is being traced."""
        return nullcontext()

    def after(self, grads: Sequence[Any]) -> AbstractContextManager[Any]:
        """A context whose effects wait for the checks of `gradients`."""
        return nullcontext()

    def when(self, condition: Any, action: Callable[[], None], variables: Sequence[Any]) -> None:
        """Run an action, which changes none but these variables, if the condition holds."""
        if self.known(condition):
            action()

    def can_call_python(self, if_unknown: bool) -> bool:
        return True

    def call_python(self, function: Callable[..., None], tensors: Sequence[Any]) -> None:
        """Call a function with the tensors as NumPy arrays, each time that the step runs."""
        function(*(np.asarray(self.known(tensor)) for tensor in tensors))

    # Replicas and checkpoints.

    def replicas(self, optimizer: Any = None) -> int:
        """How many take the step that is running, or those of an optimizer."""
        return 1

    def check_variables(self, variables: Sequence[Any], optimizer: Any = None) -> None:
        """Refuse a step that several replicas would each apply to one shared variable.

        That is the step that is running, or any of an optimizer's.
        """

    def summed(self, grads: list[Any]) -> list[Any]:
        """The sum of each gradient over the replicas."""
        return grads

    def scope(self, optimizer: Any, beside: Any = None) -> AbstractContextManager[Any]:
        """The context in which to make an optimizer's variables, on the devices of another."""
        return nullcontext()

    def guard(self, rule: Rule, optimizer: Any) -> Any:
        return NoGuard()
