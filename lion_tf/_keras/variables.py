"""What an optimizer needs to know of a model's variable, and making one of its own."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from lion_core._backend import NUMPY
from lion_core._frontend import Driver, Tensor
from lion_core._util.dtypes import SUPPORTED, name_of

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
    """As stored. Within a layer with mixed precision, Keras gives the dtype that it casts to."""
    is_keras = isinstance(variable, keras.Variable)
    return BACKEND.storable(name_of(variable._dtype if is_keras else variable.dtype))


def describe(variable: Any) -> Parameter:
    path, shape = path_of(variable), variable.shape
    if getattr(shape, "rank", 0) is None or None in tuple(shape):
        raise ValueError(f"parameter {path!r} must have a known shape, got {shape}")
    return Parameter(path, tuple(shape), dtype_of(variable))


def is_updated(variable: Any) -> bool:
    """Whether a rule applies: not to a quantised one, nor to one that its gradient overwrites."""
    overwritten = getattr(variable, "overwrite_with_gradient", False)
    return name_of(variable.dtype) in SUPPORTED and not overwritten


def holding(value: Any, kind: Any = keras.Variable, **options: Any) -> Any:
    variable = kind(lambda shape, dtype: value, value.shape, value.dtype.name, **options)
    if value.dtype.name in ("float64", "complex128") and value.any():
        variable.assign(value)  # On torch, an initializer's values pass through float32.
    return variable


def widened(value: Any, narrow: str, **options: Any) -> Any:
    """A float32 variable, where `rounding="nearest"` has one of 16 bits. Each loads the other."""
    variable = holding(np.asarray(value, np.float32), BACKEND.Widened, **options)
    variable.narrow = narrow
    return variable


def add(optimizer: Any, make: Callable[..., Any], name: str, **options: Any) -> Any:
    """A new variable of the optimizer, which no subclass takes for one of its own."""
    with BACKEND.once():
        with keras.name_scope(optimizer.name, caller=optimizer):
            variable = make(trainable=False, name=name, **options)
        optimizer._track_variable(variable)
    return variable


def add_beside(
    optimizer: Any, variable: Any, make: Callable[..., Any], name: str, is_sharded: bool = True
) -> Any:
    """A new slot on the devices of its variable. One that `is_sharded` has its layout."""
    layout = is_sharded and getattr(variable, "_layout", None)
    name = f"{path_of(variable).replace('/', '_')}_{name}"
    with BACKEND.once(), BACKEND.scope(optimizer, beside=variable):
        return add(optimizer, make, name, **{"layout": layout} if layout else {})


def start_of(tensor: Tensor, slot: str) -> np.ndarray:
    start = tensor.program.initial_values(NUMPY, tensor.rule._hypers)[slot]
    return Driver().full(tensor, slot, start, None)
