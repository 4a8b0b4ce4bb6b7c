"""Whichever product the trial chooses on a CPU, Muon has the reference's values."""

import numpy as np
import pytest
import torch

import lion_torch
from lion_core import Muon
from lion_core._backend import Formats
from lion_core._backends.cpu import compiler, product
from lion_engines.torch.runners import choice, products
from tests.support.identical import assert_identical

#: Past a tile, a run and a vector, and with an odd inner length.
SHAPES = [(147, 259), (147, 259), (1, 3)]
INT16 = Formats("int16", "bfloat16", "int16")


def assert_as_the_reference(precision, shapes):
    rule, random = Muon(0.5, ns_steps=1, precision=precision), np.random.default_rng(0)
    grads = [random.standard_normal(shape, np.float32) for shape in shapes]
    grads[0] = 1 - np.abs(grads[0]) / 64  # Its sums are as large as they can be.
    params = [torch.zeros(shape, requires_grad=True) for shape in shapes]
    for param, grad in zip(params, grads, strict=True):
        param.grad = torch.tensor(grad)
    lion_torch.from_rule(rule, params, fused=True).step()
    for param, grad in zip(params, grads, strict=True):
        assert_identical(param.detach().numpy(), rule.step(0 * grad, grad, rule.init(grad))[0])


@pytest.mark.parametrize(
    ("precision", "formats"),
    [
        ("bfloat16", INT16),
        ("float32", INT16),
        ("bfloat16", Formats("bfloat16", "bfloat16")),
        ("bfloat16", Formats()),
    ],
    ids=["short in int16", "long in int16", "bfloat16", "float32"],
)
def test_each_product(precision, formats, monkeypatch):
    monkeypatch.setattr(choice, "formats_on", lambda *_: formats)
    assert_as_the_reference(precision, SHAPES[:2])


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bfloat16", "float32"])
def test_tall_matrices_in_another_processors_tiles(precision, monkeypatch):
    monkeypatch.setattr(choice, "formats_on", lambda *_: INT16)
    monkeypatch.setattr(product, "has_feature", lambda name: not compiler.has_feature(name))
    assert_as_the_reference(precision, [shape[::-1] for shape in SHAPES] + SHAPES)


def test_a_bfloat16_product_that_rounds_its_partial_sums_is_not_chosen(monkeypatch):
    def in_halves(_, x, y, dtype):
        half = x.shape[2] // 2
        return x[..., :half] @ y[:, :half] + x[..., half:] @ y[:, half:]

    assert products._bfloat16_speed() > 0
    monkeypatch.setattr(products.TorchOps, "short_product", in_halves)
    assert products._bfloat16_speed() == 0
