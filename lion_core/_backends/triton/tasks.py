"""How a loop's elements are shared among the programs of a launch."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..._compile.kernel import Loop
from ..._compile.layout import Layout, chunks
from ..._ir.graph import Shape

#: The most elements that one program of a launch covers. It adds to each total once.
CHUNK = 8192
#: What a nest's threads take at a time, of its last three axes: for long rows, short rows, and
#: small matrices. In the first, a warp adds up a row of its own.
TILES = ((1, 8, 128), (1, 64, 16), (64, 4, 4))
_TILES_PER_PROGRAM = CHUNK // math.prod(TILES[0])


def tables(
    layout: Layout, loop: Loop, tile: Shape | None = None
) -> Iterator[tuple[Shape, Any, Any]]:
    """For each launch of a loop, its tile and the kernel's "_tasks" and "_cells".

    A task is a box of a tensor's elements: the tensor, and each axis's start and length. A tensor's
    cells hold for each array its first byte, and the strides of the outer axes that it spans.
    """
    sizes, columns = layout.loop_sizes(loop), []
    for (_, spans), (offsets, strides) in zip(
        loop.kernel.spans, layout.arguments(loop), strict=True
    ):
        columns += [offsets, strides[:, :-1][:, np.array(spans[:-1], bool)]]
    tasks: dict[Shape, list[np.ndarray]] = {}
    if loop.kernel.rank == 1:
        rows = chunks(sizes[:, 0], CHUNK)
        tasks[()] = [np.column_stack([rows[:, :2], rows[:, 2] - rows[:, 1]])]
    for tensor, size in enumerate(sizes if loop.kernel.rank > 1 else ()):
        is_small = len(size) > 2 and size[-2] <= 16
        own = (1,) * len(size) + (tile or TILES[0 if size[-1] > 32 else 1 + is_small])
        box = np.array(own := own[-len(size) :])
        box[-2] *= _TILES_PER_PROGRAM
        starts = np.indices(-(-size // box)).reshape(len(size), -1).T * box
        rows = np.column_stack(
            [np.full(len(starts), tensor), starts, np.minimum(size - starts, box)]
        )
        tasks.setdefault(own[-3:], []).append(rows)
    for own, parts in tasks.items():
        if len(rows := np.concatenate(parts)):
            yield own, rows, np.column_stack(columns)
