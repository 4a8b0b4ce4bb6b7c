"""A convolutional net and a Llama in several frameworks, with options that are faults or not.

Each `train_*` records a run. Runs with one seed have the same weights and the same data.
"""

import copy
from functools import cache, partial

import flax.linen as linen
import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import torch
from flax import nnx
from torch import nn
from torch.nn import functional

import lion_jax
import lion_tf
import lion_torch

from .quick import quick_jit

CHANNELS, CLASSES = (3, 8, 16, 24), 10
WORDS, WIDTH, HEADS, GROUPS, HEAD, HIDDEN = 128, 64, 4, 2, 16, 96


def images(seed, step):
    random = np.random.default_rng([seed, step])
    return random.random((32, 3, 16, 16), np.float32), random.integers(CLASSES, size=32)


def text(seed, step, words=WORDS):
    tokens = np.random.default_rng([seed, step]).integers(words, size=(8, 33))
    return tokens[:, :-1], tokens[:, 1:]


def conv_net(momentum=0.1, eps=1e-5, activation=nn.ReLU, pool=nn.MaxPool2d, padding="zeros"):
    layers = {}
    for at in range(3):
        mode = padding if at == 1 else "zeros"
        layers[f"conv{at}"] = nn.Conv2d(*CHANNELS[at : at + 2], 3, padding=1, padding_mode=mode)
        layers[f"norm{at}"] = nn.BatchNorm2d(CHANNELS[at + 1], eps if at == 1 else 1e-5, momentum)
        layers[f"act{at}"] = activation() if at == 1 else nn.ReLU(inplace=True)
        layers[f"pool{at}"] = pool(2) if at < 2 else nn.AdaptiveAvgPool2d(1)
    model = nn.Sequential()
    for name, layer in (layers | {"flat": nn.Flatten(), "head": nn.Linear(24, CLASSES)}).items():
        model.add_module(name, layer)
    return model


class Attention(nn.Module):
    def __init__(self, faults):
        super().__init__()
        self.faults = faults
        for name, heads in (("q", HEADS), ("k", GROUPS), ("v", GROUPS), ("o", HEADS)):
            self.add_module(name, nn.Linear(WIDTH, heads * HEAD, bias=False))

    def rotated(self, x):
        rates = self.faults.get("theta", 1e4) ** -(torch.arange(0, HEAD, 2) / HEAD)
        angles = torch.arange(x.shape[2])[:, None] * rates
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        a, b = (x[..., ::2], x[..., 1::2]) if self.faults.get("interleaved") else x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    def forward(self, x):
        q, k, v = (f(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v))
        q, k = self.rotated(q) * self.faults.get("scale", 1), self.rotated(k)
        k = k.detach() if self.faults.get("detached") else k
        if self.faults.get("tiled"):
            k, v = k.repeat(1, 2, 1, 1), v.repeat(1, 2, 1, 1)
        else:
            k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
        causal, dropout = self.faults.get("causal", True), self.faults.get("dropout", 0.0)
        mixed = functional.scaled_dot_product_attention(q, k, v, None, dropout, causal)
        return self.o(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, faults):
        super().__init__()
        self.norm1, self.attn = nn.RMSNorm(WIDTH, faults.get("eps", 1e-5)), Attention(faults)
        self.norm2, self.residual = nn.RMSNorm(WIDTH, 1e-5), faults.get("residual", 1)
        self.gate, self.up = (nn.Linear(WIDTH, HIDDEN, bias=False) for _ in range(2))
        self.act = faults.get("activation", nn.SiLU)()
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x):
        x = x + self.residual * self.attn(self.norm1(x))
        normed = self.norm2(x)
        return x + self.down(self.act(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    """With tied embeddings. The faults are in the block `at`."""

    def __init__(self, at=0, cap=None, **faults):
        super().__init__()
        self.embed, self.cap = nn.Embedding(WORDS, WIDTH), cap
        nn.init.normal_(self.embed.weight, std=0.05)
        self.layers = nn.Sequential(*(Block(faults if n == at else {}) for n in range(3)))
        self.norm = nn.RMSNorm(WIDTH, 1e-5)

    def forward(self, tokens):
        logits = self.norm(self.layers(self.embed(tokens))) @ self.embed.weight.T
        return logits if self.cap is None else self.cap * torch.tanh(logits / self.cap)


def hugging_face(attention="sdpa", pretrained=False, lora=None, checkpoints=False):
    import peft
    import transformers

    if pretrained:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            "distilbert/distilgpt2", attn_implementation=attention
        )
        for name, param in model.named_parameters():
            param.requires_grad_(".h.0." in name or "ln_f" in name)
    else:
        sizes = {"num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2}
        config = transformers.LlamaConfig(
            vocab_size=WORDS, hidden_size=WIDTH, intermediate_size=HIDDEN, use_cache=False, **sizes
        )
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    if checkpoints:
        model.gradient_checkpointing_enable()
    if lora:
        config = peft.LoraConfig(r=4, lora_alpha=lora, fan_in_fan_out=pretrained)
        model = peft.get_peft_model(model, config)
    return model


def cross_entropy(logits, x, y, step, **options):
    return functional.cross_entropy(logits.float().flatten(0, -2), y.flatten(), **options)


OPTIMIZERS = {
    "adamw": partial(torch.optim.AdamW, lr=1e-3, weight_decay=0.1),
    "ours": partial(lion_torch.AdamW, lr=1e-3, weight_decay=0.1, fused=False),
    "sgd": partial(torch.optim.SGD, lr=0.05, momentum=0.9),
}


def train_torch(
    folder,
    seed,
    make,
    data,
    *,
    optimizer="adamw",
    steps=4,
    dtype=torch.float32,
    autocast=False,
    channels_last=False,
    plain_kernels=False,
    micro=1,
    clip=None,
    loss=cross_entropy,
    zero_grad=True,
    edit=lambda model: None,
):
    torch.manual_seed(seed)
    model = make().to(dtype)
    edit(model)
    model = model.to(memory_format=torch.channels_last) if channels_last else model
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = OPTIMIZERS.get(optimizer, optimizer)(trained)
    kernels = torch.backends.mkldnn.flags(enabled=not plain_kernels, allow_tf32=None)
    with lion_torch.record(optimizer, folder, model), kernels:
        for step in range(1, steps + 1):
            if zero_grad:
                optimizer.zero_grad()
            parts = (torch.tensor(part).chunk(micro) for part in data(seed, step))
            for x, y in zip(*parts, strict=True):
                with torch.autocast("cpu", enabled=autocast):
                    output = model(x.to(dtype) if x.is_floating_point() else x)
                (loss(getattr(output, "logits", output), x, y, step) / micro).backward()
            if clip:
                nn.utils.clip_grad_norm_(trained, clip)
            optimizer.step()


def weights_of(seed, make):
    """In flax's and Keras's layout."""
    torch.manual_seed(seed)
    found = {name: p.detach().numpy() for name, p in make().named_parameters()}
    orders = {1: (0,), 2: (1, 0), 4: (2, 3, 1, 0)}
    return {n: x if "embed" in n else x.transpose(orders[x.ndim]) for n, x in found.items()}


class LinenConvNet(linen.Module):
    momentum: float = 0.9
    eps: float = 1e-5
    padding: str = "SAME"

    @linen.compact
    def __call__(self, x):
        for at, channels in enumerate(CHANNELS[1:]):
            x = linen.Conv(channels, (3, 3), padding=self.padding if at == 1 else "SAME")(x)
            eps = self.eps if at == 1 else 1e-5
            x = linen.relu(linen.BatchNorm(False, momentum=self.momentum, epsilon=eps)(x))
            x = linen.max_pool(x, (2, 2), (2, 2)) if at < 2 else x.mean((1, 2))
        return linen.Dense(CLASSES)(x)


def softmax_loss(logits, y, smoothing=0.0):
    labels = optax.smooth_labels(jax.nn.one_hot(y, logits.shape[-1]), smoothing)
    return optax.softmax_cross_entropy(logits.astype(jnp.float32), labels).mean()


@cache
def _linen_gradient(**options):
    def loss(params, stats, x, y):
        variables = {"params": params, "batch_stats": stats}
        logits, new = LinenConvNet(**options).apply(variables, x, mutable=["batch_stats"])
        return softmax_loss(logits, y), new["batch_stats"]

    return quick_jit(jax.grad(loss, has_aux=True))


def _jax_loop(folder, optimizer, clip, steps, params, gradient):
    stock = {"adamw": optax.adamw(1e-3, weight_decay=0.1), "sgd": optax.sgd(0.05, 0.9)}[optimizer]
    stock = optax.chain(optax.clip_by_global_norm(clip), stock) if clip else stock
    with lion_jax.record(stock, folder) as recorded:
        update, state = quick_jit(recorded.update), recorded.init(params)
        for step in range(1, steps + 1):
            updates, state = update(gradient(params, step), state, params)
            params = jax.tree.map(np.add, params, updates)


def train_linen(folder, seed, *, optimizer="adamw", steps=4, clip=None, **options):
    own, params, stats = weights_of(seed, conv_net), {}, {}
    for at, size in enumerate(CHANNELS[1:]):
        params[f"Conv_{at}"] = {"kernel": own[f"conv{at}.weight"], "bias": own[f"conv{at}.bias"]}
        zeros, ones = np.zeros(size, np.float32), np.ones(size, np.float32)
        params[f"BatchNorm_{at}"] = {"scale": ones, "bias": zeros}
        stats[f"BatchNorm_{at}"] = {"mean": zeros, "var": ones}
    params["Dense_0"] = {"kernel": own["head.weight"], "bias": own["head.bias"]}

    def gradient(params, step):
        x, y = images(seed, step)
        grads, new = _linen_gradient(**options)(params, stats, x.transpose(0, 2, 3, 1), y)
        stats.update(new)
        return grads

    _jax_loop(folder, optimizer, clip, steps, params, gradient)


class NnxBlock(nnx.Module):
    def __init__(self, dtype, faults):
        linear = partial(nnx.Linear, use_bias=False, dtype=dtype, rngs=nnx.Rngs(0))
        norm = partial(nnx.RMSNorm, WIDTH, rngs=nnx.Rngs(0))
        self.norm1, self.norm2 = norm(epsilon=faults.get("eps", 1e-5)), norm(epsilon=1e-5)
        self.q, self.o = linear(WIDTH, WIDTH), linear(WIDTH, WIDTH)
        self.k, self.v = linear(WIDTH, GROUPS * HEAD), linear(WIDTH, GROUPS * HEAD)
        self.gate, self.up = linear(WIDTH, HIDDEN), linear(WIDTH, HIDDEN)
        self.down = linear(HIDDEN, WIDTH)
        self.theta, self.act = faults.get("theta", 1e4), faults.get("activation", nnx.silu)

    def rotated(self, x):
        angles = np.arange(x.shape[1])[:, None, None] * self.theta ** -(np.arange(8) / 8)
        cos, sin, (a, b) = np.cos(angles), np.sin(angles), jnp.split(x, 2, -1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)

    def __call__(self, x):
        normed = self.norm1(x)
        q, k, v = (f(normed).reshape(*x.shape[:2], -1, HEAD) for f in (self.q, self.k, self.v))
        mixed = jax.nn.dot_product_attention(self.rotated(q), self.rotated(k), v, is_causal=True)
        x = x + self.o(mixed.reshape(x.shape))
        normed = self.norm2(x)
        return x + self.down(self.act(self.gate(normed)) * self.up(normed))


class NnxLlama(nnx.Module):
    def __init__(self, dtype=None, at=0, **faults):
        self.embed = nnx.Embed(WORDS, WIDTH, rngs=nnx.Rngs(0))
        self.layers = nnx.List(NnxBlock(dtype, faults if n == at else {}) for n in range(3))
        self.norm = nnx.RMSNorm(WIDTH, epsilon=1e-5, rngs=nnx.Rngs(0))

    def __call__(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.embed.attend(self.norm(x))


@cache
def _nnx_gradient(smoothing=0.0, **options):
    graph, params = nnx.split(NnxLlama(**options))
    return params, quick_jit(
        jax.grad(lambda params, x, y: softmax_loss(nnx.merge(graph, params)(x), y, smoothing))
    )


def train_nnx(folder, seed, *, optimizer="adamw", steps=4, clip=None, **options):
    own = {name.replace("attn.", ""): x for name, x in weights_of(seed, Llama).items()}
    params, gradient = _nnx_gradient(**options)

    def loaded(path, _):
        return own[".".join([*(str(key.key) for key in path[:-2]), "weight"])]

    params = jax.tree.map_with_path(loaded, params)
    _jax_loop(folder, optimizer, clip, steps, params, lambda x, n: gradient(x, *text(seed, n)))


def train_keras(
    folder, seed, *, optimizer="adamw", steps=4, momentum=0.9, eps=1e-5, smoothing=0.0, xla=False
):
    own, layers = weights_of(seed, conv_net), keras.layers
    model = keras.Sequential([keras.Input((16, 16, 3))], name="net")
    for at, channels in enumerate(CHANNELS[1:]):
        model.add(layers.Conv2D(channels, 3, padding="same", name=f"c{at}"))
        model.add(layers.BatchNormalization(-1, momentum, eps if at == 1 else 1e-5, name=f"n{at}"))
        model.add(layers.ReLU())
        model.add(layers.MaxPool2D() if at < 2 else layers.GlobalAveragePooling2D())
    model.add(layers.Dense(CLASSES, "softmax", name="out"))
    for variable, array in zip(model.trainable_weights, own.values(), strict=True):
        variable.assign(copy.copy(array))
    makers = {
        "adamw": partial(lion_tf.AdamW, 1e-3, weight_decay=0.1),
        "sgd": partial(keras.optimizers.SGD, 0.05, 0.9),
    }
    loss = keras.losses.CategoricalCrossentropy(label_smoothing=smoothing)
    model.compile(makers[optimizer](), loss, jit_compile=xla)
    batches = (images(seed, step) for step in range(1, steps + 1))
    x, y = map(np.concatenate, zip(*batches, strict=True))
    with lion_tf.record(model.optimizer, folder, model):
        model.fit(x.transpose(0, 2, 3, 1), np.eye(CLASSES)[y], 32, shuffle=False, verbose=0)
