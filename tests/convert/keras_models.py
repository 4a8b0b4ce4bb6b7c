"""GPT-2, Llama and ResNet as people write them in Keras."""

import keras
import numpy as np
from keras import layers, ops

from tests.convert.hugging_face import (
    BLOCKS,
    CLASSES,
    HEADS,
    HIDDEN,
    LAYERS,
    LENGTH,
    VOCABULARY,
    WIDTH,
)


def gpt2():
    """With the names that Keras makes up."""
    tokens, embed = keras.Input((LENGTH,), dtype="int32"), layers.Embedding(VOCABULARY, WIDTH)
    positions = ops.cumsum(ops.ones_like(tokens), 1) - 1
    x = embed(tokens) + layers.Embedding(LENGTH, WIDTH)(positions)
    for _ in range(LAYERS):
        h = layers.LayerNormalization(epsilon=1e-5)(x)
        x = x + layers.MultiHeadAttention(HEADS, WIDTH // HEADS)(h, h, use_causal_mask=True)
        h = ops.gelu(layers.Dense(4 * WIDTH)(layers.LayerNormalization(epsilon=1e-5)(x)))
        x = x + layers.Dense(WIDTH)(h)
    return keras.Model(tokens, layers.LayerNormalization(epsilon=1e-5)(x))


class LlamaBlock(layers.Layer):
    def __init__(self):
        super().__init__()
        self.norms = [layers.RMSNormalization(epsilon=1e-6) for _ in range(2)]
        self.qkv = [
            layers.EinsumDense("btd,dnh->btnh", (None, n, WIDTH // HEADS), name=name)
            for name, n in {"query": HEADS, "key": 2, "value": 2}.items()
        ]
        self.out = layers.EinsumDense("btnh,nhd->btd", (None, WIDTH), name="attention_output")
        widths = {"gate": HIDDEN, "up": HIDDEN, "down": WIDTH}
        self.mlp = [layers.Dense(n, use_bias=False, name=name) for name, n in widths.items()]

    def call(self, x):
        q, k, v = (dense(self.norms[0](x)) for dense in self.qkv)
        k, v = (ops.repeat(each, HEADS // 2, 2) for each in (k, v))
        x = x + self.out(ops.dot_product_attention(_rotated(q), _rotated(k), v, is_causal=True))
        h, (gate, up, down) = self.norms[1](x), self.mlp
        return x + down(ops.silu(gate(h)) * up(h))


def _rotated(x):
    angles = np.arange(LENGTH)[:, None, None] / 10_000 ** np.arange(0, 1, 2 / x.shape[-1])
    (a, b), cos, sin = ops.split(x, 2, -1), np.float32(np.cos(angles)), np.float32(np.sin(angles))
    return ops.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def llama():
    start = [keras.Input((LENGTH,), dtype="int32"), layers.Embedding(VOCABULARY, WIDTH)]
    blocks = [LlamaBlock() for _ in range(LAYERS)]
    end = [layers.RMSNormalization(epsilon=1e-6), layers.Dense(VOCABULARY, use_bias=False)]
    return keras.Sequential([*start, *blocks, *end])


def resnet():
    """With the names of `keras.applications`."""

    def conv(x, width, size, stride, name):
        x = layers.ZeroPadding2D(size // 2)(x)
        x = layers.Conv2D(width, size, stride, use_bias=False, name=f"{name}_conv")(x)
        return layers.BatchNormalization(epsilon=1e-5, name=f"{name}_bn")(x)

    images = keras.Input((32, 32, 3))
    x = ops.relu(conv(images, BLOCKS[0][0], 7, 2, "conv1"))
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    for at, (inputs, width, stride) in enumerate(BLOCKS):
        name = f"conv{2 + at // 2}_block{1 + at % 2}"
        y = ops.relu(conv(x, width // 4, 1, 1, f"{name}_1"))
        y = conv(ops.relu(conv(y, width // 4, 3, stride, f"{name}_2")), width, 1, 1, f"{name}_3")
        x = ops.relu(y + (x if inputs == width else conv(x, width, 1, stride, f"{name}_0")))
    return keras.Model(images, layers.Dense(CLASSES, name="predictions")(ops.mean(x, (1, 2))))
