"""A small language model in torch and in flax, and each one's training loop, with faults to plant.

No layer has the same name on both sides, and norms and biases start at ones and zeros.
"""

from functools import cache, partial
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

import lion_jax
import lion_torch

from .quick import quick_jit

WORDS, LENGTH, WIDTH, HEADS, HIDDEN, BLOCKS, BATCH = 24, 8, 32, 2, 48, 2, 2
STEPS, RESUMED, WARM_UP, LR, DECAY = 8, 4, 3, 3e-3, 0.1


def batch(step, rows=BATCH):
    """Counting, from any word and in strides of 1 to 3."""
    random = np.random.default_rng(step)
    start, stride = random.integers(WORDS, size=(rows, 1)), random.integers(1, 4, (rows, 1))
    words = (start + stride * np.arange(LENGTH + 1)) % WORDS
    return words[:, :-1], words[:, 1:]


def warm_up(index):
    return min(index / WARM_UP, 1 - (index - WARM_UP) / 20)


class TorchBlock(torch.nn.Module):
    def __init__(self):
        super().__init__()
        linear = torch.nn.Linear
        self.ln_1 = torch.nn.LayerNorm(WIDTH)
        self.attn = torch.nn.ModuleDict({name: linear(WIDTH, WIDTH) for name in "qkvo"})
        self.ln_2 = torch.nn.LayerNorm(WIDTH)
        self.mlp = torch.nn.ModuleDict({"up": linear(WIDTH, HIDDEN), "down": linear(HIDDEN, WIDTH)})

    def forward(self, x):
        normed = self.ln_1(x)
        parts = torch.cat([self.attn[n](normed) for n in self.attn if n != "o"], -1).chunk(3, -1)
        heads = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
        mixed = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.attn["o"](mixed.transpose(1, 2).flatten(2))
        return x + self.mlp["down"](torch.nn.functional.gelu(self.mlp["up"](self.ln_2(x))))

    def fuse(self):
        qkv, parts = torch.nn.Linear(WIDTH, 3 * WIDTH), [self.attn[n].state_dict() for n in "qkv"]
        qkv.load_state_dict({key: torch.cat([x[key] for x in parts]) for key in parts[0]})
        self.attn = torch.nn.ModuleDict({"qkv": qkv, "o": self.attn["o"]})


class TorchModel(torch.nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.wte, self.wpe = torch.nn.Embedding(WORDS, WIDTH), torch.nn.Embedding(LENGTH, WIDTH)
        self.h = torch.nn.Sequential(*(TorchBlock() for _ in range(BLOCKS)))
        self.ln_f, self.head = torch.nn.LayerNorm(WIDTH), torch.nn.Linear(WIDTH, WORDS, bias=False)
        for name, param in self.named_parameters():
            if name.endswith("bias"):
                torch.nn.init.zeros_(param)
            elif name.startswith("w"):
                torch.nn.init.normal_(param, std=0.02)

    def forward(self, words):
        return self.head(self.ln_f(self.h(self.wte(words) + self.wpe.weight)))


def train_torch(folder, *, clip=None, micro=1, ahead=0, rows=BATCH, fused=False, **window):
    """Stock AdamW, without decay on vectors. Returns its weights and moments at RESUMED."""
    model = TorchModel()
    for block in model.h if fused else ():
        block.fuse()
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": DECAY},
        {"params": [p for p in model.parameters() if p.ndim <= 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, LR)
    lion_torch.record(optimizer, folder, model, **window)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda index: warm_up(index + ahead))
    for step in range(STEPS):
        if step == RESUMED:
            held = {n: {"weight": p, **optimizer.state[p]} for n, p in model.named_parameters()}
            saved = [
                {name: parts[part].detach().numpy().copy() for name, parts in held.items()}
                for part in ("weight", "exp_avg", "exp_avg_sq")
            ]
        optimizer.zero_grad()
        for x, y in zip(
            *(torch.tensor(part).chunk(micro) for part in batch(step, rows)), strict=True
        ):
            loss = torch.nn.functional.cross_entropy(model(x).flatten(0, 1), y.flatten())
            (loss / micro).backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        scheduler.step()
    return saved


class Model(NamedTuple):
    """How the flax model computes. These are its arguments, so that it is compiled only once."""

    eps: tuple[float, ...] = (1e-5,) * (2 * BLOCKS + 1)
    tanh_gelu: tuple[bool, ...] = (False,) * BLOCKS
    query_scale: tuple[float, ...] = (1.0,) * BLOCKS
    causal: tuple[bool, ...] = (True,) * BLOCKS
    smoothing: float = 0.0
    loss_scale: float = 1.0


class FlaxModel(nn.Module):
    @nn.compact
    def __call__(self, words, how):
        x = nn.Embed(WORDS, WIDTH)(words) + nn.Embed(LENGTH, WIDTH)(jnp.arange(LENGTH))
        for at in range(BLOCKS):

            def attend(query, key, value, mask, scale=how.query_scale[at]):
                return nn.dot_product_attention(scale * query, key, value, mask=mask)

            mask = jnp.where(how.causal[at], nn.make_causal_mask(words), 1)
            attention = nn.MultiHeadDotProductAttention(HEADS, attention_fn=attend)
            x += attention(nn.LayerNorm(how.eps[2 * at])(x), mask=mask)
            hidden = nn.Dense(HIDDEN)(nn.LayerNorm(how.eps[2 * at + 1])(x))
            hidden = jnp.where(how.tanh_gelu[at], nn.gelu(hidden), nn.gelu(hidden, False))
            x += nn.Dense(WIDTH)(hidden)
        return nn.Dense(WORDS, use_bias=False)(nn.LayerNorm(how.eps[-1])(x))


def to_flax(arrays):
    """Weights or a slot by torch's names, as flax's tree."""

    def dense(name, inputs=(WIDTH,), outputs=(-1,)):
        kernel = arrays[f"{name}.weight"].T.reshape(*inputs, *outputs)
        bias = arrays.get(f"{name}.bias")
        return {"kernel": kernel} | ({} if bias is None else {"bias": bias.reshape(outputs)})

    heads = HEADS, WIDTH // HEADS
    norms = [*(f"h.{at}.ln_{n}" for at in range(BLOCKS) for n in (1, 2)), "ln_f"]
    tree = {f"Embed_{at}": {"embedding": arrays[f"w{x}e.weight"]} for at, x in enumerate("tp")}
    for at, name in enumerate(norms):
        tree[f"LayerNorm_{at}"] = {
            "scale": arrays[f"{name}.weight"],
            "bias": arrays[f"{name}.bias"],
        }
    for at in range(BLOCKS):
        tree[f"MultiHeadDotProductAttention_{at}"] = {
            **{x: dense(f"h.{at}.attn.{x[0]}", outputs=heads) for x in ("query", "key", "value")},
            "out": dense(f"h.{at}.attn.o", inputs=heads),
        }
        tree[f"Dense_{2 * at}"] = dense(f"h.{at}.mlp.up")
        tree[f"Dense_{2 * at + 1}"] = dense(f"h.{at}.mlp.down", inputs=(HIDDEN,))
    return tree | {f"Dense_{2 * BLOCKS}": dense("head")}


def fresh_weights(seed=0):
    return {name: p.detach().numpy() for name, p in TorchModel(seed).named_parameters()}


@cache
def _gradient():
    def loss(params, x, y, how):
        labels = optax.smooth_labels(jax.nn.one_hot(y, WORDS), how.smoothing)
        logits = FlaxModel().apply({"params": params}, x, how)
        return how.loss_scale * optax.softmax_cross_entropy(logits, labels).mean()

    return quick_jit(jax.grad(loss))


def schedule(count):
    return LR * jnp.minimum(count / WARM_UP, 1 - (count - WARM_UP) / 20)


matrices = partial(jax.tree_util.tree_map_with_path, lambda path, _: path[-1].key[0] in "ke")
adamw = partial(optax.adamw, learning_rate=schedule, weight_decay=DECAY, mask=matrices)


def train_flax(
    folder,
    optimizer,
    *,
    weights,
    how=lambda step: Model(),
    micro=1,
    rows=BATCH,
    skip=STEPS,
    resume=None,
    **told,
):
    """`how(step)` is the model. Batch `skip` is left out. `resume` sets a fresh state's fields."""
    optimizer = recorded = lion_jax.record(optimizer, folder, **told)
    optimizer = optax.MultiSteps(optimizer, micro) if micro > 1 else optimizer

    @quick_jit
    def update(grads, state, params):
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params = jax.device_put(to_flax(weights))
    state = optimizer.init(params)
    if resume is not None:
        state = optax.tree_utils.tree_set(state, **resume)
    for step in range(0 if resume is None else RESUMED, STEPS):
        data = batch(step + (step >= skip), rows)
        for x, y in zip(*(np.split(part, micro) for part in data), strict=True):
            params, state = update(_gradient()(params, x, y, how(step)), state, params)
    recorded.close()
