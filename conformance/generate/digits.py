"""Real gradients: a small network that trains on scikit-learn's digits.

Every sum is taken term by term and the loss needs no `exp`, so no BLAS or libm has a say in a bit.
"""

from functools import reduce
from typing import NamedTuple

import numpy as np
from sklearn.datasets import load_digits

from lion_conformance._common.arrays import Tensors
from lion_conformance._harness.vectors.streams import Noise, Stream
from lion_core import Rule

_HIDDEN, _CLASSES, _BATCH, _STEPS = 8, 10, 64, 32


class Training(NamedTuple):
    stream: Stream
    losses: list[float]


def train(rule: Rule) -> Training:
    """Train with `rule`, and record the gradient of each step."""
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32)
    noise = Noise("digits")
    start = {
        "weight": (noise.uniform((images.shape[1], _HIDDEN)) / 4).astype(np.float32),
        "bias": np.zeros(_HIDDEN, np.float32),
        "output": (noise.uniform((_HIDDEN, _CLASSES)) / 2).astype(np.float32),
    }
    params, state, recorded, losses = start, rule.init(start), [], []
    for _ in range(_STEPS):
        batch = noise.integers(0, len(images), (_BATCH,))
        loss, grads = loss_and_gradients(params, images[batch], labels[batch])
        params, state = rule.step(params, grads, state)
        recorded.append(grads)
        losses.append(loss)
    stacked = {name: np.stack([grads[name] for grads in recorded]) for name in start}
    return Training(Stream(start, stacked, _STEPS), losses)


def loss_and_gradients(
    params: Tensors, images: np.ndarray, labels: np.ndarray
) -> tuple[float, Tensors]:
    """One ReLU layer, under the squared hinge loss of each class against the rest."""
    signs = np.where(labels[:, None] == np.arange(_CLASSES), 1, -1).astype(images.dtype)
    hidden = _relu(_product(images, params["weight"]) + params["bias"])
    shortfall = _relu(1 - signs * _product(hidden, params["output"]))

    d_scores = -signs * shortfall / len(images)
    d_hidden = np.where(hidden > 0, _product(d_scores, params["output"].T), 0)
    grads = {
        "weight": _product(images.T, d_hidden),
        "bias": reduce(np.add, d_hidden),
        "output": _product(hidden.T, d_scores),
    }
    return float(np.sum(shortfall**2)) / (2 * len(images)), grads


def _relu(x: np.ndarray) -> np.ndarray:
    return np.where(x > 0, x, 0)  # np.maximum leaves the sign of a zero to the processor.


def _product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return reduce(np.add, (column[:, None] * row for column, row in zip(a.T, b, strict=True)))
