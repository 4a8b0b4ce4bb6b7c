"""Totals over the model and shared slots, in every mode and across groups."""

import copy

import pytest
import torch

import lion_torch
from tests.support.over_model import PARTS, POOLED, Pooled, PooledRows

from .support import MODES, SHAPES, Twin, arrays, frozen, through_a_file

MIXED = dict(zip(SHAPES, ["bfloat16", "float64", "float32", "float16"], strict=True))
BLOCKS = {"weight": (40, 13), "bias": (300,), "small": (3,)}
CASES = {
    "clipped": (POOLED,),
    "rows": (PooledRows(),),
    "parts": (PARTS,),
    "mixed": (POOLED, MIXED),
    "complex": (POOLED, "complex64"),
    "int8": (POOLED.replace(slot_dtype="int8"), "bfloat16", BLOCKS),
    "chunks": (POOLED, "float32", {"weight": (701, 953), "bias": (3,)}),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_values(case, mode):
    Twin(*case, **mode).run(3)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_the_further_sums_of_a_vast_model(mode, monkeypatch):
    monkeypatch.setattr("lion_engines.torch.totals.VAST", 0)
    Twin(POOLED, MIXED, **mode).run(3)


def test_tensors_that_come_and_go_and_lie_in_any_order():
    twin = Twin(POOLED)
    twin.run()
    twin.params["weight"].data = twin.params["weight"].data.T.contiguous().T
    twin.feed(arrays(7) | {"bias": None})
    twin.optimizer.step()
    twin.check()


def stepped(optimizer, seed, without=()):
    random = torch.Generator().manual_seed(seed)
    for at, param in enumerate(x for group in optimizer.param_groups for x in group["params"]):
        grad = torch.randn(param.shape, generator=random)
        param.grad = None if at in without else grad
    optimizer.step()


def tensors():
    return [torch.linspace(-1, 2, n) for n in (5, 6, 7)]


def test_groups_measure_together_even_if_one_has_no_gradient():
    one = lion_torch.from_rule(Pooled(), together := tensors())
    several = lion_torch.from_rule(Pooled(), [{"params": [x]} for x in tensors()])
    for seed, without in enumerate([(), (1,), ()]):
        stepped(one, seed, without)
        stepped(several, seed, without)
    apart = [group["params"][0] for group in several.param_groups]
    torch.testing.assert_close(together, apart, rtol=0, atol=0)
    assert {x["reach"] for x in several.param_groups} == {one.param_groups[0]["reach"]} != {0.5}


def test_a_new_group_takes_over_only_what_was_measured_of_the_model():
    optimizer = lion_torch.from_rule(Pooled(), tensors())
    stepped(optimizer, 0)
    optimizer.add_param_group({"params": tensors()})
    old, new = optimizer.param_groups
    assert (new["reach"], new["elapsed"]) == (old["reach"], 0)
    assert old["reach"] != 0.5
    assert lion_torch.from_rule(Pooled(), [old]).param_groups[0]["reach"] == 0.5


def test_a_saved_or_copied_run_goes_on_exactly():
    optimizer = lion_torch.from_rule(Pooled(), params := tensors())
    stepped(optimizer, 0)
    loaded = lion_torch.from_rule(Pooled(), [x.clone() for x in params])
    loaded.load_state_dict(through_a_file(optimizer.state_dict()))
    runs = optimizer, loaded, copy.deepcopy(optimizer)
    for each in runs:
        stepped(each, 1)
    assert frozen(runs[0]) == frozen(runs[1]) == frozen(runs[2])


def test_a_shared_slot_cannot_take_a_key_of_the_group():
    class Counting(Pooled):
        slots = {**Pooled.slots, "updates": Pooled.slots["reach"]}

    with pytest.raises(TypeError, match="has a shared slot 'updates'"):
        lion_torch.from_rule(Counting(), tensors())
