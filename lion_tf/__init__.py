"""The rules of lion_core as Keras 3 optimizers, and for TensorFlow in a form without variables.

>>> import keras
>>> w = keras.Variable([1.0, 1.0])
>>> Lion(learning_rate=0.25).apply([keras.ops.array([3.0, -3.0])], [w])
>>> w.numpy().tolist()
[0.75, 1.25]
"""

import os as _os
import sys as _sys
import typing as _typing
from importlib import import_module as _import_module
from importlib.util import find_spec as _find_spec

from lion_core._util.doors import adopt as _adopt
from lion_core._util.doors import doors as _doors
from lion_core._util.extras import require as _require

_has_backend = _find_spec("tensorflow") or _os.environ.get("KERAS_BACKEND") in ("jax", "torch")
_require("lion_tf", "keras" if _has_backend else "tensorflow", "keras")
try:
    _import_module("keras")
except ModuleNotFoundError as _error:
    if (_error.name or "").partition(".")[0] != "tensorflow":
        raise
    _require("lion_tf, unless KERAS_BACKEND is jax or torch,", "tensorflow", "tensorflow")
    raise

from . import _optimizers, optimizers
from ._from_rule import FromRule as _FromRule
from ._from_rule import from_rule
from ._optimizers import *

if _typing.TYPE_CHECKING or _sys.modules.get("tensorflow"):
    from ._functional import State, functional

if _typing.TYPE_CHECKING:
    from lion_porting.libraries.keras.live import AuditCallback, record, restore, snapshot
else:
    _door, __dir__ = _doors(
        __name__,
        dict.fromkeys(
            ["AuditCallback", "record", "restore", "snapshot"], "lion_porting.libraries.keras.live"
        ),
    )

    def __getattr__(name: str) -> _typing.Any:
        if name == "FromRule":  # Pickles name it, but only `from_rule` makes one.
            return _FromRule
        if name not in ("State", "functional"):  # These need TensorFlow on every backend.
            return _door(name)
        _require(f"lion_tf.{name}", "tensorflow", "tensorflow")
        return getattr(_import_module("._functional", __name__), name)


__all__ = ["AuditCallback", "from_rule", "optimizers", "record", "restore", "snapshot"]
__all__ += _optimizers.__all__
if _find_spec("tensorflow"):
    __all__ += ["State", "functional"]

# Saved models and pickles name this package, so that its modules may move.
_adopt(globals())
from_rule.__module__ = _FromRule.__module__ = __name__
