"""All that we use of TensorFlow's private API. Without a hook, a slower or stricter path runs.

Tests in tests/tf fail if one changes. No value depends on them. Without

- `ConcreteFunction._call_flat`, the slower public call runs;
- `get_enclosing_xla_context`, a step takes the path of a plain graph, which XLA also compiles, and
  `record` goes by the model's `jit_compile`;
- `_trackable_children`, TensorFlow's own tracking writes checkpoints with other keys;
- `_lookup_dependency`, `_deferred_dependencies`, `_handle_deferred_dependencies` or
  `all_python_objects`, a checkpoint's state for other variables is an error, and is not skipped.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

_HELD_BACK = ("count", "learning_rate", "state")


def _hook(owner: Any, name: str) -> Any:
    return getattr(owner, name, None)


def in_xla(if_unknown: bool = False) -> bool:
    """Whether the caller is being traced for XLA."""
    context = _hook(_hook(tf, "__internal__"), "get_enclosing_xla_context")
    return if_unknown if context is None else context() is not None


def call_flat(concrete: Any, tensors: Sequence[Any]) -> Any:
    """A public call matches each argument to the signature, which costs more than a small step."""
    call = _hook(concrete, "_call_flat")
    return concrete(*tensors) if call is None else call(tensors, [])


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


def release(owner: Any, children: Mapping[str, Any]) -> None:
    """Give these children the values that a checkpoint holds back for them."""
    for name in children.keys() & (_held_back(owner) or {}):
        owner._handle_deferred_dependencies(name, children[name])


def drop(owner: Any) -> list[Any] | None:
    """Forget what is held back. Returns all that the checkpoint restores, or None if unknown."""
    held = _held_back(owner) or {}
    positions = [position for name in list(held) for position in held.pop(name)]
    restored = positions and _hook(_hook(positions[-1], "checkpoint"), "all_python_objects")
    return list(restored) if restored else None


def _held_back(owner: Any) -> Any:
    can_release = _hook(owner, "_handle_deferred_dependencies")
    return can_release and _hook(owner, "_deferred_dependencies")
