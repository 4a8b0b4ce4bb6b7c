"""Whether two models' norms have the same eps, from gradients of a batch of any size.

A norm undoes the scale of its input, but for its eps. So over the layers that write that input,
`sum(weight * gradient)` nearly cancels, and what is left is proportional to the eps. Which layers
those are is guessed, and a guess counts only if the sum does cancel.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise, takewhile
from typing import NamedTuple

import numpy as np
from numpy.linalg import norm

from lion_conformance._common.arrays import wide

from .gaps import Gaps
from .layers import Layers, Moment, is_norm

#: A sum cancels if it is below this share of its terms. Rounding leaves up to the second.
_CANCELS, _ROUNDING = 0.1, 3e-6
#: Another eps changes the sum this many times more than the gradients, and explains this share of
#: their gap.
_MARGIN, _SHARE = 10, 0.1
_PROJECTION = re.compile(r"(^|[./_])(o|out|wo|o_proj|out_proj|c_proj)$")


class Eps(NamedTuple):
    """What the layers that write to some norms show.

    Attributes:
        norm: None for all the norms on a residual stream.
        larger: The side with the larger eps, or None if they are the same.
    """

    norm: str | None
    larger: int | None


def compare_eps(
    layers: Layers, steps: Sequence[tuple[Moment, Moment]], peak: float
) -> Iterator[Eps]:
    """`layers` are in the forward pass's order, and `peak` is the largest gap of any gradient."""
    names = [name for own in layers.values() for name in own]
    steps = [step for step in steps if all(n in run.grads for run in step for n in names)]
    if len(steps) < 2:  # One alone may cancel by chance.
        return
    sums = {layer: _sums(own, steps) for layer, own in layers.items()}
    gaps = np.array([Gaps(*map(_normalised, step)).overall.relative() for step in steps])
    for name, signs in _writers(layers, steps[0][0]):
        size = np.sqrt(sum(sums[layer][1] for layer in signs))
        left = sum(sign * sums[layer][0] for layer, sign in signs.items()) / size
        small, apart = min(left, key=norm), norm(left[0] - left[1])
        if norm(small) < _CANCELS * np.sqrt(len(steps)):
            least = (
                _ROUNDING + _MARGIN * norm(np.maximum(gaps, peak / 3) * small) + _SHARE * gaps[0]
            )
            yield Eps(name, int(norm(left[1]) > norm(left[0])) if apart > least else None)


def _sums(names: list[str], steps: Sequence[tuple[Moment, Moment]]) -> np.ndarray:
    """Of the terms and of their squares, by side and step."""

    def of(run: Moment) -> np.ndarray:
        terms = (wide(run.weights[name]) * wide(run.grads[name]) for name in names)
        return np.sum([(x.sum(), x @ x) for x in terms], axis=0)

    return np.transpose([[of(run) for run in step] for step in steps])


def _normalised(run: Moment) -> dict[str, np.ndarray]:
    """One loop may clip."""
    size = norm([norm(wide(grad)) for grad in run.grads.values()])
    return {name: wide(grad) / size for name, grad in run.grads.items()}


def _parent(layer: str) -> str:
    return re.sub(r"[^./]*$", "", layer)


def _writers(layers: Layers, at: Moment) -> Iterator[tuple[str | None, dict[str, int]]]:
    """Each norm with the layer before it, and then the ways in which a stream is often written."""
    norms = [layer for layer, own in layers.items() if is_norm(own, at)]
    before = {b: a for a, b in pairwise(layers) if b in norms and a not in norms}
    yield from ((name, {layer: 1}) for name, layer in before.items())
    others = [layer for layer in layers if layer not in norms]
    if len(before) < 2:
        return
    embeddings = [*takewhile(lambda x: _parent(x) == _parent(others[0]), others)][:2]
    projections = filter(_PROJECTION.search, others)
    for writers in (before.values(), [*before.values(), *projections]):
        stream = dict.fromkeys([*embeddings, *writers], 1)
        yield None, stream
        yield None, stream | {norms[-1]: -1}  # A tied head reads what the last norm writes.
