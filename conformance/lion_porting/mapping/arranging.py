"""How tensors move between two models, from what `conventions` knows of each."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, product

import numpy as np

from .conventions import Tensor
from .layouts import Layout, by_shape

Arrange = Callable[..., np.ndarray]


def conventional(a: Tensor, b: Tensor) -> Layout | None:
    """The layout that makes `b` of `a`, if their names settle it."""
    kinds = {a.kind, b.kind}
    same_order = Layout(a.shape, (a.size,), (0,), b.shape)
    if a.size != b.size:
        return None
    if kinds == {"bias"}:
        return same_order if 1 in (len(a.shape), len(b.shape)) or a.shape == b.shape else None
    if "table" in kinds:
        fits = any(layout.keeps_order for layout in by_shape(a.shape, b.shape))
        is_head = any(x.inputs_first for x in (a, b))  # A kernel may be a table's transpose.
        return same_order if fits and not is_head else None
    if None in (a.inputs_first, b.inputs_first):
        return None
    if a.is_transposed_convolution or b.is_transposed_convolution:
        return None
    if len(a.shape) == len(b.shape) > 2:
        return _convolution(a, b)
    if (a.inputs, a.outputs) != (b.inputs, b.outputs) or max(len(a.shape), len(b.shape)) > 3:
        return None
    if a.inputs_first == b.inputs_first:
        return same_order
    return Layout(a.shape, _matrix_shape(a), (1, 0), b.shape)


def _convolution(a: Tensor, b: Tensor) -> Layout | None:
    """Between (outputs, inputs, *window) and (*window, inputs, outputs)."""
    rank = len(a.shape)
    axes = (rank - 1, rank - 2, *range(rank - 2)) if a.inputs_first else (*range(2, rank), 1, 0)
    axes = tuple(range(rank)) if a.inputs_first == b.inputs_first else axes
    moved = [a.shape[axis] for axis in axes]
    # Keras has a depthwise kernel's axis of length 1 elsewhere.
    fits = [n for n in moved if n != 1] == [n for n in b.shape if n != 1]
    return Layout(a.shape, a.shape, axes, b.shape) if fits else None


def regrouped(sources: Sequence[Tensor], targets: Sequence[Tensor]) -> Iterator[list[Arrange]]:
    """The ways to make each target, where one side is the other's outputs in consecutive parts.

    There are several only if an orientation is not known.
    """
    for first, second in product(*map(_orientations, (sources, targets))):
        same_inputs = len({x.inputs for x in (*first, *second)}) == 1
        if same_inputs and sum(x.size for x in first) == sum(x.size for x in second):
            ends = [0, *accumulate(x.outputs for x in second)]
            yield [partial(_part, first, x, ends[at], ends[at + 1]) for at, x in enumerate(second)]


def _orientations(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    if all(x.inputs_first is not None or x.is_vector for x in tensors):
        return [list(tensors)]
    return [[x._replace(kind="kernel", inputs_first=way) for x in tensors] for way in (True, False)]


def _part(
    sources: Sequence[Tensor], target: Tensor, start: int, stop: int, *arrays: np.ndarray
) -> np.ndarray:
    rows = [
        array.reshape(_matrix_shape(x)).T if x.inputs_first else array.reshape(_matrix_shape(x))
        for x, array in zip(sources, arrays, strict=True)
    ]
    part = (np.concatenate(rows) if rows[1:] else rows[0])[start:stop]
    return (part.T if target.inputs_first else part).reshape(target.shape)


def _matrix_shape(tensor: Tensor) -> tuple[int, int]:
    inputs, outputs = tensor.inputs, tensor.outputs
    return (inputs, outputs) if tensor.inputs_first else (outputs, inputs)
