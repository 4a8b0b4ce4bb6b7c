"""The rules of lion_core as Keras 3 optimizers, and for TensorFlow in a form without variables.

They run on Keras's TensorFlow, JAX and torch backends, on that framework's kernels: eagerly, in a
graph and under `jit_compile`. A SavedModel that holds a step loads without lion-suite.

A class takes Keras's arguments, in Keras's order up to `weight_decay`, and the rule's other
settings by keyword. Give at most one of `clip`, `clipvalue`, `clipnorm` and `global_clipnorm`.
`Lion` also takes the `lr`, `betas` and `use_triton=False` of older ports. A subclass that overrides
`update_step`, or Keras's clipping or decay, is refused.

- A step unscales, sums over replicas, accumulates, runs the rule, updates the EMA and applies
  constraints. So under `tf.distribute.MirroredStrategy` it clips the sum, where Keras clips each
  replica's part. `keras.distribution` works on JAX and torch. On torch, each rank gathers a tensor
  to step it.
- A traced step keeps its arguments, except the learning rate. A `LearningRateSchedule` counts
  micro-batches. Our `schedule` counts updates, and `optimizer.learning_rate` does not include its
  factor.
- A `Partition`'s `learning_rate` is its first part's. Change other settings in `optimizer.parts`.
- `no_decay` searches `variable.path`, such as `dense/bias`, and `exclude_from_weight_decay`
  searches `variable.name`. Both are saved.
- Variables may be 16-bit, float32, float64 or complex. A `None` gradient leaves its variable and
  slots alone. `IndexedSlices` cost only their rows in plain SGD and Adagrad, and are otherwise made
  dense.

**Saving.** `.keras`, `.weights.h5` and `tf.train.Checkpoint` resume exactly. The last two hold no
settings but the learning rate. `optimizer.variables` starts with a `stamp` of the rule and its
layout, so state that does not fit leaves the optimizer as it was.

- Another rule's state is a ValueError. To take only the model from a `tf.train.Checkpoint`, restore
  it before `compile`.
- The state of other variables, as after freezing a layer, is skipped with a warning. `set_weights`
  and a built `LossScaleOptimizer` raise an error instead.
- `load_weights` skips an optimizer that is not built, as in Keras, so call `optimizer.build` first.
- Assigning zeros to its variables resets an optimizer. As in Keras, that zeroes the learning rate
  too.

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
