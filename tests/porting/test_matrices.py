"""Muon and Adafactor, where a port lays its tensors out in another way."""

import runpy
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import lion_jax
import lion_torch
from lion_conformance import convert
from lion_core import Adafactor, Muon
from tests.support.identical import assert_identical

pytestmark = pytest.mark.filterwarnings("error:the restored run")


def stepped(make, shape):
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.randn(shape))
    weight.grad, optimizer = torch.randn(shape), make([weight])
    optimizer.step()
    return lion_torch.snapshot(optimizer, {"w": weight}), optimizer.state[weight]


def in_jax(snap, rule, arrange):
    params = {"w": jnp.asarray(arrange(snap.weights["w"]))}
    state = lion_jax.from_rule(rule).init(params)
    return lion_jax.restore(snap, state, params, rule, mapping={"w": ("w", arrange)})[0]


@pytest.mark.sampled
@pytest.mark.parametrize(
    "make", [lion_torch.Adafactor, torch.optim.Adafactor], ids=["ours", "stock"]
)
@pytest.mark.parametrize("shape", [(3, 5), (4, 4), (1, 4)], ids=str)
def test_rows_and_columns_swap_where_a_port_transposes(make, shape):
    snap, old = stepped(make, shape)
    for arrange, order in ((np.transpose, -1), (np.array, 1)):
        slots = in_jax(snap, snap.rule, arrange).slots
        for new, source in zip(
            ("row_var", "col_var"), ("row_var", "col_var")[::order], strict=True
        ):
            assert_identical(np.asarray(slots[new]["w"]), old[source].numpy().reshape(-1))


def test_factors_that_a_layout_cannot_hold_are_refused():
    snap, _ = stepped(lion_torch.Adafactor, (5, 4, 3, 2))
    with pytest.raises(ValueError, match=r"'row_var' of 'w'.* would vary along other axes"):
        in_jax(snap, Adafactor(), lambda x: x.transpose(2, 3, 1, 0))
    with pytest.raises(ValueError, match="'w' needs the slot 'variance', which 'w' lacks"):
        in_jax(snap, Adafactor(), np.ravel)


def test_torchs_adafactor_state_loads_into_ours():
    weight = torch.nn.Parameter(torch.ones(3, 5))
    stock, ours = torch.optim.Adafactor([weight], eps=(1e-5, 0.1)), lion_torch.Adafactor([weight])
    weight.grad = torch.arange(15.0).view(3, 5)
    stock.step()
    ours.load_state_dict(stock.state_dict())
    assert (ours.param_groups[0]["eps1"], ours.param_groups[0]["eps2"]) == (1e-5, 0.1)
    assert torch.equal(ours.state[weight]["col_var"], stock.state[weight]["col_var"][0])


@pytest.mark.parametrize(
    ("arrange", "axes", "sees"),
    [(np.array, 0, "4 and 6"), (lambda x: x.T.reshape(4, 3, 2), (1, 2), "2 and 12")],
    ids=["not transposed", "split into heads"],
)
def test_muon_says_when_it_would_see_another_matrix(arrange, axes, sees):
    snap, _ = stepped(torch.optim.Muon, (6, 4))
    with pytest.warns(UserWarning, match=f"saw 6 outputs and 4 inputs, and will see {sees}"):
        in_jax(snap, snap.rule, arrange)
    in_jax(snap, Muon(like="torch", out_axes=axes), arrange)


@pytest.mark.slow
def test_the_example_learns_and_ends_alike_in_both_frameworks(capsys):
    runpy.run_path(
        str(Path(__file__).parents[2] / "examples/muon_transformer.py"), None, "__main__"
    )
    lines = capsys.readouterr().out.splitlines()
    start, move, stayed, moved = (float(line.split()[-1]) for line in lines)
    assert stayed < move / 2 < start / 4
    assert moved == pytest.approx(stayed, rel=1e-2)


@pytest.mark.parametrize("module", [torch.optim, lion_torch.optim], ids=["stock", "drop-in"])
@pytest.mark.parametrize(("dtype", "eps1"), [(torch.bfloat16, 2**-7), (torch.float32, None)])
def test_torchs_adafactor_keeps_the_eps1_of_its_weights_dtype(module, dtype, eps1, tmp_path):
    model = torch.nn.Linear(4, 3, dtype=dtype)
    optimizer = module.Adafactor(model.parameters())
    model(torch.ones(2, 4, dtype=dtype)).sum().backward()
    optimizer.step()
    assert lion_torch.snapshot(optimizer, model).rule.eps1 == eps1
    torch.save({"model": model.state_dict(), "opt": optimizer.state_dict()}, tmp_path / "run.pt")
    assert convert(tmp_path / "run.pt").rule.eps1 == eps1
