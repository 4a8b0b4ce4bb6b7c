"""What Muon and Adafactor promise beyond their formulas, in the reference."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from lion_core import Adafactor, AdamW, Muon, Partition
from lion_core._ir.ops import Ops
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


@pytest.mark.parametrize("shape", [(96, 160), (24, 20000)])
def test_float32_precision_stays_within_a_thousandth(shape):
    g = normal(*shape)
    exact = newton_schulz(np.float64(g))
    ours = -after(BARE.replace(precision="float32"), 0 * g, g, dtype=np.float32)
    assert np.linalg.norm(ours - exact) < 1e-3 * np.linalg.norm(exact)


def hard_matrices():
    """Rows or columns that are parallel, or whose elements all round up."""
    spike, long = normal(40, 50) * 1e-3, np.full((2, 70000), 1 / 3, np.float32)
    spike[:, 0] = 1
    halves = np.full((3, 9000), 0.51 / 4000, np.float32)
    halves[:, 0] = 1
    return [np.ones((33, 47), np.float32), spike, spike.T, long, halves, normal(130, 129)]


@pytest.mark.parametrize("g", hard_matrices(), ids=lambda g: str(g.shape))
def test_a_short_product_is_exact_in_any_order(g, monkeypatch):
    """Its operands are whole bfloat16 numbers, and no partial sum can pass 2**24."""
    seen, usual = [], Ops.short_product
    monkeypatch.setattr(Ops, "short_product", lambda *x: seen.append(x[1:3]) or usual(*x))
    after(BARE, 0 * g, g, dtype=np.float32)
    assert len(seen) == 15
    for x, y in seen:
        assert all((own == through_bfloat16(own).round()).all() for own in (x, y))
        assert (np.abs(np.float64(x)) @ np.abs(np.float64(y))).max() <= 2**24


@pytest.mark.parametrize(
    ("precision", "shape"),
    [("bfloat16", (1030, 1025)), ("float32", (5, 9000))],
    ids=["halves", "digits"],
)
def test_an_accelerators_way_to_a_product_gives_the_same_values(precision, shape, monkeypatch):
    rule, g = BARE.replace(ns_steps=1, precision=precision), np.abs(normal(*shape))
    monkeypatch.setattr(Ops, "multiplies_float64", False)
    found = after(rule, 0 * g, g, dtype=np.float32)
    monkeypatch.undo()
    monkeypatch.setattr("lion_core._ir.ops._LEAST_HALVED", np.inf)
    assert_identical(found, after(rule, 0 * g, g, dtype=np.float32))


@pytest.mark.parametrize(("split", "cuts"), [(2, [6]), ((8, 2, 2), [8, 10]), ((4, 1, 1), [8, 10])])
def test_fused_matrices_step_as_they_would_apart(split, cuts):
    p, g = normal(2, 12, 5)
    g[6:] *= 0.01
    apart = [
        train(Muon(), *x)[0]
        for x in zip(np.split(p, cuts), np.split(g[None], cuts, 1), strict=True)
    ]
    assert_identical(train(Muon(split=split), p, [g])[0], np.concatenate(apart))
    assert_identical(train(Muon(split=split, out_axes=1), p.T, [g.T])[0].T, np.concatenate(apart))
    with pytest.raises(
        ValueError, match=r"'qkv', of shape \(7, 5\): its 7 outputs cannot be split"
    ):
        Muon(split=split).init({"qkv": p[:7]})


def test_stacked_experts_beside_a_matrix_and_a_convolution():
    params = {"experts": normal(4, 16, 24), "matrix": normal(16, 24), "conv": normal(8, 6, 3)}
    grads = {name: normal(*x.shape, seed=1) for name, x in params.items()}

    def alone(p, g):
        return train(Muon(), p, [g])[0]

    expected = {name: alone(x, grads[name]) for name, x in params.items()}
    expected["experts"] = np.stack(list(map(alone, params["experts"], grads["experts"])))
    inferred, given = (
        train(Partition.muon(muon=x), params, [grads])[0] for x in (Muon(), Muon(batch_axes=0))
    )
    for name in params:
        assert_identical(inferred[name], expected[name])
    for name in ("experts", "matrix"):
        assert_identical(given[name], expected[name])


def test_a_partition_splits_the_matrices_that_it_names():
    params = {"gate_up": normal(8, 4), "down": normal(4, 4), "gate_up_bias": normal(8)}
    new = train(Partition.muon(muon=Muon(), split={"gate_up": 2}), params, [params])[0]
    for (name, x), rule in zip(params.items(), (Muon(split=2), Muon(), AdamW()), strict=True):
        assert_identical(new[name], train(rule, x, [x])[0])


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
        (Muon, "split", 0),
        (Muon, "split", 10**9),
        (Muon, "split", (2, 0)),
        (Muon, "precision", "float16"),
        (Muon, "normuon_beta", 1.0),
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
