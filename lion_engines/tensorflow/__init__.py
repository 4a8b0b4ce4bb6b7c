"""Running a rule over TensorFlow's variables. It knows nothing of Keras.

`apply_updates` is the entry. On a CPU it runs the fused kernels (`fused.py`), and elsewhere XLA's
own operations (`in_place.py`), with the same values.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from . import fused, in_place
from .in_place import Update


def apply_updates(
    updates: Sequence[Update], hypers: Mapping[str, Any], count: Any, is_regular: bool
) -> list[dict[str, Any]]:
    """Take the step after `count` earlier ones. Returns each update's new `values`.

    A replica changes its own copy of each variable. A fused step is compiled for all its tensors
    together, so eagerly it needs the promise that this set of them `is_regular`.
    """
    dense = [x for x in updates if not isinstance(x.grad, tf.IndexedSlices)]
    if not (dense and (is_regular or not tf.executing_eagerly()) and fused.can_fuse(updates)):
        return in_place.apply_updates(updates, hypers, count)
    if rows := [x for x in updates if isinstance(x.grad, tf.IndexedSlices)]:
        in_place.apply_updates(rows, hypers, count)  # They have no `values`, and are in no norm.
    found = iter(fused.apply_updates(dense, hypers, count))
    return [{} if isinstance(x.grad, tf.IndexedSlices) else next(found) for x in updates]
