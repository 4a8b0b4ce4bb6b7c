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
    if len(a.shape) == len(b.shape) > 2:
        ways = convolutions(a, b)
        return ways[0] if len(ways) == 1 else None
    if (a.inputs, a.outputs) != (b.inputs, b.outputs) or max(len(a.shape), len(b.shape)) > 3:
        return None
    if a.inputs_first == b.inputs_first:
        return same_order
    return Layout(a.shape, _matrix_shape(a), (1, 0), b.shape)


def may_be_transposed(a: Tensor, b: Tensor) -> bool:
    """Whether they could be a transposed convolution's, whose window may have to be flipped."""
    if a.transposed or b.transposed:
        return True
    return None in (a.transposed, b.transposed) and not (a.is_certain or b.is_certain)


def convolutions(a: Tensor, b: Tensor) -> list[Layout]:
    """The layouts between two kernels that their shapes allow, with the likelier one first."""
    if None in (a.inputs_first, b.inputs_first) or not len(a.shape) == len(b.shape) > 2:
        return []
    mirrors = [False]
    if may_be_transposed(a, b):
        kinds = ([False, True] if x.adjoint is None else [x.adjoint] for x in (a, b))
        mirrors = [old != new for old, new in product(*kinds)]
        if not is_transposed(a, b):
            mirrors.insert(0, False)
    found = [x for mirror in dict.fromkeys(mirrors) if (x := _convolution(a, b, mirror))]
    exact = [x for x in found if tuple(a.shape[axis] for axis in x.axes) == b.shape]
    return exact or found


def is_transposed(a: Tensor, b: Tensor) -> bool:
    """One of them shows it, and the other's class does not deny it."""
    return any(x.transposed for x in (a, b)) and all(x.transposed for x in (a, b) if x.is_certain)


def _convolution(a: Tensor, b: Tensor, mirror: bool) -> Layout | None:
    """Between (outputs, inputs, *window) and (*window, inputs, outputs).

    A `mirror` exchanges the inputs with the outputs and flips the window.
    """
    rank = len(a.shape)
    channels = (rank - 1, rank - 2) if a.inputs_first else (0, 1)
    window = [axis for axis in range(rank) if axis not in channels]
    outputs, inputs = channels[::-1] if mirror else channels
    axes = (*window, inputs, outputs) if b.inputs_first else (outputs, inputs, *window)
    flipped = tuple(at for at, axis in enumerate(axes) if mirror and axis in window)
    moved = [a.shape[axis] for axis in axes]
    # Keras has a depthwise kernel's axis of length 1 elsewhere.
    fits = [n for n in moved if n != 1] == [n for n in b.shape if n != 1]
    return Layout(a.shape, a.shape, axes, b.shape, flipped) if fits else None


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
