"""Models' shapes, drawn from a seed so that nothing is tuned to one of them, and their values."""

import math
from functools import cache
from random import Random

import numpy as np

Shape = tuple[int, ...]


def _large(random: Random) -> list[Shape]:
    """Four Llama layers and an embedding: 15M to 30M parameters."""
    width = random.randrange(480, 641, 16)
    narrow, wide = width // random.choice([2, 4]), random.randrange(5 * width // 2, 3 * width, 8)
    attention = [(width, width), (narrow, width), (narrow, width), (width, width)]
    layer = [*attention, (wide, width), (wide, width), (width, wide), (width,), (width,)]
    return [*layer * 4, (width,), (random.randrange(8_000, 16_000), width)]


def _adapter(random: Random) -> list[Shape]:
    """About 100 thin matrices, as LoRA has."""
    rank, width = random.choice([4, 8, 16]), random.randrange(768, 1281, 64)
    return [(rank, width), (width, rank)] * random.randrange(48, 61)


def _mlp(random: Random) -> list[Shape]:
    sizes = [random.randrange(*bounds) for bounds in [(16, 65), (48, 129), (48, 129), (2, 17)]]
    return [shape for at in range(3) for shape in [(sizes[at + 1], sizes[at]), (sizes[at + 1],)]]


def _conv(random: Random) -> list[Shape]:
    """Twelve convolutions with their norms, and a head."""
    shapes: list[Shape] = []
    channels, first = 3, random.randrange(24, 41, 4)
    for at in range(12):
        outputs, size = first << at // 3, 1 if at % 3 == 2 else 3
        shapes += [(outputs, channels, size, size), (outputs,), (outputs,)]
        channels = outputs
    return [*shapes, (100, channels), (100,)]


def _groups(random: Random) -> list[Shape]:
    """150 tensors. Each has its own lr, or in Keras every other one has no decay."""
    widths = [random.randrange(32, 129, 8) for _ in range(5)]
    return [shape for n in widths * 15 for shape in [(n, widths[0]), (n,)]]


def _thousand(random: Random) -> list[Shape]:
    return [(random.choice([16, 24]), random.choice([16, 32])) for _ in range(1000)]


MODELS = {"large": _large, "adapter": _adapter, "mlp": _mlp, "conv": _conv, "groups": _groups}
#: For the cost of compiling. It is no part of the matrix.
OTHER_MODELS = {"thousand": _thousand}


def shapes_of(model: str, seed: int, rule: str, outputs_last: bool) -> list[Shape]:
    """Muon gets the matrices, flattened as its users do, and of the large model one layer's."""
    shapes = (MODELS | OTHER_MODELS)[model](Random(f"{model} {seed}"))
    if rule == "Muon":
        shapes = [(x[0], math.prod(x[1:])) for x in shapes if len(x) > 1]
        shapes = shapes[:7] if model == "large" else shapes
    return [shape[::-1] for shape in shapes] if outputs_last else shapes


def weights(shapes: list[Shape]) -> list[np.ndarray]:
    return _drawn(shapes, 0, 0.02)


def gradients(shapes: list[Shape]) -> list[list[np.ndarray]]:
    """Those of three steps, to be taken in turns. Values and scales both change."""
    return [_drawn(shapes, step, 1e-3) for step in (1, 2, 3)]


def _drawn(shapes: list[Shape], seed: int, scale: float) -> list[np.ndarray]:
    random, noise = np.random.default_rng(seed), _noise()

    def one(shape: Shape) -> np.ndarray:
        start = random.integers(len(noise) - (size := math.prod(shape)))
        return noise[start : start + size].reshape(shape) * float(scale * random.lognormal(0, 0.25))

    return [one(shape) for shape in shapes]


@cache
def _noise() -> np.ndarray:
    return np.random.default_rng(0).standard_normal(11_000_000, np.float32)
