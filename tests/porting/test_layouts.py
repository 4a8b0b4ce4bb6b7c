"""Layers whose shapes do not show their layout or their order are placed right, or asked for."""

import json
import re
import warnings
from collections import OrderedDict
from functools import partial

import equinox as eqx
import flax.linen as fl
import jax
import numpy as np
import pytest
import torch
from flax import nnx
from keras import layers
from torch import nn
from transformers.pytorch_utils import Conv1D

import lion_jax
import lion_torch
from lion_core import Snapshot

from .models import RULE, Keras, Torch, assert_same_outputs, equinox, linen, nnx_module, nnx_state

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
KEY, FLAT, TANH = jax.random.key(0), (3, 4), eqx.nn.Lambda(jax.nn.tanh)


class Compact(fl.Module):
    layers: tuple

    @fl.compact
    def __call__(self, x):
        for make in self.layers:
            x = fl.tanh(make()(x))
        return x


def transposed(library, outputs, window, **options):
    rank, shape = len(window), (2, *[3] * len(window), 4)
    if library == "torch":
        layer = getattr(nn, f"ConvTranspose{rank}d")(4, outputs, window, 2, **options)
        return Torch(nn.Sequential(layer, nn.Tanh()))
    if library == "keras":
        kind = getattr(layers, f"Conv{rank}DTranspose")
        return Keras(shape, kind(outputs, window, 2, activation="tanh", **options))
    if library == "equinox":
        layer = eqx.nn.ConvTranspose(rank, 4, outputs, window, 2, key=KEY, **options)
        return equinox(eqx.nn.Sequential([layer, TANH]))
    settings = outputs, window, (2,) * rank
    if library == "linen":
        return linen(shape, Compact((lambda: fl.ConvTranspose(*settings, "VALID", **options),)))
    layer = nnx.ConvTranspose(4, *settings, padding="VALID", rngs=nnx.Rngs(0), **options)
    return (nnx_module if library == "nnx module" else nnx_state)(nnx.Sequential(layer, nnx.tanh))


def assert_moves(home, run, window, mapping=None):
    run.restore(home.shaken().snapshot(), mapping)
    x = np.random.default_rng(0).normal(0, 0.2, (2, *[3] * len(window), 4)).astype(np.float32)
    np.testing.assert_allclose(run(x), home(x), atol=1e-5)


@pytest.mark.sampled(4)
@pytest.mark.parametrize(("outputs", "window"), [(4, (2, 2)), (6, (2, 2)), (6, (3,))], ids=str)
@pytest.mark.parametrize("other", ["linen", "nnx", "equinox", "keras"])
def test_a_transposed_convolution_there_and_back(other, outputs, window):
    warnings.filterwarnings("ignore" if outputs == 4 else "error", "flax's ConvTranspose")
    assert_moves(*(transposed(x, outputs, window) for x in ("torch", other)), window)
    assert_moves(*(transposed(x, outputs, window) for x in (other, "torch")), window)


@pytest.mark.parametrize("other", ["equinox", "keras"])
def test_a_transposed_convolution_from_linen(other):
    assert_moves(transposed("linen", 6, (2, 2)), transposed(other, 6, (2, 2)), (2, 2))


def test_flaxs_other_kind_is_seen_from_its_shape_or_its_class_and_else_offered():
    window = (2, 2)
    for library, outputs in (("linen", 6), ("nnx module", 4)):
        run = transposed(library, outputs, window, transpose_kernel=True)
        assert_moves(transposed("torch", outputs, window), run, window)
    home, run = (
        transposed("torch", 4, window),
        transposed("linen", 4, window, transpose_kernel=True),
    )
    with pytest.warns(UserWarning, match="transpose_kernel=False") as caught:
        run.restore(home.snapshot())
    assert_moves(home, run, window, eval(str(caught[0].message).split("mapping=")[1]))


def test_a_single_channel_does_not_hide_flaxs_other_kind():
    home = Torch(nn.Sequential(nn.ConvTranspose2d(1, 4, 2, 2), nn.Tanh()))
    make = partial(fl.ConvTranspose, 4, (2, 2), (2, 2), "VALID", transpose_kernel=True)
    run = linen(shape := (2, 3, 3, 1), Compact((make,)))
    assert_same_outputs(home.shaken(), run.restore(home.snapshot()), shape)


class Decoder(fl.Module):
    @fl.compact
    def __call__(self, x):
        return fl.ConvTranspose(2, (2, 2), (2, 2), "VALID")(fl.Dense(12)(x).reshape(-1, 2, 2, 3))


def test_a_layer_whose_outputs_become_an_image_is_asked_for():
    parts = nn.Linear(4, 12), nn.Unflatten(1, (3, 2, 2)), nn.ConvTranspose2d(3, 2, 2, 2)
    home, run = Torch(nn.Sequential(*parts)).shaken(), linen(FLAT, Decoder())
    with pytest.raises(ValueError, match=r"(?s)where 2 of.*reorders the outputs"):
        run.restore(home.snapshot())
    kernel = {"from": "0.weight", "split": [3, 4, 4], "transpose": [2, 1, 0], "reshape": [4, 12]}
    bias = {"from": "0.bias", "split": [3, 4], "transpose": [1, 0], "reshape": [12]}
    run.restore(home.snapshot(), {"Dense_0/kernel": kernel, "Dense_0/bias": bias})
    assert_same_outputs(home, run, FLAT)


def test_slots_are_flipped_as_the_user_flipped_the_weights():
    home = transposed("torch", 4, (2, 2))
    home.model(torch.randn(2, 4, 3, 3)).sum().backward()
    home.optimizer.step()
    snap, steps = home.snapshot(), {"from": "0.weight", "transpose": [2, 3, 0, 1], "flip": [0, 1]}

    def ported(w):
        return w.transpose(2, 3, 0, 1)[::-1, ::-1]

    params = {"a": ported(snap.weights["0.weight"]), "b": snap.weights["0.bias"]}
    for mapping in (None, {"a": steps}):
        state, _ = lion_jax.restore(
            snap, lion_jax.from_rule(RULE).init(params), params, RULE, mapping
        )
        expected = ported(snap._slot("momentum_buffer")["0.weight"])
        np.testing.assert_array_equal(state.slots["momentum_buffer"]["a"], expected)


def test_a_name_that_only_hints_at_a_transposed_convolution_is_asked_about():
    model = nn.Sequential(OrderedDict(up=nn.ConvTranspose2d(4, 4, 2, 2), tanh=nn.Tanh()))
    home, run = Torch(model), transposed("nnx", 4, (2, 2))
    snap = lion_torch.snapshot(home.optimizer, dict(model.named_parameters()))
    with pytest.raises(ValueError, match=r"\[::-1, ::-1, :, :\]") as error:
        run.restore(snap)
    text = str(error.value)[str(error.value).rindex("\n{") :]
    chosen = json.loads(re.sub(r'"\? \[[^]]*\] or (\[[^]]*\])[^"]*"', r"\1", text))
    assert_moves(home, run, (2, 2), chosen)


SQUARES = {
    "Conv1D": lambda: Torch(nn.Sequential(OrderedDict(proj=Conv1D(4, 4), tanh=nn.Tanh()))),
    "Linear": lambda: Torch(nn.Sequential(OrderedDict(proj=nn.Linear(4, 4), tanh=nn.Tanh()))),
    "linen": lambda: linen(FLAT, Compact((lambda: fl.Dense(4),))),
    "equinox": lambda: equinox(eqx.nn.Sequential([eqx.nn.Linear(4, 4, key=KEY), TANH])),
    "keras": lambda: Keras(FLAT, layers.Dense(4, activation="tanh")),
}


@pytest.mark.parametrize(("a", "b"), [(a, b) for a in SQUARES for b in SQUARES if a != b])
def test_a_lone_square_layer(a, b, tmp_path):
    home = SQUARES[a]().shaken()
    home.snapshot().save(tmp_path / "run")
    assert_same_outputs(home, SQUARES[b]().restore(Snapshot.load(tmp_path / "run")), FLAT)


def test_a_square_weight_of_an_unknown_class_goes_into_a_conv1d_only_under_its_own_name():
    home, run = SQUARES["Conv1D"]().shaken(), SQUARES["Conv1D"]()

    def snapshot(rename):
        named = {rename(name): x for name, x in home.model.named_parameters()}
        return lion_torch.snapshot(home.optimizer, named)

    with pytest.raises(ValueError, match="do not show the layout"):
        run.restore(snapshot(lambda name: name.replace("proj", "out")))
    assert_same_outputs(home, run.restore(snapshot("module.{}".format)), FLAT)


def test_gpt2s_names_over_linear_layers_reach_its_conv1d():
    def block(make):
        return Torch(nn.Sequential(OrderedDict(c_proj=make(4, 4), c_fc=make(4, 8))))

    home = block(nn.Linear).shaken()
    snap = lion_torch.snapshot(home.optimizer, home.model.named_parameters())
    assert_same_outputs(home, block(lambda i, o: Conv1D(o, i)).restore(snap), FLAT)


def test_inputs_are_not_taken_for_outputs():
    home, run = Torch(nn.Linear(4, 6, bias=False)), Torch(nn.Linear(6, 4, bias=False))
    with pytest.raises(ValueError, match=r"has shape \(4, 6\), but 'weight' has \(6, 4\)"):
        run.restore(home.snapshot())


class InTurn(nn.Module):
    def __init__(self):
        super().__init__()
        self.stack = nn.ModuleList()

    def holding(self, *names):
        for name in names:
            (self.stack if name.isdecimal() else self).add_module(name, nn.Linear(4, 4))
        return Torch(self)

    def forward(self, x):
        return self.up2(self.up1(x).tanh()).tanh()


class Swapped(InTurn):
    def forward(self, x):
        return self.up1(self.up2(x).tanh()).tanh()


class UsualNamesSwapped(InTurn):
    def forward(self, x):
        x = self.conv2(x).tanh()
        return self.conv1(x).tanh()


class Reversed(InTurn):
    def forward(self, x):
        for layer in reversed(self.stack):
            x = layer(x).tanh()
        return x


class FromTheEnd(InTurn):
    def forward(self, x):
        for at in range(2):
            x = self.stack[-1 - at](x).tanh()
        return x


def two_layers():
    return linen(FLAT, Compact((lambda: fl.Dense(4),) * 2))


def test_layers_that_run_in_the_order_of_their_numbers_ask_nothing():
    home = InTurn().holding("up1", "up2")
    run = two_layers().restore(home.snapshot())
    assert_same_outputs(run, InTurn().holding("up2", "up1").restore(run.snapshot()), FLAT)
    assert_same_outputs(home, run, FLAT)


@pytest.mark.parametrize(
    ("kind", "names", "last"),
    [
        (Swapped, ("up1", "up2"), "up1"),
        (UsualNamesSwapped, ("conv1", "conv2"), "conv1"),
        (Reversed, "01", "stack.0"),
        (FromTheEnd, "01", "stack.0"),
    ],
)
def test_layers_that_run_in_another_order_are_asked_for(kind, names, last, tmp_path):
    home, run = kind().holding(*names), two_layers()
    home.snapshot().save(tmp_path / "run")
    snap = Snapshot.load(tmp_path / "run")
    for target, source in ((run, snap), (home, run.snapshot())):
        with pytest.raises(ValueError, match="only if both models run these layers in the order"):
            target.restore(source)
    assert_same_outputs(home, run.restore(snap, {"Dense_1/kernel": f"{last}.weight"}), FLAT)


def test_without_the_models_code_its_own_numbers_are_asked_about():
    home = InTurn().holding("up1", "up2")
    snap = lion_torch.snapshot(home.optimizer, home.model.named_parameters())
    with pytest.raises(ValueError, match=r"'Dense_0/kernel' is 'up1.weight' only if"):
        two_layers().restore(snap)
    assert_same_outputs(home, InTurn().holding("up1", "up2").restore(snap), FLAT)
