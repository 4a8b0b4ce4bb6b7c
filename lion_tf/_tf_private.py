"""All that checkpoints use of TensorFlow's private API. Without a hook, a stricter path runs.

Tests in tests/tf fail if one changes. No value depends on them. Without

- `_trackable_children`, TensorFlow's own tracking writes checkpoints with other keys;
- `_lookup_dependency`, `_deferred_dependencies`, `_handle_deferred_dependencies` or
  `all_python_objects`, a checkpoint's state for other variables is an error, and is not skipped;
- `value_tensors`, state for other variables of the same shapes is not recognised;
- `_dense_var_to_tensor`, the `value` of an int8 slot converts to its codes.

A variable's `_serialize_to_tensors` and `_restore_from_tensors` are Keras's own way into a
checkpoint, and we extend them.
"""

from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from lion_engines.tensorflow import private

_HELD_BACK = ("count", "learning_rate", "state")
_VALUE = "VARIABLE_VALUE"


class GuardedOptimizer(keras.optimizers.Optimizer):
    """A checkpoint restores its `_guard` first, and holds the rest back for `release` or `drop`."""

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        if save_type != "checkpoint":
            children = super()._trackable_children(save_type, **kwargs)
            return {name: child for name, child in children.items() if child is not self._guard}
        # The checkpoint of every Keras optimizer has "_iterations". Under that name the guard also
        # meets those of stock optimizers, which would otherwise be skipped without a word.
        return {"_iterations": self._guard, **self._guard.guarded()}

    def _lookup_dependency(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """A checkpoint holds back what it cannot find."""
        hidden = name in _HELD_BACK and _held_back(self) is not None
        return None if hidden else super()._lookup_dependency(name, *args, **kwargs)


class RestoredVariable(keras.Variable):
    """What a checkpoint holds for it passes through the function `restored`, if it has one."""

    restored: Callable[[Any], Any] | None = None

    def _serialize_to_tensors(self) -> dict[str, Any]:
        """Under a strategy, Keras hands over the `tf.Variable`, which `convert_as` may change."""
        tensors = super()._serialize_to_tensors().items()
        return {k: x.read_value() if isinstance(x, tf.Variable) else x for k, x in tensors}

    def _restore_from_tensors(self, tensors: Mapping[str, Any]) -> Any:
        convert = self.restored or (lambda value: value)
        return super()._restore_from_tensors({k: convert(x) for k, x in tensors.items()})


class WidenedVariable(keras.Variable):
    """A checkpoint restores only the dtype that it is asked for, so this is saved as `narrow`.

    Where that loses digits, a child has them all.
    """

    narrow: str
    _has_child = False

    def _serialize_to_tensors(self) -> dict[str, Any]:
        return {_VALUE: tf.cast(self.value, self.narrow)}

    def _copy_trackable_to_cpu(self, object_map: dict[Any, Any]) -> None:
        super()._copy_trackable_to_cpu(object_map)
        object_map[self] = tf.Variable(tf.cast(object_map[self.value], self.narrow))

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        if save_type != "checkpoint":
            return super()._trackable_children(save_type, **kwargs)
        kept = tf.cast(tf.cast(self.value, self.narrow), tf.float32) == self.value
        return {} if tf.get_static_value(tf.reduce_all(kept)) else {"wide": self.value}

    def _lookup_dependency(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """A checkpoint looks for every child before it restores a tensor."""
        self._has_child = name == "wide"
        return self.value if self._has_child else None

    def _restore_from_tensors(self, tensors: Mapping[str, Any]) -> Any:
        has_child, self._has_child = self._has_child, False
        wide = {_VALUE: tf.cast(tensors[_VALUE], tf.float32)}
        return None if has_child else super()._restore_from_tensors(wide)


def saved_values(owner: Any) -> tuple[Any, Callable[[Any], Any]] | None:
    """The count that a checkpoint holds back, and a function for what it has for any variable."""
    position = (_held_back(owner) or {}).get("count", [None])[-1]
    if not private.hook(position, "value_tensors"):
        return None

    def of(variable: Any) -> Any:
        bound = position.checkpoint.object_by_proto_id.items()
        found = (position.create_child_position(at) for at, x in bound if x is variable)
        return next((each.value_tensors().get(_VALUE) for each in found), None)

    return position.value_tensors()[_VALUE], of


def convert_as(variable: Any, other: Any) -> None:
    """Have `tf.convert_to_tensor` give the other's value for a `tf.Variable`."""
    variable._dense_var_to_tensor = lambda *args, **kwargs: tf.convert_to_tensor(other)


def release(owner: Any, children: Mapping[str, Any]) -> None:
    """Give these children the values that a checkpoint holds back for them."""
    for name in children.keys() & (_held_back(owner) or {}):
        owner._handle_deferred_dependencies(name, children[name])


def drop(owner: Any) -> list[Any] | None:
    """Forget what is held back. Returns all that the checkpoint restores, or None if unknown."""
    held = _held_back(owner) or {}
    positions = [position for name in list(held) for position in held.pop(name)]
    checkpoint = positions and private.hook(positions[-1], "checkpoint")
    restored = private.hook(checkpoint, "all_python_objects")
    return list(restored) if restored else None


def _held_back(owner: Any) -> Any:
    can_release = private.hook(owner, "_handle_deferred_dependencies")
    return can_release and private.hook(owner, "_deferred_dependencies")
