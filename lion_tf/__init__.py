"""The rules of lion_core as Keras 3 optimizers on TensorFlow, and in a form without variables.

>>> import tensorflow as tf
>>> w = tf.Variable([1.0, 1.0])
>>> Lion(learning_rate=0.25).apply([tf.constant([3.0, -3.0])], [w])
>>> w.numpy().tolist()
[0.75, 1.25]
"""

from lion_core._backend import require as _require

_require("lion_tf", "tensorflow", "tensorflow", "keras")

from . import _classes
from ._classes import *
from ._from_rule import from_rule
from ._functional import State, functional
from ._porting.record import record
from ._porting.snapshot import restore, snapshot

__all__ = ["State", "from_rule", "functional", "record", "restore", "snapshot"]
__all__ += _classes.__all__
