"""The shapes of the models' parameters."""

from collections.abc import Iterator

import numpy as np

Shape = tuple[int, ...]


def gpt2(layers: int = 12, width: int = 768, vocabulary: int = 50257) -> list[Shape]:
    """By default GPT-2 small: 124M parameters in 148 tensors."""
    norm: list[Shape] = [(width,), (width,)]
    shapes: list[Shape] = [(vocabulary, width), (1024, width)]
    for _ in range(layers):
        shapes += [*norm, (width, 3 * width), (3 * width,), (width, width), (width,)]
        shapes += [*norm, (width, 4 * width), (4 * width,), (4 * width, width), (width,)]
    return shapes + norm


def resnet50() -> list[Shape]:
    """25.6M parameters in 161 tensors."""

    def convolution(inputs: int, outputs: int, size: int) -> list[Shape]:
        return [(outputs, inputs, size, size), (outputs,), (outputs,)]

    shapes, channels = convolution(3, 64, 7), 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        shapes += convolution(channels, 4 * width, 1)
        for _ in range(blocks):
            shapes += convolution(channels, width, 1) + convolution(width, width, 3)
            shapes += convolution(width, 4 * width, 1)
            channels = 4 * width
    return [*shapes, (1000, channels), (1000,)]


SHAPES: dict[str, list[Shape]] = {
    "gpt2": gpt2(),
    "gpt2-12m": gpt2(layers=6, width=192),
    "block": [shape for shape in gpt2(layers=1)[2:] if len(shape) == 2],
    "resnet50": resnet50(),
    "small": [(16, 16)] * 1000,
    "small-10k": [(16, 16)] * 10_000,
}


def random_arrays(model: str, scale: float) -> Iterator[np.ndarray]:
    """Seeded float32 tensors of a model's shapes."""
    random = np.random.default_rng(int(1 / scale))
    return (scale * random.standard_normal(shape, np.float32) for shape in SHAPES[model])
