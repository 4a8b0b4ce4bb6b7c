"""Sketches of a Keras model's forward pass and loss, when it is called with `training=True`."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import keras

from lion_core._util.dtypes import name_of
from lion_porting.trace.sketches import TF32, Tape, epsilon_of, of_array, places
from lion_tf._backends import BACKEND


def sketch(x: Any) -> tuple[float, Any, Any] | None:
    """The backend's own tensors, with a size that is one too."""
    x = x.value if isinstance(x, keras.Variable) else x
    if keras.backend.backend() == "jax":
        from ...optax.live.forward import sketch as own
    elif keras.backend.backend() == "torch":
        from ...torch.live.forward import sketch as own
    else:
        own = _in_tensorflow
    return own(x)


def _in_tensorflow(x: Any) -> tuple[float, Any, Any] | None:
    import tensorflow as tf

    if found := of_array(x):
        return found[0], tf.constant(found[1], tf.int64), tf.cast(found[2], tf.float32)
    if not isinstance(x, tf.Tensor | tf.Variable) or x.shape.rank is None or 0 in x.shape:
        return None
    if not (x.dtype.is_floating or x.dtype.is_integer or x.dtype.is_bool):
        return None
    shape = [n or tf.shape(x, tf.int64)[at] for at, n in enumerate(x.shape)]
    flat = tf.reshape(tf.stop_gradient(x), [-1])
    if not x.shape.is_fully_defined():  # It may turn out to be empty.
        flat = tf.pad(flat, [[0, tf.cast(tf.size(flat) == 0, tf.int32)]])
    at = tf.stack(places([n if isinstance(n, int) else tf.maximum(n, 1) for n in shape]))
    values = tf.gather(flat, tf.minimum(at, tf.size(flat, tf.int64) - 1))
    epsilon = epsilon_of(name_of(x.dtype), TF32 * bool(tf.config.list_logical_devices("GPU")))
    values = values if x.dtype == tf.float64 else tf.cast(values, tf.float32)
    return epsilon, tf.cast(math.prod(shape), tf.int64), values


def _scope() -> Any:
    """What is traced inside a loop or a branch cannot leave it."""
    if keras.backend.backend() == "jax":
        from jax.extend.core import get_opaque_trace_state

        return get_opaque_trace_state()
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        return tf.compat.v1.get_default_graph()
    return None


class Watcher:
    def __init__(self, model: keras.Model, send: Callable[[Tape], None]) -> None:
        self._model, self._send = model, send
        self._tape: Tape | None = None
        self._scope: Any = None
        self._is_training = False  # In the model's latest call.

    def wrappers(self) -> Iterator[tuple[Any, str, Callable[..., Any]]]:
        """Each takes the method that it wraps, and then that one's arguments."""
        yield self._model, "compute_loss", self._loss
        for layer in self._model._flatten_layers():
            yield layer, "call", partial(self._call, layer)

    def _loss(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loss = original(*args, **kwargs)
        if self._is_training:
            self._send_loss(loss)
        return loss

    @BACKEND.untranslated
    def _send_loss(self, loss: Any) -> None:
        (tape := Tape(sketch)).add("", "loss", "", [loss])
        self._send(tape)

    def _call(self, layer: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        tape = self._enter(layer, (args, kwargs))
        try:
            output = original(*args, **kwargs)
        finally:
            if layer is self._model:
                self._tape = None
        self._leave(tape, layer, output)
        return output

    @BACKEND.untranslated
    def _enter(self, layer: Any, arguments: Any) -> Tape | None:
        inputs = [x for x in keras.tree.flatten(arguments) if hasattr(x, "shape")]
        if layer is self._model:
            self._is_training = bool(getattr(layer._get_call_context(), "training", False))
        if layer is self._model and self._is_training:
            self._tape, self._scope = Tape(sketch), _scope()
            self._tape.add("", "data", "", inputs)
        if not self._tape or _scope() != self._scope:
            return None
        self._tape.add(self._name(layer), "input", type(layer).__name__, inputs)
        self._tape.add(self._name(layer), "old buffer", type(layer).__name__, _buffers(layer))
        return self._tape

    @BACKEND.untranslated
    def _leave(self, tape: Tape | None, layer: Any, output: Any) -> None:
        if tape is None:
            return
        name, kind = self._name(layer), type(layer).__name__
        activation = getattr(layer, "activation", None)
        is_fused = layer.weights and activation not in (None, keras.activations.linear)
        draws = bool(layer._seed_generators) and getattr(layer, "dropout", True) != 0
        role = "activated" if is_fused else "output"
        tape.add(name, role, kind, keras.tree.flatten(output), draws)
        tape.add(name, "buffer", kind, _buffers(layer))
        if layer is self._model:
            self._send(tape)

    def _name(self, layer: Any) -> str:
        return "" if layer is self._model else layer.path or layer.name


def _buffers(layer: Any) -> list[Any]:
    return [x for x in layer._non_trainable_variables if "float" in x.dtype]
