"""Going through an array in pieces that fit the cache, whatever the order of its memory."""

import math
from collections.abc import Iterator
from types import EllipsisType

_ELEMENTS, _COLUMNS = 2**16, 2**7


def tiles(shape: tuple[int, ...], square: bool) -> Iterator[tuple[slice | EllipsisType, ...]]:
    """Indices that cover the shape. `square` ones also cut the last axis, as a transpose needs."""
    if math.prod(shape) <= _ELEMENTS:
        yield (...,)
        return
    width = _COLUMNS if square and len(shape) > 1 else 0
    row = math.prod(shape[1:-1]) * min(width, shape[-1]) if width else math.prod(shape[1:])
    rows = max(1, _ELEMENTS // row)
    for top in range(0, shape[0], rows):
        for left in range(0, shape[-1], width) if width else [0]:
            yield (slice(top, top + rows), ..., *[slice(left, left + width)] * bool(width))
