"""The rows that a sparse gradient touches, in shapes that do not depend on which they are."""

from typing import Any

import tensorflow as tf

from .private import in_xla


class Rows:
    """One row for each index. Repeats all get their sum, so they all write the same values.

    XLA compiles for each shape. So a number of indices that may vary is filled up to a power of
    two, with zero gradients for row 0, which change nothing.

    Attributes:
        grad: The gradient of each row.
    """

    def __init__(self, grad: tf.IndexedSlices) -> None:
        indices, size = grad.indices, tf.size(grad.indices)
        rows = tf.maximum(indices, 0)  # A negative index is dropped, as in the dense form.
        if not in_xla() and (tf.executing_eagerly() or indices.shape[0] is None):
            rows = tf.pad(rows, [[0, _power_of_two(size) - size]])
        groups = tf.unique(rows).idx
        targets = tf.where(indices < 0, -1, groups[:size])
        sums = tf.math.unsorted_segment_sum(grad.values, targets, tf.size(rows))
        self._rows, self.grad = rows, tf.gather(sums, groups)

    def read(self, variable: Any) -> Any:
        handle, dtype = variable.handle, variable.dtype
        return tf.raw_ops.ResourceGather(resource=handle, indices=self._rows, dtype=dtype)

    def write(self, variable: Any, value: Any) -> None:
        handle = variable.handle
        tf.raw_ops.ResourceScatterUpdate(resource=handle, indices=self._rows, updates=value)


def _power_of_two(size: Any) -> Any:
    """The smallest that is at least `size`, or 0 for 0."""
    powers = tf.constant([0, *(2**n for n in range(31))])
    return tf.reduce_min(tf.where(powers < size, tf.int32.max, powers))
