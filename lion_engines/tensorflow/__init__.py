"""Running a rule over TensorFlow's variables. It knows nothing of Keras.

`apply_updates` is the entry. On a CPU it runs the fused kernels (`fused.py`), and elsewhere XLA's
own operations (`in_place.py`), with the same values.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from lion_core._frontend import SharedSlots

from . import fused, in_place
from .in_place import Results, Update


def apply_updates(
    updates: Sequence[Update],
    hypers: Mapping[str, Any],
    count: Any,
    shared: SharedSlots,
    is_regular: bool,
) -> Results:
    """Take the step after `count` earlier ones. The `hypers` include the shared slots.

    A replica changes its own copy of each variable. A fused step is compiled for all its tensors
    together, so eagerly it needs the promise that this set of them `is_regular`.
    """
    advance = shared.advance(x.program for x in updates)
    dense = [x for x in updates if not isinstance(x.grad, tf.IndexedSlices)]
    if not (dense and (is_regular or not tf.executing_eagerly()) and fused.can_fuse(updates)):
        return in_place.apply_updates(updates, hypers, count, advance)
    if rows := [x for x in updates if isinstance(x.grad, tf.IndexedSlices)]:
        in_place.apply_updates(rows, hypers, count)  # They have no `values`, and are in no total.
    values, advanced = fused.apply_updates(dense, hypers, count, advance)
    found = iter(values)
    return [{} if isinstance(x.grad, tf.IndexedSlices) else next(found) for x in updates], advanced
