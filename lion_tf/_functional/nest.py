"""The core's functional driver, over any `tf.nest` of tensors."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from lion_core._frontend import Driver, Tensor, filled
from lion_engines.tensorflow.ops import as_reals, from_reals

from .._backends.tf_tensors import describe


class NestDriver(Driver):
    output_axis = -1
    parameter: Any = staticmethod(describe)
    as_reals: Any = staticmethod(as_reals)

    def children(self, tree: Any) -> Mapping[Any, Any] | None:
        """In the order of `tf.nest.flatten`."""
        if not tf.nest.is_nested(tree):
            return None
        if isinstance(tree, Mapping):
            return {key: tree[key] for key in sorted(tree)}
        if hasattr(tree, "__attrs_attrs__"):
            return {field.name: getattr(tree, field.name) for field in tree.__attrs_attrs__}
        branches = tree.__tf_flatten__()[1] if hasattr(tree, "__tf_flatten__") else tree
        return super().children(tree) or dict(enumerate(branches))

    def replaced(self, tree: Any, new: dict[Any, Any]) -> Any:
        return tf.nest.pack_sequence_as(tree, [new.get(*x) for x in self.leaves(tree).items()])

    def dtype_of(self, leaf: Any) -> str:
        return leaf.dtype.name

    def array(self, leaf: Any, shape: tuple[int, ...]) -> Any:
        # The derivative of the flush and of the norms would be wrong, and none is better than that.
        tensor = tf.stop_gradient(tf.convert_to_tensor(leaf))
        open_shape = not tensor.shape.is_fully_defined() and tensor.shape.is_compatible_with(shape)
        return tf.ensure_shape(tensor, shape) if open_shape else tensor

    def full(self, tensor: Tensor, name: str, start: Any, param: Any) -> Any:
        dtype, shape = tensor.slot(name)
        if dtype == "int8" and start:
            return tf.constant(filled(shape, dtype, start))
        return tf.fill(shape, filled((), dtype, start))

    def scalar(self, value: Any) -> Any:
        return tf.reshape(value, ())

    def from_reals(self, reals: Any, dtype: str, shape: tuple[int, ...]) -> Any:
        tensor = from_reals(reals, dtype)
        tensor.set_shape(shape)
        return tensor


NEST = NestDriver()
