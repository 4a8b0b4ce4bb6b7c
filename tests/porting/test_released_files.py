"""The second release's snapshots go on to the values that it reached, and its traces compare."""

import json
import pickle

import pytest
import torch

import lion_torch
from lion_core import SGD, Adam, Part, Partition, Snapshot
from tests.support.command import main
from tests.support.identical import assert_identical
from tests.support.second_release import AFTER, BEFORE, FOLDER, values

from .released import NAMES, TRACED, go_on, results, start


@pytest.mark.parametrize("name", NAMES)
def test_a_snapshot_goes_on_as_its_run_did(name):
    snap, (_, params) = Snapshot.load(FOLDER / "porting" / f"{name}.safetensors"), start(name)
    optimizer = lion_torch.from_rule(snap.recipe, params.items())
    lion_torch.restore(snap, optimizer, params, weights=True)
    assert_identical(go_on(optimizer, params, AFTER), values("porting")[name])


@pytest.mark.filterwarnings("error")
def test_a_scheduled_partitions_factors_become_lrs():
    """The file is of this model, rule and scheduler, after three steps."""
    snap = Snapshot.load(FOLDER / "porting" / "partition-scheduled.safetensors")
    assert {type(x.rule): x.rule.lr for x in snap.recipe.parts} == {SGD: 0.02, Adam: 0.003}
    model = torch.nn.Sequential(torch.nn.Linear(3, 2))
    rule = Partition([Part(SGD(0.02), min_rank=2), Adam(0.003)])
    optimizer = lion_torch.from_rule(rule, model.named_parameters())
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
    lion_torch.restore(snap, optimizer, model, scheduler, weights=True)
    assert scheduler.get_last_lr() == pytest.approx([0.02 * 0.9455033, 0.003 * 0.9455033])


@pytest.mark.parametrize("name", TRACED)
def test_a_trace_compares_with_a_new_one_of_its_run(name, tmp_path, capsys):
    optimizer, params = start(name)
    if name == "bfloat16":
        optimizer.param_groups[0]["rounding"] = "nearest"
    with lion_torch.record(optimizer, tmp_path, params):
        go_on(optimizer, params, BEFORE)
    assert main(["diff", "--json", str(FOLDER / "porting" / f"{name}-trace"), str(tmp_path)]) == 0
    assert json.loads(capsys.readouterr().out)["verdict"] == "identical"


def test_pickled_results_open_whole(tmp_path):
    old, new = pickle.loads((FOLDER / "porting" / "results.pkl").read_bytes()), results()
    for name, (snap, *_) in {"old": old, "new": new}.items():
        snap.save(tmp_path / name)
    assert (tmp_path / "old").read_bytes() == (tmp_path / "new").read_bytes()
    assert [(type(x), x.rule) for x in old] == [(type(x), x.rule) for x in new]
