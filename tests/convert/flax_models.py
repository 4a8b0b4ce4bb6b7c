"""GPT-2, Llama and ResNet as people write them in flax, with none of Hugging Face's names."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx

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

HEAD, GROUPS = WIDTH // HEADS, 2
CAUSAL = [[row >= column for column in range(LENGTH)] for row in range(LENGTH)]
ONE, THREE = [(1, 1)] * 2, [(3, 3)] * 2


def rotary_attention(q, k, v):
    angles = jnp.arange(LENGTH)[:, None, None] / 10_000 ** (jnp.arange(0, HEAD, 2) / HEAD)
    cos, sin = jnp.cos(angles), jnp.sin(angles)

    def rotated(x):
        a, b = jnp.split(x, 2, -1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    return jax.nn.dot_product_attention(rotated(q), rotated(k), v, is_causal=True)


# In linen, with the names that it makes up.


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        attention = nn.MultiHeadDotProductAttention(HEADS)
        x = x + attention(nn.LayerNorm(1e-5)(x), mask=jnp.array([[CAUSAL]]))
        hidden = nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm(1e-5)(x)))
        return x + nn.Dense(WIDTH)(hidden)


class GPT2(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(VOCABULARY, WIDTH)
        x = embed(tokens) + nn.Embed(LENGTH, WIDTH)(jnp.arange(LENGTH))
        for _ in range(LAYERS):
            x = Block()(x)
        return embed.attend(nn.LayerNorm(1e-5)(x))


class LlamaBlock(nn.Module):
    names: tuple = ("gate", "up", "down")

    @nn.compact
    def __call__(self, x):
        dense, h = partial(nn.DenseGeneral, use_bias=False), nn.RMSNorm()(x)
        heads = {"query": HEADS, "key": GROUPS, "value": GROUPS}
        h = rotary_attention(*(dense((n, HEAD), name=name)(h) for name, n in heads.items()))
        x = x + dense(WIDTH, (-2, -1), name="out")(h)
        h = nn.RMSNorm()(x)
        gate, up = (dense(HIDDEN, name=name)(h) for name in self.names[:2])
        return x + dense(WIDTH, name=self.names[2])(nn.silu(gate) * up)


class Llama(nn.Module):
    names: tuple = LlamaBlock.names

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(VOCABULARY, WIDTH)(tokens)
        for _ in range(LAYERS):
            x = LlamaBlock(self.names)(x)
        return nn.Dense(VOCABULARY, use_bias=False)(nn.RMSNorm()(x))


conv, norm = partial(nn.Conv, use_bias=False), partial(nn.BatchNorm, use_running_average=True)


class Bottleneck(nn.Module):
    width: int
    stride: int

    @nn.compact
    def __call__(self, x):
        y = nn.relu(norm()(conv(self.width // 4, (1, 1))(x)))
        y = nn.relu(norm()(conv(self.width // 4, (3, 3), self.stride, ONE)(y)))
        y = norm()(conv(self.width, (1, 1))(y))
        if x.shape != y.shape:
            x = norm(name="norm_proj")(conv(self.width, (1, 1), self.stride, name="conv_proj")(x))
        return nn.relu(x + y)


class ResNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = norm(name="bn_init")(conv(BLOCKS[0][0], (7, 7), 2, THREE, name="conv_init")(x))
        x = nn.max_pool(nn.relu(x), (3, 3), (2, 2), ONE)
        for _, width, stride in BLOCKS:
            x = Bottleneck(width, stride)(x)
        return nn.Dense(CLASSES)(x.mean((1, 2)))


# In nnx, with the names of attributes.


class NnxBlock(nnx.Module):
    def __init__(self, **rngs):
        self.norm1, self.norm2 = (nnx.LayerNorm(WIDTH, epsilon=1e-5, **rngs) for _ in "12")
        self.attention = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, **rngs)
        self.linear1 = nnx.Linear(WIDTH, 4 * WIDTH, **rngs)
        self.linear2 = nnx.Linear(4 * WIDTH, WIDTH, **rngs)

    def __call__(self, x):
        x = x + self.attention(self.norm1(x), mask=jnp.array([[CAUSAL]]))
        return x + self.linear2(nnx.gelu(self.linear1(self.norm2(x))))


class NnxGPT2(nnx.Module):
    def __init__(self, **rngs):
        self.token_emb = nnx.Embed(VOCABULARY, WIDTH, **rngs)
        self.pos_emb = nnx.Embed(LENGTH, WIDTH, **rngs)
        self.blocks = nnx.Sequential(*(NnxBlock(**rngs) for _ in range(LAYERS)))
        self.final_norm = nnx.LayerNorm(WIDTH, epsilon=1e-5, **rngs)

    def __call__(self, tokens):
        x = self.blocks(self.token_emb(tokens) + self.pos_emb(jnp.arange(LENGTH)))
        return self.token_emb.attend(self.final_norm(x))


class NnxAttention(nnx.Module):
    def __init__(self, linear):
        self.wq, self.wk, self.wv = (linear(WIDTH, n * HEAD) for n in (HEADS, GROUPS, GROUPS))
        self.wo = linear(WIDTH, WIDTH)

    def __call__(self, x):
        parts = (w(x).reshape(*x.shape[:2], -1, HEAD) for w in (self.wq, self.wk, self.wv))
        return self.wo(rotary_attention(*parts).reshape(x.shape))


class NnxLlamaBlock(nnx.Module):
    def __init__(self, **rngs):
        linear = partial(nnx.Linear, use_bias=False, **rngs)
        self.attention = NnxAttention(linear)
        self.attention_norm, self.ffn_norm = (nnx.RMSNorm(WIDTH, **rngs) for _ in "12")
        self.w1, self.w3 = (linear(WIDTH, HIDDEN) for _ in "13")
        self.w2 = linear(HIDDEN, WIDTH)

    def __call__(self, x):
        x = x + self.attention(self.attention_norm(x))
        return x + self.w2(nnx.silu(self.w1(h := self.ffn_norm(x))) * self.w3(h))


class NnxLlama(nnx.Module):
    def __init__(self, **rngs):
        self.tok_embeddings = nnx.Embed(VOCABULARY, WIDTH, **rngs)
        self.blocks = nnx.Sequential(*(NnxLlamaBlock(**rngs) for _ in range(LAYERS)))
        self.norm = nnx.RMSNorm(WIDTH, **rngs)
        self.output = nnx.Linear(WIDTH, VOCABULARY, use_bias=False, **rngs)

    def __call__(self, tokens):
        return self.output(self.norm(self.blocks(self.tok_embeddings(tokens))))


def _conv_and_norm(inputs, outputs, size, stride, **rngs):
    padding = [(size // 2, size // 2)] * 2
    own = nnx.Conv(inputs, outputs, (size, size), stride, padding=padding, use_bias=False, **rngs)
    return own, nnx.BatchNorm(outputs, use_running_average=True, **rngs)


class NnxBottleneck(nnx.Module):
    def __init__(self, inputs, width, stride, **rngs):
        self.conv1, self.bn1 = _conv_and_norm(inputs, width // 4, 1, 1, **rngs)
        self.conv2, self.bn2 = _conv_and_norm(width // 4, width // 4, 3, stride, **rngs)
        self.conv3, self.bn3 = _conv_and_norm(width // 4, width, 1, 1, **rngs)
        shortcut = _conv_and_norm(inputs, width, 1, stride, **rngs) if inputs != width else ()
        self.downsample = nnx.Sequential(*shortcut)

    def __call__(self, x):
        y = nnx.relu(self.bn2(self.conv2(nnx.relu(self.bn1(self.conv1(x))))))
        return nnx.relu(self.bn3(self.conv3(y)) + self.downsample(x))


class NnxResNet(nnx.Module):
    def __init__(self, **rngs):
        self.conv1, self.bn1 = _conv_and_norm(3, BLOCKS[0][0], 7, 2, **rngs)
        self.blocks = nnx.Sequential(*(NnxBottleneck(*block, **rngs) for block in BLOCKS))
        self.fc = nnx.Linear(BLOCKS[-1][1], CLASSES, **rngs)

    def __call__(self, x):
        x = nn.max_pool(nnx.relu(self.bn1(self.conv1(x))), (3, 3), (2, 2), ONE)
        return self.fc(self.blocks(x).mean((1, 2)))
