"""8-bit slots in snapshots, converted checkpoints and traces."""

import copy

import jax
import keras
import numpy as np
import pytest
import torch

import lion_jax
import lion_tf
import lion_torch
from lion_conformance import convert
from lion_core import SGD, AdamW, Snapshot
from lion_core._compile.codes import converted
from tests.support.command import main
from tests.support.identical import assert_identical

pytestmark = pytest.mark.filterwarnings("error:the restored run")

RULE = AdamW(0.01, slot_dtype="int8")
SHAPES = {"weight": (31, 27), "bias": (31,)}


def tensors(seed):
    random = np.random.default_rng(seed)
    return {name: random.normal(size=shape).astype(np.float32) for name, shape in SHAPES.items()}


def in_torch(rule=RULE):
    model = torch.nn.ParameterDict({name: torch.tensor(x) for name, x in tensors(0).items()})
    return lion_torch.from_rule(rule, model.named_parameters()), model


def trained(optimizer, model, seeds=(1, 2, 3)):
    for seed in seeds:
        for name, grad in tensors(seed).items():
            model[name].grad = torch.tensor(grad)
        optimizer.step()
    return optimizer, model


def slots(snap, name="weight"):
    return [snap._slot(slot)[name] for slot in snap._tensors[name].slots]


def assert_same_slots(found, expected):
    for a, b in zip(found, expected, strict=True):
        assert_identical(a, b)


@pytest.mark.parametrize("rule", [RULE, SGD(0.1, 0.9, like="keras", slot_dtype="int8")], ids=str)
def test_the_bytes_travel_through_every_framework(rule, tmp_path):
    """The drop-ins keep SGD's buffer negated, unless it is in codes."""
    optimizer, model = trained(*in_torch(rule))
    lion_torch.snapshot(optimizer, model).save(tmp_path / "run")
    first = snap = Snapshot.load(tmp_path / "run")
    assert {x.dtype.name for x in slots(snap)} == {"int8"}
    assert {x.dtype.name for x in slots(snap, "bias")} == {"float32"}

    params = dict(snap.weights)
    state, _ = lion_jax.restore(snap, lion_jax.from_rule(rule).init(params), params, rule)
    snap = lion_jax.snapshot(state, params, rule)
    variables = {name: keras.Variable(x, name=name) for name, x in params.items()}
    drop_in = lion_tf.optimizers.SGD(0.1, 0.9, slot_dtype="int8")
    other = drop_in if isinstance(rule, SGD) else lion_tf.from_rule(rule)
    lion_tf.restore(snap, other, variables)
    snap = lion_tf.snapshot(other, variables)
    assert_same_slots(slots(snap), slots(first))

    twin = copy.deepcopy(model)
    resumed = lion_torch.from_rule(rule, twin.named_parameters())
    lion_torch.restore(snap, resumed, twin)
    assert torch.equal(
        *(trained(*x, [4, 5])[1]["weight"] for x in [(optimizer, model), (resumed, twin)])
    )


def test_a_transposed_port_is_encoded_again_and_says_so():
    snap = lion_torch.snapshot(*trained(*in_torch()))
    params = {name: x.T for name, x in snap.weights.items()}
    with pytest.warns(UserWarning, match="slot 'exp_avg' is rounded to int8, for 'weight'"):
        state, _ = lion_jax.restore(snap, lion_jax.from_rule(RULE).init(params), params, RULE)
    for slot, codes in zip(RULE.slots, slots(snap), strict=True):
        before = converted(codes, "float32").T
        after = converted(np.asarray(state.slots[slot]["weight"]), "float32")
        assert 0 < np.linalg.norm(after - before) < 0.03 * np.linalg.norm(before)


def test_restoring_converts_to_float32_exactly_and_back():
    optimizer, model = trained(*in_torch())
    snap, stock = lion_torch.snapshot(optimizer, model), torch.optim.AdamW(model.parameters(), 0.01)
    lion_torch.restore(snap, stock, model)
    wide = lion_torch.snapshot(stock, model)
    assert_same_slots(slots(wide), [converted(x, "float32") for x in slots(snap)])
    with pytest.warns(UserWarning, match="is rounded to int8"):
        lion_torch.restore(wide, optimizer, model)
    again = slots(lion_torch.snapshot(optimizer, model))
    assert_same_slots([converted(x, "float32") for x in again], slots(wide))


@pytest.mark.filterwarnings("error")
def test_a_float32_snapshot_is_saved_in_8_bits(tmp_path):
    snap = lion_torch.snapshot(*trained(*in_torch(AdamW())))
    snap.save(tmp_path / "run", slot_dtype="int8")
    small = Snapshot.load(tmp_path / "run")
    assert_same_slots(slots(small), [converted(x, "int8") for x in slots(snap)])
    assert_same_slots(slots(small, "bias"), slots(snap, "bias"))


def test_a_file_with_codes_for_a_small_tensor_is_refused(tmp_path):
    snap = lion_torch.snapshot(*in_torch())
    arrays = {**snap._arrays, "slots/exp_avg/bias": np.zeros(31, np.int8)}
    Snapshot(snap._header, arrays).save(tmp_path / "run")
    with pytest.raises(ValueError, match="slot 'exp_avg' of 'bias' has dtype int8"):
        Snapshot.load(tmp_path / "run")


def test_a_torch_checkpoint_converts(tmp_path):
    optimizer, model = trained(*in_torch())
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "pt")
    snaps = convert(tmp_path / "pt", clip=None), lion_torch.snapshot(optimizer, model)
    assert {x.dtype.name for x in slots(snaps[0])} == {"int8"}
    assert_same_slots(*([converted(x, "float32") for x in slots(snap)] for snap in snaps))


@pytest.mark.slow
def test_an_orbax_checkpoint_converts(tmp_path):
    import orbax.checkpoint as ocp

    params, tx = jax.device_put(tensors(0)), lion_jax.from_rule(RULE)
    _, state = tx.update(tensors(1), tx.init(params), params)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", {"params": params, "opt_state": state})
    found = convert(tmp_path / "run", rule=RULE)
    assert_same_slots(slots(found), slots(lion_jax.snapshot(state, params, RULE)))


def test_diff_follows_8_bit_runs(tmp_path, capsys):
    for name, rule in {"a": RULE, "b": RULE, "c": RULE.replace(betas=(0.5, 0.999))}.items():
        optimizer, model = in_torch(rule)
        with lion_torch.record(optimizer, tmp_path / name, model):
            trained(optimizer, model, range(1, 5))
    assert main(["diff", str(tmp_path / "a"), str(tmp_path / "b")]) == 0
    capsys.readouterr()
    assert main(["diff", str(tmp_path / "a"), str(tmp_path / "c")]) == 1
    assert "beta" in capsys.readouterr().out.splitlines()[0]
