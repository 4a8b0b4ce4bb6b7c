"""What the second release saved opens, and goes on to the values that it reached."""

import copy
import gc
from inspect import unwrap

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import set_state_dict

import lion_torch
from lion_conformance import convert
from tests.support.identical import assert_identical
from tests.support.second_release import AFTER, BEFORE, FOLDER, values

from .released import (
    DISTRIBUTED,
    MUON,
    PICKLED,
    SCHEDULERS,
    TORCH_RUNS,
    distributed_state,
    go_on,
    network,
    start,
)
from .support import through_a_file

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is", "ignore:Detected call of", "error:torch.optim"
)
FILES, VALUES = FOLDER / "torch", values("torch")
SCHEDULED = [f"partition-{name}" for name in SCHEDULERS]


@pytest.fixture(scope="module", autouse=True)
def small_heap():
    """Loading a Partition of that release looks for its schedulers among all objects."""
    gc.freeze()
    yield
    gc.unfreeze()


def fresh(name):
    """A drop-in's plain state does not say how it was rounded."""
    is_plain = name.startswith("drop-in") and name not in ("drop-in-carry", "drop-in-settings")
    return start(name, **{"rounding": "nearest"} if is_plain and "int8" not in name else {})


def saved(name):
    return torch.load(FILES / f"{name}.pt", weights_only=True)


def load(run, states, order=("model", "optimizer", "scheduler")):
    parts = dict(zip(("model", "optimizer", "scheduler"), run, strict=True))
    for key in (key for key in order if key in states):
        parts[key].load_state_dict(states[key])
    return run


def states_of(run):
    parts = zip(("model", "optimizer", "scheduler"), run, strict=True)
    return through_a_file({key: x.state_dict() for key, x in parts if x})


def load_distributed(name, run, folder):
    state = distributed_state(name, *run)
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(*run[:2], model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return load(run, state, ["scheduler"])


@pytest.mark.parametrize("name", TORCH_RUNS)
def test_a_state_dict_goes_on_and_so_does_the_next_one(name):
    run = load(fresh(name), saved(name))
    go_on(*run, AFTER[:1])
    assert_identical(go_on(*load(fresh(name), states_of(run)), AFTER[1:]), VALUES[name])


@pytest.mark.parametrize("name", PICKLED)
def test_a_pickle_goes_on(name):
    run = torch.load(FILES / f"{name}.pkl", weights_only=False)
    assert all(x.dtype != torch.int8 for state in run[1].state.values() for x in state.values())
    run = run if run[2] else copy.deepcopy(run)
    assert_identical(go_on(*run, AFTER), VALUES[name])


@pytest.mark.parametrize("name", DISTRIBUTED)
def test_a_distributed_checkpoint_goes_on_and_so_does_the_next_one(name, tmp_path):
    run = load_distributed(name, fresh(name), FILES / name)
    go_on(*run, AFTER[:1])
    dcp.save(distributed_state(name, *run), checkpoint_id=tmp_path)
    assert_identical(go_on(*load_distributed(name, fresh(name), tmp_path), AFTER[1:]), VALUES[name])


@pytest.mark.parametrize("how", ["state_dict", "distributed"])
@pytest.mark.parametrize("name", ["int8", "drop-in-int8"])
def test_codes_reach_an_optimizer_without_the_setting(name, how):
    model = network("float32")
    kind = lion_torch.optim.AdamW if name == "int8" else lion_torch.optim.SGD
    run = model, kind(model.named_parameters(), **{} if name == "int8" else {"momentum": 0.5}), None
    load(run, saved(name)) if how == "state_dict" else load_distributed(name, run, FILES / name)
    assert_identical(go_on(*run, AFTER), VALUES[name])


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", SCHEDULED)
def test_a_scheduler_may_load_first_or_step_first(name):
    run = load(fresh(name), saved(name), ["scheduler", "optimizer", "model"])
    assert_identical(go_on(*run, AFTER), VALUES[name])
    _, optimizer, scheduler = load(fresh(name), saved(name))
    scheduler.step()
    muon, adamw = (group["lr"] for group in optimizer.param_groups)
    assert 0 < muon <= 0.04
    assert adamw == pytest.approx(muon * 0.003 / 0.02)


def test_a_scheduler_may_be_made_after_the_load():
    model, states = network("float32"), saved("partition-homemade")
    optimizer = lion_torch.from_rule(MUON, model.named_parameters())
    load((model, optimizer, None), states, ["model", "optimizer"])
    methods = {name: unwrap(x) for name, x in vars(SCHEDULERS["homemade"]).items() if callable(x)}
    scheduler = type("NeverSeen", (), methods)(optimizer)
    scheduler.load_state_dict(states["scheduler"])
    assert_identical(go_on(model, optimizer, scheduler, AFTER), VALUES["partition-homemade"])


def test_a_loaded_factor_becomes_real_lrs_and_a_new_scheduler_takes_those():
    _, optimizer, scheduler = load(fresh("partition-lambda"), saved("partition-lambda"))
    expected = pytest.approx([0.02 * 3 / 7, 0.003 * 3 / 7])
    assert [group["lr"] for group in optimizer.param_groups] == expected
    assert scheduler.get_last_lr() == expected
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.25, total_steps=9)
    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([0.01, 0.01])


def test_a_run_has_its_own_lrs_in_a_recipe(tmp_path):
    name = "partition-cosine"
    model, optimizer, scheduler = run = load(fresh(name), saved(name))
    torch.save(states_of(run), tmp_path / "again.pt")
    snaps = [convert(path, clip=None) for path in (FILES / f"{name}.pt", tmp_path / "again.pt")]
    for snap in [*snaps, lion_torch.snapshot(optimizer, model, scheduler)]:
        assert sorted(part.rule.lr for part in snap.recipe.parts) == pytest.approx([0.003, 0.02])
        twin = network("float32")
        other = lion_torch.from_rule(snap.recipe, twin.named_parameters())
        lion_torch.restore(snap, other, twin, weights=True)
        assert go_on(twin, other, None, AFTER) == pytest.approx(VALUES[name], abs=1e-6)


@pytest.mark.parametrize("name", ["partition", "int8", "drop-in-settings"])
def test_the_same_calls_give_the_same_values_from_the_start(name):
    assert_identical(go_on(*start(name), [*BEFORE, *AFTER]), VALUES[name])
