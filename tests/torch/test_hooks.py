"""What we use of torch's private side may go, and what we patch comes off again."""

import pickle
import re
import sys

import pytest
import torch

import lion_core
import lion_torch
from lion_engines.torch import private

from .support import LAMB, MODES, Twin


def remove(monkeypatch, name):
    """An attribute of torch's built-in tensor type cannot be deleted, only hidden."""

    def missing(tensor):
        raise AttributeError(name)

    monkeypatch.setattr(torch.Tensor, name, property(missing))


def test_this_torch_has_the_hooks():
    x = torch.ones(2)
    assert private.guard_for([x])(x)
    assert private.openmp_parallel() or sys.platform != "linux"
    assert not private.is_observed(lion_torch.Lion([x]))
    assert private.version(x) == private.version(x)


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_without_guards_every_step_is_checked(mode, monkeypatch):
    twin = Twin(LAMB, **mode)
    monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")
    twin.run(2)
    twin.params["weight"].data = twin.params["weight"].data.T.contiguous().T
    twin.run()


def test_without_versions_an_edited_count_is_seen(monkeypatch):
    twin = Twin(lion_core.AdamW(), fused=True, capturable=True)
    remove(monkeypatch, "_version")
    twin.run(2)
    twin.state = twin.rule.init(twin.expected)
    for state in twin.optimizer.state.values():
        for tensor in state.values():
            tensor.zero_()
    twin.run(2)


def test_without_the_test_for_autograds_zeros_they_never_reach_the_kernel(monkeypatch):
    remove(monkeypatch, "_is_zerotensor")
    twin = Twin(LAMB, fused=True)
    twin.run()
    twin.params["bias"].grad = torch._efficientzerotensor(37)
    with pytest.raises(ValueError, match="has no plain memory"):
        twin.optimizer.step()


def test_from_rule_is_where_old_pickles_look():
    assert pickle.loads(b"clion_torch._optimizers\nfrom_rule\n.") is lion_torch.from_rule


@pytest.mark.parametrize("rule", [lion_core.Lion(slot_dtype="int8"), lion_core.Partition.muon()])
def test_a_pickle_names_no_private_module(rule):
    twin = Twin(rule, shapes={"weight": (20, 20)})
    twin.run()
    saved = pickle.dumps((twin.params, twin.optimizer))
    assert not re.search(rb"lion_engines|lion_torch\._", saved)
    twin.params, twin.optimizer = pickle.loads(saved)
    twin.run()


@pytest.mark.parametrize("scheduled", [False, True])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_recordings_close_in_any_order(order, scheduled, tmp_path):
    twin = Twin(LAMB)
    if scheduled:
        torch.optim.lr_scheduler.StepLR(twin.optimizer, 100)
    before = vars(twin.optimizer).get("step")
    recordings = [lion_torch.record(twin.optimizer, tmp_path / str(at)) for at in range(2)]
    for at in order:
        twin.run()
        recordings[at].close()
    assert vars(twin.optimizer).get("step") is before
    twin.run()
    first, last = (len(list((tmp_path / str(at)).iterdir())) for at in order)
    assert last == first + 1


def test_closing_leaves_a_later_schedulers_wrapper(tmp_path):
    twin = Twin(LAMB)
    with lion_torch.record(twin.optimizer, tmp_path):
        scheduler = torch.optim.lr_scheduler.StepLR(twin.optimizer, 100)
        wrapper = twin.optimizer.step
    files = set(tmp_path.iterdir())
    twin.run()
    scheduler.step()
    assert twin.optimizer.step is wrapper
    assert set(tmp_path.iterdir()) == files
