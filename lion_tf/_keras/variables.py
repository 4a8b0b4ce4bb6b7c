"""What an optimizer needs to know of a model's variable, and making a slot for one."""

from typing import Any

import keras

from lion_core._backend import NUMPY, SUPPORTED, Driver, Tensor, name_of

from .._backends import BACKEND
from .._backends.base import Parameter


def is_variable(value: Any) -> bool:
    """A `keras.Variable`, or TensorFlow's own."""
    return isinstance(value, keras.Variable) or hasattr(value, "read_value")


def path_of(variable: Any) -> str:
    """A variable's name in errors and for `no_decay`, such as "dense/kernel"."""
    if not is_variable(variable):
        raise TypeError(f"an optimizer updates variables, got {type(variable).__name__}")
    return getattr(variable, "path", None) or variable.name.removesuffix(":0")


def dtype_of(variable: Any) -> str:
    return BACKEND.storable(name_of(variable.dtype))


def describe(variable: Any) -> Parameter:
    path, shape = path_of(variable), variable.shape
    if getattr(shape, "rank", 0) is None or None in tuple(shape):
        raise ValueError(f"parameter {path!r} must have a known shape, got {shape}")
    return Parameter(path, tuple(shape), dtype_of(variable))


def is_updated(variable: Any) -> bool:
    """Whether a rule applies: not to a quantised one, nor to one that its gradient overwrites."""
    overwritten = getattr(variable, "overwrite_with_gradient", False)
    return name_of(variable.dtype) in SUPPORTED and not overwritten


def add_holding(optimizer: Any, name: str, value: Any, **options: Any) -> Any:
    """A new variable of the optimizer, which no subclass takes for one of its own."""
    return keras.optimizers.Optimizer.add_variable(
        optimizer, value.shape, lambda shape, dtype: value, value.dtype.name, name=name, **options
    )


def add_slot(optimizer: Any, variable: Any, tensor: Tensor, slot: str, name: str) -> Any:
    """A new slot, on the devices of its variable and sharded like it."""
    start = tensor.program.initial_values(NUMPY, tensor.rule._hypers)[slot]
    value, layout = Driver().full(tensor, slot, start, None), getattr(variable, "_layout", None)
    options = {"layout": layout} if layout and value.shape == tensor.shape else {}
    with BACKEND.once(), BACKEND.scope(optimizer, beside=variable):
        return add_holding(optimizer, f"{tensor.path.replace('/', '_')}_{name}", value, **options)
