"""What a model's layers say of each variable, for `Partition.muon()`."""

from typing import Any

import keras
from keras import layers

from lion_core._frontend import HEADS, PIXEL_CHANNELS, Weight

from .variables import path_of

_TABLES = (
    layers.Embedding,
    layers.LayerNormalization,
    layers.DepthwiseConv1D,
    layers.DepthwiseConv2D,
)
_CONVOLUTIONS = (layers.Conv1D, layers.Conv2D, layers.Conv3D)
_TRANSPOSED = (layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose)
_LINEAR = (layers.Dense, layers.EinsumDense, *_CONVOLUTIONS, *_TRANSPOSED)


def weights_of(model: Any) -> dict[str, Weight]:
    """Of the trainable variables, by path."""
    if not isinstance(model, layers.Layer):
        raise TypeError(f"model must be a Keras model or layer, got {type(model).__name__}")
    if not model.built or not model.weights:
        raise ValueError("the model has no variables yet: build it, or call it once, first")
    inner = list(model._flatten_layers())
    outer = [layer for layer in inner if _is_outer(layer)] + _heads(model, inner)
    apart = {id(variable) for layer in outer for variable in layer.weights}
    owners = {id(variable): layer for layer in inner for variable in layer.weights}
    return {
        path_of(x): Weight(tuple(x.shape), id(x) not in apart, *_axes(owners[id(x)], x))
        for x in model.trainable_variables
    }


def _is_outer(layer: Any) -> bool:
    if isinstance(layer, _CONVOLUTIONS) and layer.built:
        return bool(layer.kernel.shape[-2] * layer.groups <= PIXEL_CHANNELS)
    return isinstance(layer, _TABLES) or type(layer).__name__.endswith("Normalization")


def _axes(layer: Any, variable: Any) -> tuple[tuple[int, ...] | None, tuple[int, ...] | None]:
    """Those of the outputs, where they are not the usual ones, and those that count matrices."""
    if isinstance(layer, _TRANSPOSED):
        return (-2,), None
    if isinstance(layer, layers.EinsumDense) and variable.name == "kernel":
        inputs, kernel, outputs = layer.equation.replace("->", ",").split(",")
        kept = [at for at, letter in enumerate(kernel) if letter in outputs]
        batch = tuple(at for at in kept if kernel[at] in inputs)
        own = tuple(at for at in kept if at not in batch)
        return own if len(kernel) > 2 or own != (1,) else None, batch or None
    is_known = isinstance(layer, (*_LINEAR, layers.SeparableConv1D))
    return (-1,) if is_known and len(variable.shape) == 3 else None, None


def _heads(model: Any, inner: list[Any]) -> list[Any]:
    """Those that their names tell, or else the last layer, if it is in no block."""
    found = [layer for layer in inner[1:] if layer.name in HEADS]
    if found or sum(len(x.shape) > 1 for x in model.weights) < 2:
        return found
    layer = model
    while isinstance(layer, keras.Model):
        own = [x for x in layer.layers if any(len(w.shape) > 1 for w in x.weights)]
        layer = own[-1] if own else None
    return [layer] if isinstance(layer, _LINEAR) else []
