"""8-bit slots in every execution mode, and to and from float32 state. `ranks` has the shards."""

import copy
import tracemalloc

import numpy as np
import pytest
import torch

import lion_core
import lion_torch
import lion_torch.optim
from lion_core._compile.codes import converted
from tests.support.identical import assert_identical
from tests.support.own_rules import OWN_RULES
from tests.support.rules import BUILT_IN

from .support import ADAMW, LAMB, MODES, Twin, arrays, through_a_file, to_numpy

#: Whole blocks, a long last one, one block, none, and whole ones again for a row to go on with.
SHAPES = {"weight": (4, 256), "bias": (811,), "single": (3, 100), "small": (255,), "last": (256,)}
ADAMW8 = ADAMW.replace(slot_dtype="int8")


def coded(rule):
    return rule.replace(slot_dtype="int8")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("rule", "dtype"),
    [(ADAMW8, "float32"), (lion_core.Adagrad(initial_accumulator_value=0.1), "bfloat16")],
)
def test_identical(rule, dtype, mode):
    Twin(coded(rule), dtype, SHAPES, **MODES[mode]).run(3)


@pytest.mark.parametrize("mode", ["foreach", "fused"])
def test_a_rule_that_works_along_axes(mode):
    Twin(coded(lion_core.Muon()), shapes={"weight": (19, 31)}, **MODES[mode]).run(2)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["foreach", "fused"])
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
@pytest.mark.parametrize(
    "rule",
    [
        *(kind() for kind in BUILT_IN.values()),
        LAMB.replace(no_decay=None),
        lion_core.Adafactor(momentum=0.9),
        lion_core.SGD(momentum=0.9),
        *OWN_RULES,
    ],
    ids=lambda rule: rule._name,
)
def test_every_rule(rule, dtype, mode):
    Twin(coded(rule), dtype, {"weight": (19, 31), "small": (3, 5)}, **MODES[mode]).run(3)


@pytest.mark.parametrize("mode", ["per-tensor", "fused"])
def test_chunks_threads_and_edges(mode, monkeypatch):
    """The last chunk would be shorter than a block. Underflow makes the kernel take blocks back."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    shapes = {"weight": (2**18 + 77,)}
    twin = Twin(ADAMW8, shapes=shapes, **MODES[mode])
    for step in range(2):
        grads = arrays(step, shapes=shapes)
        grads["weight"][[300, 700, 2**16, -1]] = 1e-20, np.inf, 1e-39, 1e-30
        grads["weight"][1024:1536] *= 1e-36
        grads["weight"][5000] = np.nan if step else -0.0
        twin.feed(grads)
        twin.optimizer.step()
    twin.check()


@pytest.mark.parametrize("mode", ["foreach", "fused"])
def test_blocks_follow_the_indices_and_not_the_memory(mode):
    twin = Twin(ADAMW8, shapes={"weight": (8, 9, 3, 3)}, **MODES[mode])
    param = twin.params["weight"]
    param.data = param.data.to(memory_format=torch.channels_last)
    twin.run(3)
    assert not param.is_contiguous()


def test_a_sparse_gradient_is_its_dense_equal():
    twin = Twin(coded(lion_core.Adagrad()), "bfloat16", {"table": (40, 20)})
    for step in range(3):
        grads = arrays(step, "bfloat16", twin.shapes)
        grads["table"][step + 2 :] = 0
        twin.feed(grads)
        twin.params["table"].grad = twin.params["table"].grad.to_sparse(1)
        twin.optimizer.step()
    twin.check()


def test_a_saved_run_goes_on():
    twin = Twin(ADAMW8, shapes=SHAPES)
    twin.run(2)
    saved = through_a_file(twin.optimizer.state_dict())
    assert saved["state"][0]["exp_avg"].dtype == torch.bfloat16
    assert twin.optimizer.state[twin.params["weight"]]["exp_avg"].untyped_storage().nbytes() == 1024
    twin.optimizer = lion_torch.AdamW(twin.params.items())
    twin.optimizer.load_state_dict(saved)
    twin.run(2)


@pytest.mark.parametrize(("old", "new"), [("int8", "float32"), ("float32", "int8")])
def test_a_groups_slot_dtype_can_change(old, new):
    twin = Twin(ADAMW.replace(slot_dtype=old), shapes={"weight": (4, 200)})
    twin.run(2)
    twin.optimizer.param_groups[0]["slot_dtype"] = new
    twin.rule = ADAMW.replace(slot_dtype=new)
    for slot in twin.state.slots.values():
        slot["weight"] = converted(slot["weight"], new)
    twin.run(2)


@pytest.mark.parametrize("kind", [lion_torch.AdamW, lion_torch.optim.AdamW])
def test_stock_state_is_encoded_as_it_loads(kind):
    param = torch.nn.Parameter(torch.ones(600))
    stock, ours = torch.optim.AdamW([param]), kind([param], slot_dtype=torch.int8)
    param.grad = torch.linspace(-1, 2, 600)
    stock.step()
    ours.load_state_dict(stock.state_dict())
    for name in ("exp_avg", "exp_avg_sq"):
        expected = converted(to_numpy(stock.state[param][name]), "int8")
        assert_identical(to_numpy(ours.state[param][name]), expected)


@pytest.mark.parametrize(
    ("name", "settings"),
    [("AdamW", {}), ("SGD", {"momentum": 0.9}), ("Adagrad", {"initial_accumulator_value": 0.1})],
)
def test_the_drop_in_takes_it_and_resumes(name, settings):
    rule = getattr(lion_core, name)(0.01, **settings, like="torch", slot_dtype="int8")
    twin, saved = Twin(rule, shapes=SHAPES), None
    for _ in range(2):
        kind = getattr(lion_torch.optim, name)
        twin.optimizer = kind(twin.params.values(), 0.01, **settings, slot_dtype="int8")
        if saved:
            twin.optimizer.load_state_dict(saved)
        twin.run(2)
        saved = through_a_file(twin.optimizer.state_dict())


def test_codes_cannot_be_a_carry_or_a_small_tensors_slot():
    for name, dtype, size in (("carry", "bfloat16", 300), ("exp_avg", "float32", 255)):
        twin = Twin(lion_core.Lion(), dtype, {"weight": (size,)}, foreach=True)
        twin.run()
        saved = copy.deepcopy(twin.optimizer.state_dict())
        saved["state"][0][name] = torch.zeros(size, dtype=torch.int8)
        with pytest.raises(TypeError, match=f"slot '{name}' of 'weight' has dtype torch.int8"):
            twin.optimizer.load_state_dict(saved)


def test_a_fused_step_makes_no_temporary():
    param = torch.nn.Parameter(torch.ones(2**20))
    param.grad = torch.ones_like(param)
    optimizer = lion_torch.from_rule(ADAMW8, [param], fused=True)
    optimizer.step()
    tracemalloc.start()
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
        in_numpy = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert in_numpy + sum(max(x.cpu_memory_usage, 0) for x in profile.events()) < 2**18
