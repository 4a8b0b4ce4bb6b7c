"""All that an optimizer asks of a backend, with the answers that need only `keras.ops`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import keras
import numpy as np

from lion_core._backend import (
    COMPLEX,
    Function,
    Job,
    Ops,
    Program,
    Rule,
    check_gradient,
    check_shape,
    name_of,
    shared_inputs,
)


class UnsupportedError(TypeError, ValueError):
    """No rule can take this step. Only for this does a drop-in fall back to Keras's code."""


class Parameter(NamedTuple):
    """What is known of a parameter without reading it."""

    path: str
    shape: tuple[int, ...]
    dtype: str


class Update(NamedTuple):
    """One tensor's part in a step.

    Attributes:
        variables: The "param" and the slots that the step overwrites.
        negated: Those of them that are stored with the opposite sign.
        values: The other slots, which are small. The step returns their new values.
    """

    program: Program
    grad: Any
    variables: dict[str, Any]
    negated: tuple[str, ...]
    values: dict[str, Any]


class NoGuard:
    """Stands in for the guard of a `tf.train.Checkpoint`, which only TensorFlow has."""

    def __init__(self) -> None:
        self.state = SimpleNamespace(made=[], added=[])

    def build(self, layout: list[str], paths: list[str], variables: list[Any]) -> None:
        pass


class Backend:
    """Runs eagerly, in one replica. A subclass adds the primitives, and what else it has."""

    ops: Ops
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

    def as_reals(self, tensor: Any) -> Any:
        """The tensor, with a complex number as two reals along a new first axis."""
        is_complex = name_of(tensor.dtype) in COMPLEX
        return keras.ops.stack([tensor.real, tensor.imag]) if is_complex else tensor

    def from_reals(self, tensor: Any, dtype: str) -> Any:
        raise NotImplementedError

    def dense(self, grad: Any, parameter: Parameter) -> Any:
        """One gradient as a checked, dense tensor."""
        given = name_of(getattr(grad, "dtype", parameter.dtype))
        check_gradient(parameter.path, given, parameter.dtype)
        tensor = keras.ops.convert_to_tensor(grad, self.storable(given))
        check_shape("the gradient", parameter.path, tensor.shape, parameter.shape)
        return tensor

    def gradients(
        self, grads: Sequence[Any], parameters: Sequence[Parameter], keep_rows: bool
    ) -> list[Any]:
        """The checked gradients. They are dense, but for rows if `keep_rows`. None stays None."""
        pairs = zip(grads, parameters, strict=True)
        return [None if grad is None else self.dense(grad, p) for grad, p in pairs]

    def is_rows(self, grad: Any) -> bool:
        """Whether a checked gradient is one of some rows, which `apply_updates` takes too."""
        return False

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

    def apply_updates(
        self, updates: Sequence[Update], hypers: Mapping[str, Any], count: Any
    ) -> list[dict[str, Any]]:
        """Take the step after `count` earlier ones. Returns each update's new `values`."""
        with self.computing():
            jobs = [Job(x.program, {"grad": self.as_reals(x.grad)}) for x in updates]
            shared = shared_inputs(self.ops, jobs, hypers, count)
            pairs = zip(updates, jobs, strict=True)
            return [self._update(x, shared[x.program] | job.operands) for x, job in pairs]

    def _update(self, update: Update, inputs: Mapping[str, Any]) -> dict[str, Any]:
        program, _, variables, negated, values = update
        stored = {name: self.read(variable) for name, variable in variables.items()}
        old = {k: self.as_reals(-x if k in negated else x) for k, x in stored.items()} | values
        new = self.ops.call(program.dense(self.ops.guarded), {**inputs, **old})
        for name, variable in variables.items():
            value = self.from_reals(new[name], name_of(stored[name].dtype))
            self.write(variable, -value if name in negated else value)
        return {name: new[name] for name in values}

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
