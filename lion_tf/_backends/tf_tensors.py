"""From what TensorFlow calls a gradient to the dense tensors that programs take."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from lion_core._frontend import check_shape
from lion_core._util.dtypes import check_gradient, check_parameter, name_of
from lion_engines.tensorflow.private import in_xla

from .base import Parameter

SPARSE = (tf.IndexedSlices, tf.SparseTensor)


def describe(path: str, tensor: Any) -> Parameter:
    """The checked description of anything that has a shape and a dtype."""
    if not (hasattr(tensor, "shape") and hasattr(tensor, "dtype")):
        raise TypeError(f"parameter {path!r} must have a shape and a dtype, got {tensor!r}")
    check_parameter(path, name_of(tensor.dtype))
    shape = tf.TensorShape(tensor.shape)
    if not shape.is_fully_defined():
        raise ValueError(f"parameter {path!r} must have a known shape, got {shape}")
    return Parameter(path, tuple(shape), name_of(tensor.dtype))


def checked_gradients(
    grads: Sequence[Any], parameters: Sequence[Parameter], keep_rows: bool = False
) -> list[Any]:
    """As dense tensors, with repeated indices summed, unless `keep_rows`. None stays None."""
    convert = _rows_or_dense if keep_rows else dense
    found = [None if g is None else convert(g, p) for g, p in zip(grads, parameters, strict=True)]
    present = {at: grad for at, grad in enumerate(found) if isinstance(grad, tf.Tensor)}
    if all(grad.shape.is_fully_defined() for grad in present.values()):
        return found
    # Some shapes are known only when the graph runs. No update may start before all have passed.
    checked = tf.identity_n(
        [tf.ensure_shape(grad, parameters[at].shape) for at, grad in present.items()]
    )
    present = dict(zip(present, checked, strict=True))
    return [present.get(at, grad) for at, grad in enumerate(found)]


def require(condition: Any, message: str) -> None:
    """Raise a ValueError now, or fail when the graph runs. XLA has no way to fail."""
    known = tf.get_static_value(condition)
    if known is None:
        if not in_xla():
            tf.debugging.Assert(condition, [message])
    elif not known:
        raise ValueError(message)


def dense(grad: Any, parameter: Parameter) -> Any:
    """One gradient as a dense tensor, checked as far as its shape is known."""
    values = _values(grad, parameter)
    if isinstance(grad, tf.IndexedSlices):
        values = tf.math.unsorted_segment_sum(values, _indices(grad, parameter), parameter.shape[0])
    elif isinstance(grad, tf.SparseTensor):
        values = tf.scatter_nd(grad.indices, values, grad.dense_shape)
    if not values.shape.is_compatible_with(parameter.shape):
        check_shape("the gradient", parameter.path, values.shape, parameter.shape)
    return values


def _rows_or_dense(grad: Any, parameter: Parameter) -> Any:
    """`IndexedSlices` stay such if their rows are known to have the right shape."""
    if isinstance(grad, tf.IndexedSlices):
        values, indices = _values(grad, parameter), _indices(grad, parameter)
        has_rows = values.shape.rank and values.shape[1:] == parameter.shape[1:]
        if has_rows and indices.shape.is_compatible_with(values.shape[:1]) and indices.shape.rank:
            return tf.IndexedSlices(values, indices, tf.constant(parameter.shape, tf.int64))
    return dense(grad, parameter)


def _values(grad: Any, parameter: Parameter) -> Any:
    values = grad.values if isinstance(grad, SPARSE) else grad
    hint = None if hasattr(values, "dtype") else parameter.dtype  # For Python numbers.
    values = tf.convert_to_tensor(values, dtype_hint=hint)
    check_gradient(parameter.path, values.dtype.name, parameter.dtype)
    return values


def _indices(grad: tf.IndexedSlices, parameter: Parameter) -> Any:
    """`IndexedSlices` keeps its parts as they were given, which may be lists or tuples."""
    if not parameter.shape:
        raise ValueError(f"the gradient of {parameter.path!r} has rows, but that is a scalar")
    if grad.dense_shape is not None:
        declared = tf.get_static_value(tf.convert_to_tensor(grad.dense_shape))
        if declared is not None:
            check_shape("the gradient", parameter.path, declared.tolist(), parameter.shape)
    indices = tf.convert_to_tensor(grad.indices, dtype_hint=tf.int64)
    known, rows = tf.get_static_value(indices), parameter.shape[0]
    if known is not None and (known >= rows).any():
        raise ValueError(
            f"the gradient of {parameter.path!r} has row {known.max()}, but there are only {rows}"
        )
    return indices
