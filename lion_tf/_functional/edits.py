"""Noticing that a loop has computed with the int8 codes of a functional state.

A step's count remembers the codes that came with it. A state that was loaded has another count.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from .nest import NEST


def remember_codes(count: Any, slots: Any) -> None:
    leaves = NEST.leaves(slots).items()
    count._lion_codes = {keys: leaf for keys, leaf in leaves if leaf.dtype == tf.int8}


def check_codes(count: Any, slots: Any) -> None:
    """Zeros pass, since they are a slot of zeros."""
    remembered = getattr(count, "_lion_codes", {})
    for keys, leaf in NEST.leaves(slots).items() if remembered else ():
        if (codes := remembered.get(keys, leaf)) is not leaf:
            old, new = tf.get_static_value(codes), tf.get_static_value(leaf)
            if new is not None and np.any(new) and not np.array_equal(old, new):
                raise ValueError(
                    f"slot {NEST.path(keys)!r} holds int8 codes, which cannot be computed with: "
                    "to edit a slot, give it another slot_dtype"
                )
