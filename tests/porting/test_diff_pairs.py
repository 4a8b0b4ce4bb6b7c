"""With default settings, `diff` blames no correct pair of runs, and finds each planted mistake."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from torch import nn

import lion_torch.optim
from conformance.tests.traces import cli

from . import networks as n
from .networks import train_keras, train_linen, train_nnx

BF16, F64, CAST = {"dtype": torch.bfloat16}, {"dtype": torch.float64}, {"autocast": True}
SGD, LONG = {"optimizer": "sgd"}, {"optimizer": "sgd", "steps": 20}


def in_torch(make, data):
    def run(loop=None, **model):
        return partial(
            n.train_torch, **{"make": partial(make, **model), "data": data} | (loop or {})
        )

    return run


conv, llama = in_torch(n.conv_net, n.images), in_torch(n.Llama, n.text)
hub = in_torch(n.hugging_face, n.text)
short = {"steps": 2, "data": lambda *x: [part[:2, :16] for part in n.text(*x, words=5000)]}
gpt2, LAST = partial(hub, short, pretrained=True), {"channels_last": True}

#: Two runs, and how many seeds they get.
CORRECT = {
    "conv, channels last": (conv({"steps": 5}), conv({"steps": 5} | LAST), 16),
    "conv, 20 steps of SGD": (conv(LONG), conv(LONG | LAST), 8),
    "conv, float64": (conv(), conv(F64), 4),
    "conv, plain kernels": (conv(SGD), conv(SGD | {"plain_kernels": True}), 4),
    "conv, bfloat16": (conv(BF16), conv(BF16 | LAST), 4),
    "conv, autocast": (conv(), conv(CAST), 4),
    "conv, linen": (conv(), train_linen, 6),
    "conv, linen, 20 steps of SGD": (partial(train_linen, **LONG), conv(LONG), 4),
    "conv, linen, clipped": (conv({"clip": 0.25}), partial(train_linen, clip=0.25), 2),
    "conv, Keras": (conv(), train_keras, 2),
    "conv, Keras under XLA, linen": (
        partial(train_keras, xla=True, **SGD),
        partial(train_linen, **SGD),
        2,
    ),
    "llama, float64": (llama({"steps": 10}), llama({"steps": 10} | F64), 4),
    "llama, accumulated": (llama({"clip": 1}), llama({"clip": 1, "micro": 2}), 4),
    "llama, our AdamW": (llama(), llama({"optimizer": "ours"}), 2),
    "llama, autocast": (llama(CAST), llama(), 4),
    "llama, nnx": (llama(), train_nnx, 4),
    "llama, nnx, bfloat16": (llama(CAST), partial(train_nnx, dtype=jnp.bfloat16), 4),
    "eager attention": (hub(), hub(attention="eager"), 4),
    "eager attention, bfloat16": (hub(BF16), hub(BF16, attention="eager"), 6),
    "eager attention, autocast": (hub(CAST), hub(CAST, attention="eager"), 4),
    "checkpoints": (hub(), hub(attention="eager", checkpoints=True), 2),
    "LoRA": (hub(lora=8), hub(lora=8, attention="eager"), 4),
    "LoRA, autocast": (hub(CAST, lora=8), hub(CAST, lora=8, attention="eager"), 4),
    "dropout from one seed": (llama(dropout=0.1), llama({"optimizer": "ours"}, dropout=0.1), 2),
    "pretrained": (gpt2(), gpt2(attention="eager"), 2),
    "pretrained, LoRA": (gpt2(lora=8), hub(short | F64, pretrained=True, lora=8), 2),
    "pretrained, LoRA, autocast": (gpt2(lora=8), hub(short | CAST, pretrained=True, lora=8), 2),
}


def loss(**options):
    return {"loss": partial(n.cross_entropy, **options)}


def unshifted(logits, x, y, step, since=1):
    return n.cross_entropy(logits, x, x if step >= since else y, step)


def skipping(data):
    return {"data": lambda seed, step: data(seed, step + (step >= 3))}


def flipped(seed, step):
    x, y = n.images(seed, step)
    return np.ascontiguousarray(x[:, ::-1]), y


def transposed(model):
    model.layers[1].attn.q.weight.data = model.layers[1].attn.q.weight.data.T.contiguous()


RESEEDED = {"edit": lambda model: torch.manual_seed(1000)}
TEN, ATTENTION = {"steps": 11}, "the model, in 'layers.0.attn'"
#: Two runs, the step, and the words with which the cause begins.
PLANTED = {
    "tiled heads": (llama(), llama(tiled=True), 1, ATTENTION),
    "tiled heads, bfloat16": (llama(BF16), llama(BF16, tiled=True), 1, ATTENTION),
    "interleaved RoPE": (llama(), llama(interleaved=True), 1, ATTENTION),
    "interleaved RoPE, autocast": (llama(), llama(CAST, interleaved=True), 1, ATTENTION),
    "RoPE's base": (llama(), llama(at=2, theta=5e5), 1, "the model, in 'layers.2.attn'"),
    "attention's scale": (llama(F64), llama(at=1, scale=4), 1, "the model, in 'layers.1.attn'"),
    "no causal mask": (llama(CAST), llama(CAST, causal=False), 1, ATTENTION),
    "a norm's eps": (llama(), llama(eps=1e-6), 1, "the model, in 'layers.0.norm1'"),
    "a late eps": (llama(F64), llama(at=2, eps=1e-6), 1, "the model, in 'layers.2.norm1'"),
    "GELU": (llama(), llama(at=1, activation=nn.GELU), 1, "the model, in 'layers.1.act'"),
    "GELU's form": (
        llama(F64, activation=nn.GELU),
        llama(activation=partial(nn.GELU, "tanh")),
        1,
        "the model, in 'layers.0.act'",
    ),
    "a scaled residual": (llama(), llama(at=1, residual=0.9), 1, "the model, in 'layers.1',"),
    "capped logits": (llama(), llama(cap=30), 1, "the model, after 'norm'"),
    "a transpose": (llama(), llama({"edit": transposed}), 1, "'layers.1.attn.q.weight' is transp"),
    "detached keys": (llama(), llama(detached=True), 1, "B has no gradient for 'layers.0.attn.k"),
    "dropout": (llama(dropout=0.1), llama(RESEEDED, dropout=0.1), 1, "the forward pass is random"),
    "dropout in one": (llama(), llama(dropout=0.1), 1, "the forward pass is random"),
    "unshifted labels": (llama(), llama({"loss": unshifted}), 1, "the loss"),
    "unshifted labels, bfloat16": (llama(CAST), llama(BF16 | {"loss": unshifted}), 1, "the loss"),
    "unshifted labels, late": (
        llama(TEN | F64),
        llama(TEN | {"loss": partial(unshifted, since=10)}),
        10,
        "the loss",
    ),
    "smoothing": (llama(F64), llama(loss(label_smoothing=0.1)), 1, "the loss"),
    "an ignored label": (llama(), llama(loss(ignore_index=0)), 1, "the loss"),
    "a summed loss": (llama(), llama(loss(reduction="sum")), 1, "the loss's scale"),
    "a skipped batch": (llama(F64), llama(skipping(n.text)), 3, "the data"),
    "no zero_grad": (llama(), llama({"zero_grad": False}), 2, "the gradients"),
    "no clip": (llama({"clip": 0.125}), llama(), 1, "clip is Clip(global_norm=0.125) in A"),
    "LoRA's alpha": (hub(lora=8), hub(lora=16, attention="eager"), 1, "the gradients' scale"),
    "BGR": (conv(), conv(LAST | {"data": flipped}), 1, "the data"),
    "skipped images": (conv(), conv(LAST | skipping(n.images)), 3, "the data"),
    "momentum": (conv(), conv(LAST, momentum=0.99), 1, "the buffers of 'norm0'"),
    "BatchNorm's eps": (conv(), conv(LAST, eps=1e-3), 1, "the model, in 'norm1'"),
    "frozen statistics": (
        conv(),
        conv({"edit": lambda model: model.norm2.eval()}),
        1,
        "the model, in 'norm2'",
    ),
    "leaky ReLU": (conv(), conv(LAST, activation=nn.LeakyReLU), 1, "the model, in 'act1'"),
    "pooling": (conv(CAST), conv(CAST | LAST, pool=nn.AvgPool2d), 1, "the model, in 'pool0'"),
    "padding": (conv(), conv(LAST, padding="reflect"), 1, "the model, in 'conv1'"),
    "smoothing, conv": (conv(), conv(LAST | loss(label_smoothing=0.1)), 1, "the loss"),
    "linen's momentum": (conv(), partial(train_linen, momentum=0.99), 1, "the buffers of 'norm0'"),
    "linen's padding": (
        conv(),
        partial(train_linen, padding="CIRCULAR"),
        1,
        "the model, in 'conv1'",
    ),
    "Keras's eps": (conv(), partial(train_keras, eps=1e-3), 1, "the model, in 'norm1'"),
    "Keras's momentum": (partial(train_keras, momentum=0.99), conv(), 1, "the buffers of 'net/n0'"),
    "Keras's smoothing": (conv(), partial(train_keras, smoothing=0.1), 1, "the loss"),
    "nnx's eps": (llama(), partial(train_nnx, eps=1e-6), 1, "the model, in 'layers.0.norm1'"),
    "nnx's RoPE": (llama(), partial(train_nnx, theta=5e5), 1, ATTENTION),
    "nnx's GELU": (
        llama(),
        partial(train_nnx, at=1, activation=nnx.gelu),
        1,
        "the model, in 'layers.1', between 'layers.1.up' and 'layers.1.down'",
    ),
    "nnx's smoothing": (llama(), partial(train_nnx, smoothing=0.1), 1, "the loss"),
    "steps lost": (
        llama({"optimizer": partial(torch.optim.AdamW, lr=1e-6)}),
        llama({"optimizer": partial(torch.optim.AdamW, lr=1e-6)} | BF16),
        1,
        "B's steps are lost to rounding",
    ),
}
IN_CI = {"conv, channels last", "conv, autocast", "tiled heads", "dropout", "momentum"}


def case(name, seed):
    marks = () if name in IN_CI and not seed else pytest.mark.slow
    return pytest.param(name, seed, marks=marks)


@pytest.fixture
def diff(tmp_path, capsys):
    def run(a, b, seed):
        a(tmp_path / "a", seed)
        b(tmp_path / "b", seed)
        capsys.readouterr()
        return cli(capsys, "diff", tmp_path / "a", tmp_path / "b")

    return run


@pytest.mark.parametrize(
    ("name", "seed"), [case(name, seed) for name, row in CORRECT.items() for seed in range(row[2])]
)
def test_a_correct_pair_passes(diff, name, seed):
    code, text = diff(*CORRECT[name][:2], seed)
    assert code == 0, text


@pytest.mark.slow
def test_stock_muon_and_ours_agree_on_a_gradient_of_low_rank(diff):
    def make():
        return nn.Sequential(nn.Linear(384, 384, bias=False))

    def data(seed, step):
        random = np.random.default_rng(step)
        return np.float32(random.normal(size=(64, 384))), random.integers(384, size=64)

    muons = (partial(kind, lr=0.02) for kind in (torch.optim.Muon, lion_torch.optim.Muon))
    runs = (partial(n.train_torch, make=make, data=data, optimizer=x, steps=2) for x in muons)
    code, text = diff(*runs, 0)
    assert code == 0, text


@pytest.mark.parametrize(("name", "seed"), [case(name, 0) for name in PLANTED])
def test_the_first_line_names_the_mistake(diff, name, seed):
    a, b, step, cause = PLANTED[name]
    code, text = diff(a, b, seed)
    assert code == 1, text
    assert text.startswith(f"The runs diverge at step {step}. Cause: {cause}"), text
