"""Sketches of a step's forward pass: a few elements of each module's input and output."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from lion_conformance._common.rounding import spacing
from lion_core._util.dtypes import FORMATS, HALF

#: A sketch has this many elements in each of three orders of the axes.
SHAPE = 3, 512
#: A recurrent cell is called for each token, and a step may have any number of micro-batches.
MOST_POINTS = 4096
#: Of the products that a GPU takes in TensorFloat-32, though their dtype is float32.
TF32 = 2.0**-10

_STRETCH = 2**16
_RANKS = np.arange(SHAPE[1], dtype=np.int64)
_FRACTIONS = _RANKS * _STRETCH + _RANKS**3 * 40503 % _STRETCH  # Part of the file format.


class Point(NamedTuple):
    """One tensor of a forward pass.

    Attributes:
        module: Its path in the model, which is "" itself.
        role: The "data" that the model is given; a module's "input" and its "output", which is
            "activated" if the layer has a built-in activation; its "old buffer" and its "buffer"
            after the call; the "loss"; or the "grad norm" right after the backward pass.
        kind: The module's class.
        random: Whether random numbers were drawn on the way from the point before.
        epsilon: The relative spacing of the arithmetic that made it. 0 for integers.
        size: Its number of elements.
        values: Those at `places`.
    """

    module: str
    role: str
    kind: str
    random: bool
    epsilon: float
    size: Any
    values: Any


#: From anything to the last three fields of a `Point`, or None if it is no tensor of real numbers.
Sketcher = Callable[[Any], tuple[float, Any, Any] | None]


def places(shape: Sequence[Any]) -> list[Any]:
    """Flat places: as the tensor lies, with its second axis last, and with its first two exchanged.

    So channels-first meets channels-last, and time-major meets batch-major. Lengths may be traced.
    """
    rows, channels = [*shape, 1, 1][:2]
    rest = math.prod(shape[2:])
    at = rows * channels * rest * _FRACTIONS // (SHAPE[1] * _STRETCH)
    return [
        at,
        (at // (rest * channels) * channels + at % channels) * rest + at // channels % rest,
        (at // rest % rows * channels + at // (rest * rows)) * rest + at % rest,
    ]


def epsilon_of(dtype: str, products: float = 0.0) -> float:
    """`products` is that of the device's float32 products, if they are coarser."""
    own = float(spacing(1, dtype)) if dtype in (*FORMATS, *HALF) else 0.0
    return max(own, products) if dtype == "float32" else own


def of_array(x: Any) -> tuple[float, Any, Any] | None:
    """A `Sketcher` for NumPy's arrays and Python's numbers."""
    if not isinstance(x, np.ndarray | np.generic | int | float):
        return None
    array = np.asarray(x, np.float32 if isinstance(x, float) else None)
    if not array.size or array.dtype.kind in "cOSUMm":
        return None
    return epsilon_of(array.dtype.name), array.size, array.flat[np.stack(places(array.shape))]


class Tape:
    """The points of one forward pass, whose sizes and values may still be traced."""

    def __init__(self, sketcher: Sketcher) -> None:
        self._sketcher = sketcher
        self.points: list[Point] = []

    def add(
        self, module: str, role: str, kind: str, tensors: Iterable[Any], random: bool = False
    ) -> None:
        """Of a module's several inputs or outputs, the first that has an axis stands for all."""
        is_single = role in ("input", "output", "activated")
        for x in tensors if len(self.points) < MOST_POINTS else ():
            if (not is_single or len(getattr(x, "shape", ()))) and (found := self._sketcher(x)):
                self.points.append(Point(module, role, kind, random, *found))
                if is_single:
                    return

    def split(self) -> tuple[list[Any], Callable[..., list[Point]]]:
        """What is traced, and the function that makes points of it once it is on the host."""
        blank = [point._replace(size=None, values=None) for point in self.points]

        def joined(*flat: Any) -> list[Point]:
            parts = zip(blank, flat[::2], flat[1::2], strict=True)
            return [x._replace(size=int(size), values=np.array(own)) for x, size, own in parts]

        return [x for point in self.points for x in (point.size, point.values)], joined


@dataclass
class Forward:
    """What a trace holds of the passes of one step.

    Attributes:
        points: All of the first pass, and the data and the loss of the later ones.
        passes: The micro-batches.
        ranks: The processes, each of which may have had other data.
    """

    points: list[Point] = field(default_factory=list)
    passes: int = 0
    ranks: int = 1

    def extend(self, points: Sequence[Point]) -> None:
        """Points with data among them begin a pass."""
        self.passes += any(point.role == "data" for point in points)
        if any(point.role == "grad norm" for point in points):
            self.points = [point for point in self.points if point.role != "grad norm"]
        roles = "data", "loss", "grad norm"
        kept = [point for point in points if self.passes <= 1 or point.role in roles]
        self.points += kept[: 2 * MOST_POINTS - len(self.points)]

    def numbers(self, role: str) -> list[float]:
        return [float(point.values[0, 0]) for point in self.points if point.role == role]
