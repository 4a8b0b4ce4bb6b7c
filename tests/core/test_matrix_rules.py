"""What Muon and Adafactor promise beyond their formulas, in the reference."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from lion_core import Adafactor, AdamW, Muon, Partition
from tests.support.identical import assert_identical

from .helpers import after, train

BARE = Muon(1.0, weight_decay=0.0, momentum=0.0, adjust_lr_fn="none")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def newton_schulz(x, rounded=lambda x: x):
    x = rounded(x / np.linalg.norm(x))
    for _ in range(5):
        gram = rounded(x @ x.T)
        x = rounded(3.4445 * x + rounded(-4.775 * gram + 2.0315 * gram @ gram) @ x)
    return x


def through_bfloat16(x):
    return x.astype("bfloat16").astype(np.float64)


@pytest.mark.parametrize("decades", [0, 3], ids=["noise", "decaying spectrum"])
def test_muon_is_closer_to_float64_than_bfloat16_is(decades):
    g = normal(64, 64) * np.logspace(0, -decades, 64, dtype=np.float32) @ normal(64, 160, seed=1)
    exact = newton_schulz(np.float64(g))
    ours, stock = -after(BARE, 0 * g, g, dtype=np.float32), newton_schulz(g, through_bfloat16)
    assert np.linalg.norm(ours - exact) < np.linalg.norm(stock - exact) / 2
    assert_allclose(-after(BARE, 0 * g, g), exact, atol=1e-9)


@pytest.mark.parametrize("shape", [(9, 4), (6, 6)])
def test_a_transposed_or_shuffled_matrix_gets_the_same_values(shape):
    p, *grads = normal(3, *shape)
    order = np.random.default_rng(0).permutation(shape[1])
    for rule, turned in ((Muon(), Muon(out_axes=1)), (Adafactor(), Adafactor())):
        plain = train(rule, p, grads)[0]
        assert_identical(train(turned, p.T, [g.T for g in grads])[0].T, plain)
        assert_identical(train(rule, p[:, order], [g[:, order] for g in grads])[0], plain[:, order])


def test_a_convolution_is_one_matrix_and_stacked_layers_are_several():
    p, g = normal(2, 3, 5, 2, 2)
    flat = train(Muon(), p.reshape(3, -1), [g.reshape(3, -1)])[0]
    assert_identical(train(Muon(), p, [g])[0], flat.reshape(p.shape))
    apart = [train(Muon(), one, [its])[0] for one, its in zip(p, g, strict=True)]
    assert_identical(train(Muon(batch_axes=0), p, [g])[0], np.stack(apart))


@pytest.mark.parametrize(
    ("settings", "shape"),
    [
        ({}, (3,)),
        ({}, ()),
        ({"batch_axes": (0, 1)}, (2, 3, 4)),
        ({"out_axes": 2}, (3, 4)),
        ({"out_axes": 0, "batch_axes": 0}, (2, 3, 4)),
    ],
)
def test_muon_names_a_tensor_that_is_no_matrix(settings, shape):
    with pytest.raises(ValueError, match=r"cannot update 'odd', of shape .*no matrix"):
        Muon(**settings).init({"odd": np.zeros(shape)})


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (Muon, "ns_coefficients", (1, 2)),
        (Muon, "ns_coefficients", [(1, 2), (3, 4), (5, 6)]),
        (Muon, "ns_coefficients", "quintic"),
        (Muon, "ns_steps", 100),
        (Adafactor, "beta2_decay", 0.8),
        (Adafactor, "d", 0),
    ],
)
def test_a_setting_out_of_range_is_named(kind, name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name}"):
        kind(**{name: value})


@pytest.mark.parametrize("rule", [Muon(), Adafactor()], ids=repr)
def test_a_complex_tensor_is_refused(rule):
    with pytest.raises(TypeError, match="'z' cannot be complex64"):
        rule.init({"z": np.zeros((2, 2), np.complex64)})


def test_adafactors_state_is_factored():
    slots = Adafactor().init({"w": np.zeros((2, 30, 40)), "b": np.zeros(40)}).slots
    shapes = {(slot, k): x.shape for slot in slots for k, x in slots[slot].items() if x is not None}
    assert shapes == {
        ("row_var", "w"): (2, 30),
        ("col_var", "w"): (2, 40),
        ("variance", "b"): (40,),
    }


@pytest.mark.parametrize("like", Adafactor.dialects)
def test_adafactor_leaves_rows_and_columns_without_a_gradient_alone(like):
    p, g = normal(2, 4, 5)
    g[0], g[:, 0] = 0, 0
    new = train(Adafactor(like=like, min_dim_size_to_factor=0), p, [g, 0 * g])[0]
    assert_identical(new == p, g == 0)


def test_muon_with_adamw_in_one_line():
    params = {"embed": normal(5, 4), "hidden": normal(4, 6), "bias": normal(4)}
    grads = {name: normal(*x.shape, seed=1) for name, x in params.items()}
    new = train(Partition.muon(["embed"]), params, [grads])[0]
    for name, x in params.items():
        own = Muon(adjust_lr_fn="match_rms_adamw") if name == "hidden" else AdamW()
        assert_identical(new[name], train(own, x, [grads[name]])[0])
