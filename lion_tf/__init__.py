"""The rules of lion_core as Keras 3 optimizers on TensorFlow, and in a form without variables.

>>> import tensorflow as tf
>>> w = tf.Variable([1.0, 1.0])
>>> Lion(learning_rate=0.25).apply([tf.constant([3.0, -3.0])], [w])
>>> w.numpy().tolist()
[0.75, 1.25]
"""

from lion_core._util.extras import require as _require

_require("lion_tf", "tensorflow", "tensorflow", "keras")

from ._classes import SGD, Adagrad, Adam, AdamW, Lamb, Lion, RMSprop, Yogi, from_rule  # noqa: E402
from ._functional import State, functional  # noqa: E402
from ._porting.record import record  # noqa: E402
from ._porting.snapshot import restore, snapshot  # noqa: E402

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Lamb",
    "Lion",
    "RMSprop",
    "State",
    "Yogi",
    "from_rule",
    "functional",
    "record",
    "restore",
    "snapshot",
]
