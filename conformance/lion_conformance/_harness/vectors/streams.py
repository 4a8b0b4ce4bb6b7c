"""Inputs for an optimizer: starting parameters, then gradients and a learning rate for each step.

The golden vectors are made from these, so they must have the same bits on every machine. They use
only integer and correctly rounded arithmetic, and none of NumPy's random generators.
"""

import math
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from lion_core._util.dtypes import COMPLEX, real, to_numpy, working

from ..._common.arrays import Tensors

Shapes = Mapping[str, tuple[int, ...]]

#: Most streams share these shapes, since compilers start afresh for each new one.
SHAPES: Shapes = {"weight": (5, 7), "bias": (7,)}
#: For 8-bit slots: an ordinary block and a long one, and a tensor that is too small for any.
BLOCKS: Shapes = {**SHAPES, "weight": (19, 27)}

_LR_FACTORS = (1.0, 1.7, 0.3, 0.9, 0.0, 2.0, 0.05, 1.1)


@dataclass(frozen=True, eq=False)
class Stream:
    """The inputs of one run.

    Attributes:
        params: The starting values, by name.
        grads: Each tensor's gradients, stacked on a first axis. They repeat if they run out.
        steps: The number of updates.
        lrs: The learning rate of each step, or None for the optimizer's own.
    """

    params: Tensors
    grads: Tensors
    steps: int
    lrs: tuple[float, ...] | None = None

    def __iter__(self) -> Iterator[tuple[int, Tensors, float | None]]:
        """Each step's number, from 1, with its own copy of the gradients and its lr."""
        for at in range(self.steps):
            grads = {name: np.array(rows[at % len(rows)]) for name, rows in self.grads.items()}
            yield at + 1, grads, None if self.lrs is None else self.lrs[at]

    def with_changing_lr(self, lr: float) -> "Stream":
        """The same, under an lr that jumps about between 0 and twice `lr`."""
        factors = (_LR_FACTORS[at % len(_LR_FACTORS)] for at in range(self.steps))
        return replace(self, lrs=tuple(lr * factor for factor in factors))


class Noise:
    """Pseudo-random numbers that depend on a seed alone: SplitMix64."""

    def __init__(self, seed: str) -> None:
        self._drawn = zlib.crc32(seed.encode()) << 32

    def integers(self, low: int, high: int, shape: tuple[int, ...]) -> np.ndarray:
        """From `low` up to `high`, which is left out."""
        size = math.prod(shape)
        x = np.arange(1, size + 1, dtype=np.uint64) + np.uint64(self._drawn)
        self._drawn += size
        x *= np.uint64(0x9E3779B97F4A7C15)
        x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        x ^= x >> np.uint64(31)
        return ((x % np.uint64(high - low)).astype(np.int64) + low).reshape(shape)

    def uniform(self, shape: tuple[int, ...]) -> np.ndarray:
        """Float64 numbers in [-1, 1)."""
        return np.asarray(self.integers(-(2**52), 2**52, shape) / float(2**52))

    def scales(self, exponents: tuple[int, int], shape: tuple[int, ...]) -> np.ndarray:
        """Powers of two, with exponents from the first to the second."""
        return np.ldexp(1.0, self.integers(exponents[0], exponents[1] + 1, shape).astype(np.int32))


def random(
    seed: str,
    *,
    steps: int = 12,
    rows: int | None = None,
    shapes: Shapes = SHAPES,
    dtype: str = "float32",
    param_exponents: tuple[int, int] = (-6, 1),
    grad_exponents: tuple[int, int] = (-8, 1),
) -> Stream:
    """Gradients that keep changing sign, each element at a scale of its own.

    `rows` is the number of distinct gradients, by default one for each step.
    """
    noise = Noise(seed)
    params, grads = {}, {}
    for name, shape in shapes.items():
        reals = (*shape, 2) if dtype in COMPLEX else shape
        start = noise.uniform(reals) * noise.scales(param_exponents, reals)
        stacked = noise.uniform((rows or steps, *reals)) * noise.scales(grad_exponents, reals)
        params[name], grads[name] = _rounded(start, dtype), _rounded(stacked, dtype)
    return Stream(params, grads, steps)


def _rounded(reals: np.ndarray, dtype: str) -> np.ndarray:
    # Libraries disagree on whether float64 reaches 16 bits in one rounding, so take two.
    result = np.array(reals, working(dtype)).astype(to_numpy(real(dtype)))
    return result.view(dtype)[..., 0] if dtype in COMPLEX else result
