"""Where in the model two runs' gradients begin to differ.

A fault in one layer reaches every gradient. But a matrix's gradient is `inputs.T @ errors`, so with
fewer rows in the batch than the matrix is wide, it spans what the inputs span, whatever the errors
are. Two runs have the same spans up to the fault, and no later.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lion_conformance._common.arrays import wide
from lion_core._util.lists import listed

from .gaps import Arrays

#: Of a larger matrix, only this many rows and columns are looked at.
_WIDEST = 1024
#: Singular values below this share of the largest are rounding. A norm, or a softmax behind the
#: layer, takes one from the rank with any batch, so more must be missing.
_RANK, _THIN = 1e-6, 0.9
#: An input differs by this many times the rounding, and by this share of the gradients' gap.
_MARGIN, _SHARE = 10, 0.01

Layers = dict[str, list[str]]


class Moment(NamedTuple):
    """One run before one step, in A's names and layouts."""

    weights: Arrays
    grads: Arrays


class Place(NamedTuple):
    """Where the fault is.

    Attributes:
        layer: None for the data and the loss.
        is_norm: The layer is a norm, and only the scale of its output differs.
    """

    layer: str | None
    summary: str
    evidence: str
    is_norm: bool = False


def layer_of(name: str) -> str:
    return re.sub(r"[./][^./]*$", "", name.removesuffix("/value"))


def by_layer(names: Iterable[str], a: Moment, b: Moment) -> Layers:
    """Those tensors that have a real gradient in both runs."""
    layers: Layers = {}
    for name in names:
        if all(name in run.grads and run.grads[name].dtype.kind != "c" for run in (a, b)):
            layers.setdefault(layer_of(name), []).append(name)
    return layers


def is_norm(tensors: list[str], at: Moment) -> bool:
    return all(at.grads[name].ndim == 1 for name in tensors)


def locate(layers: Layers, a: Moment, b: Moment, drift: float) -> Place | None:
    """`layers` are in the forward pass's order. None if the batch is too large to tell."""
    spans = {layer: span for layer in layers if (span := _span(layers[layer], a, b))}
    # A matrix that is used twice, as a tied embedding is, has a higher rank than the batch.
    rank = np.median([span.rank for span in spans.values()] or 0)
    judged = [layer for layer, span in spans.items() if span.rank <= rank + 1]

    def has_other_input(layer: str) -> bool:
        """A row whose error is zero is missing from a span, so either may be the smaller."""
        if not spans[layer].differs(drift):
            return False
        swapped = _span(layers[layer], b, a)
        return not swapped or swapped.differs(drift)

    other = list(filter(has_other_input, judged))
    differs = next(iter(other), None)
    order = [layer for layer, tensors in layers.items() if not is_norm(tensors, a)]
    same = [layer for layer in judged if layer not in other]
    if order and not same and _other_rows(layers[order[0]], a, b):
        return Place(None, "the data", f"Other rows of {order[0]!r} are looked up.")
    if 2 * len(judged) <= len(order):
        return None
    if differs is None:
        evidence = f"The layers get the same inputs, up to {judged[-1]!r}."
        if judged[-1] == order[-1] and spans[order[-1]].bias:
            return Place(None, "the loss or the labels", evidence)
        where = "around" if judged[-1] == order[-1] else "after"
        summary = f"the loss, the labels, or the model {where} {judged[-1]!r}"
        return Place(judged[-1], summary, evidence)

    names = list(layers)
    before = [at for at in range(names.index(differs)) if names[at] not in order]
    if before and before[-1] - 1 not in before:  # Norms that stand together are not in order.
        norm, readers = names[before[-1]], names[before[-1] + 1 :][:3]
        if any(spans[x].only_rescaled(a, layers[norm], drift) for x in readers if x in judged):
            evidence = "Its output is the first that differs, and only by a factor for each row."
            return Place(norm, f"the eps or the variance of the norm {norm!r}", evidence, True)
    earlier = judged[: judged.index(differs)]
    if same != earlier:  # The layers are not in order, or are in branches.
        evidence = f"The inputs of {listed(other)} differ, and those of {listed(same)} do not."
        return Place(differs, f"the model, before {differs!r}", evidence)
    evidence = f"{differs!r} is the first layer whose input differs."
    if earlier and not spans[earlier[-1]].bias:
        evidence += " A layer without a bias hides the scale of its input: mind the last norm too."
    if not earlier:
        return Place(differs, f"the data, or the model before {differs!r}", evidence)
    return Place(differs, f"the model, between {earlier[-1]!r} and {differs!r}", evidence)


def _other_rows(tensors: list[str], a: Moment, b: Moment) -> bool:
    """Whether this is an embedding that looks up other rows: the rest have no gradient."""
    if len(tensors) > 1 or a.grads[tensors[0]].ndim != 2:
        return False
    ours, theirs = (run.grads[tensors[0]].any(axis=1) for run in (a, b))
    return bool(np.sum(ours != theirs) > max(1, ours.sum() / 10))


class _Span:
    """A layer's gradient in both runs, with the inputs along its first axis.

    Attributes:
        rank: Of A's. It is 0 unless the batch is what limits it.
        bias: Its gradient in both runs, if the layer has one.
    """

    def __init__(self, a: np.ndarray, b: np.ndarray, bias: Sequence[np.ndarray] = ()) -> None:
        self._rows, columns = (np.flatnonzero(a.any(axis=x))[:_WIDEST] for x in (1, 0))
        self._width = len(a)
        self._a, self._b = (np.asarray(x[np.ix_(self._rows, columns)], float) for x in (a, b))
        self.bias = [wide(x)[columns] for x in bias if x.size == a.shape[1]]
        self.rank = 0
        if self._a.size and np.isfinite([self._a, self._b]).all():
            left, values, right = np.linalg.svd(self._a, full_matrices=False)
            if (rank := int(np.sum(values > _RANK * values[0]))) <= _THIN * len(values):
                self.rank = rank
                self._left, self._values, self._right = left[:, :rank], values[:rank], right[:rank]
                self._rounding = max(_norm(values[rank:]) / _norm(values), 2.0**-23)

    def leak(self) -> float:
        """The share of B's gradient that lies outside of what A's spans."""
        return _norm(self._b - self._left @ (self._left.T @ self._b)) / _norm(self._b)

    def differs(self, drift: float) -> bool:
        return self._leaks(drift) or self._is_rescaled(drift)

    def _leaks(self, drift: float) -> bool:
        gap = _norm(self._b - self._a) / _norm(self._b)
        return self.leak() > _MARGIN * (self._rounding + drift) + _SHARE * gap

    def _is_rescaled(self, drift: float) -> bool:
        """A bias's input is always 1, so the weights that turn inputs into 1 show their scale."""
        if not self.bias:
            return False
        ours, theirs = self.bias
        to_one = self._left @ (self._right @ ours / self._values)
        if not _norm(to_one @ self._a - ours) < 1e-4 * _norm(ours):
            return False
        missed = _norm(to_one @ (self._b - self._a) - (theirs - ours))
        size = _norm(ours) + _norm(to_one) * _norm(self._a) / np.sqrt(len(to_one))
        return missed > _MARGIN * (self._rounding + drift) * size + _SHARE * _norm(theirs - ours)

    def only_rescaled(self, at: Moment, norm: list[str], drift: float) -> bool:
        """Whether the inputs span the same, once the norm's bias is taken from them."""
        offset = wide(at.weights[norm[-1]])
        if offset.size != self._width or not self.bias:
            return False
        offset = offset[self._rows] * (len(norm) > 1)
        pairs = zip((self._a, self._b), self.bias, strict=True)
        centred = _Span(*(grad - np.outer(offset, bias) for grad, bias in pairs))
        return bool(centred.rank) and self._is_rescaled(drift) and not centred._leaks(drift)


def _span(tensors: list[str], a: Moment, b: Moment) -> _Span | None:
    """Any axes may hold the inputs. The others span the errors, which differ in every layer."""
    *others, weight = sorted(tensors, key=lambda name: a.grads[name].size)
    bias = [run.grads[others[0]] for run in (a, b)] if len(others) == 1 else []

    def views() -> Iterator[_Span]:
        shape = a.grads[weight].shape
        for axis in range(1, len(shape) if all(shape) else 0):
            pair = [run.grads[weight].reshape(np.prod(shape[:axis]), -1) for run in (a, b)]
            yield _Span(pair[0], pair[1], bias)
            yield _Span(pair[0].T, pair[1].T, bias)

    return min((span for span in views() if span.rank), key=_Span.leak, default=None)


def _norm(x: np.ndarray) -> float:
    return np.linalg.norm(x)  # type: ignore[return-value]  # NumPy's, which may be divided by 0.
