"""A Partition's parts are ordinary groups, beside one optimizer for each part."""

import copy
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.optim import lr_scheduler, swa_utils

import lion_torch
from lion_conformance import convert
from lion_core import SGD, Adafactor, AdamW, Clip, Lion, Muon, Part, Partition

from .support import Twin, through_a_file

MATRICES, VECTORS = Muon(0.02), AdamW(0.003)
RULE = Partition([Part(MATRICES, min_rank=2), VECTORS])


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))


def one_for_each_part(model, rules=(MATRICES, VECTORS)):
    by_rank = ([x for x in model.parameters() if x.ndim == rank] for rank in (2, 1))
    return [lion_torch.from_rule(rule, own) for rule, own in zip(rules, by_rank, strict=True)]


def train(model, steppers, steps=range(3)):
    for step in steps:
        torch.manual_seed(step)
        for param in model.parameters():
            param.grad = torch.randn_like(param)
        for each in steppers:
            each.step(1.0) if isinstance(each, lr_scheduler.ReduceLROnPlateau) else each.step()
        model.zero_grad()
    return model


def assert_equal(a, b):
    torch.testing.assert_close(a.state_dict(), b.state_dict(), rtol=0, atol=0)


def test_each_group_has_its_parts_settings():
    matrices, vectors = lion_torch.from_rule(RULE, network().named_parameters()).param_groups
    assert matrices["param_names"] == ["0.weight", "1.weight"]
    assert (matrices["lr"], matrices["weight_decay"], matrices["momentum"]) == (0.02, 0.1, 0.95)
    assert (vectors["lr"], vectors["weight_decay"], vectors["betas"]) == (0.003, 0.01, (0.9, 0.999))
    assert "betas" not in matrices
    assert "momentum" not in vectors


@pytest.mark.parametrize("lr", [0.3, 0.0071])
def test_another_lr_gives_the_references_values_in_each_precision(lr):
    parts = [Part(SGD(0.07, 0.9), "weight", min_rank=2), Lion(0.0013)]
    rule = Partition(parts, lr=lr, clip=Clip(global_norm=1.0))
    dtypes = {"weight": "float32", "bias": "float64", "scalar": "float32", "empty": "float32"}
    Twin(rule, dtypes, foreach=True).run(3)


def test_a_clip_of_one_part_gives_the_references_values():
    rule = Partition([Part(SGD(0.1, clip=Clip(global_norm=0.5)), min_rank=2), Lion(0.01)])
    Twin(rule, foreach=True).run(2)


@pytest.mark.parametrize("how", ["given", "added", "edited"])
def test_a_groups_settings_hold(how):
    model, twin = network(), network()
    settings = {"lr": 1e-3, "weight_decay": 0.0, "momentum": 0.5, "betas": (0.5, 0.6)}
    group = {
        "params": model[1].parameters(),
        "tag": "head",
        **({} if how == "edited" else settings),
    }
    first = {"params": model[0].parameters()}
    optimizer = lion_torch.from_rule(RULE, [first] if how == "added" else [first, group])
    if how == "added":
        optimizer.add_param_group(group)
    for each in optimizer.param_groups[2:] if how == "edited" else ():
        each |= settings
    assert [each.get("tag") for each in optimizer.param_groups] == [None, None, "head", "head"]
    rules = Muon(1e-3, 0.0, 0.5), AdamW(1e-3, (0.5, 0.6), weight_decay=0.0)
    expected = [*one_for_each_part(twin[0]), *one_for_each_part(twin[1], rules)]
    assert_equal(train(model, [optimizer]), train(twin, expected))


def test_a_dict_of_one_part_becomes_the_group_and_one_of_several_can_be_used_again():
    model = network()
    groups = [{"params": [model[0].weight]}, {"params": model[1].parameters()}]
    assert lion_torch.from_rule(RULE, groups).param_groups[0] is groups[0]
    again = lion_torch.from_rule(RULE, groups)
    assert [len(group["params"]) for group in again.param_groups] == [1, 1, 1]


def test_a_twin_from_the_defaults_or_the_groups():
    optimizer = lion_torch.from_rule(RULE, (model := network()).parameters())
    expected = optimizer.state_dict()
    for params in (model.parameters(), [{"params": model.parameters(), **optimizer.defaults}]):
        assert type(optimizer)(params, **optimizer.defaults).state_dict() == expected
    assert lion_torch.from_rule(RULE, optimizer.param_groups).state_dict() == expected


def test_groups_may_be_reordered_or_put_straight_in():
    model, twin = network(), network()
    optimizer, expected = lion_torch.from_rule(RULE, model[0].parameters()), one_for_each_part(twin)
    optimizer.param_groups += [{"params": [model[1].weight]}, {"params": [model[1].bias]}]
    train(model, [optimizer], [0])
    optimizer.param_groups.reverse()
    assert_equal(train(model, [optimizer], [1, 2]), train(twin, expected))
    optimizer.param_groups.append({"params": list(network().parameters())})
    with pytest.raises(ValueError, match="several parts: use add_param_group"):
        optimizer.step()


def test_a_bad_group_adds_none():
    optimizer = lion_torch.from_rule(RULE, network().parameters())
    with pytest.raises(ValueError, match="betas"):
        optimizer.add_param_group({"params": network().parameters(), "betas": (2.0, 0.5)})
    assert len(optimizer.param_groups) == 2
    with pytest.raises(ValueError, match="'haed' matches none"):
        lion_torch.from_rule(Partition.muon(["haed"]), network().named_parameters())
    with pytest.raises(ValueError, match="no shape yet"):
        lion_torch.from_rule(RULE, torch.nn.LazyLinear(2).parameters())


SCHEDULERS = {
    "one cycle": lambda x: lr_scheduler.OneCycleLR(x, 1e-3, total_steps=9),
    "cyclic": lambda x: lr_scheduler.CyclicLR(x, 1e-4, 1e-3, step_size_up=2),
    "averaging": lambda x: swa_utils.SWALR(x, 1e-4, anneal_epochs=2),
    "plateau": lambda x: lr_scheduler.ReduceLROnPlateau(x, patience=0, min_lr=1e-3),
    "cosine": lambda x: lr_scheduler.CosineAnnealingLR(x, 5, 1e-4),
}


@pytest.mark.parametrize(
    ("name", "rules"),
    [*((name, (MATRICES, VECTORS)) for name in SCHEDULERS), ("one cycle", (Lion(), VECTORS))],
)
def test_a_scheduler_acts_as_on_one_optimizer_for_each_part(name, rules):
    model, twin = network(), network()
    rule = Partition([Part(rules[0], min_rank=2), rules[1]])
    optimizer, apart = (
        lion_torch.from_rule(rule, model.parameters()),
        one_for_each_part(twin, rules),
    )
    train(model, [optimizer, SCHEDULERS[name](optimizer)], range(4))
    assert_equal(model, train(twin, [*apart, *map(SCHEDULERS[name], apart)], range(4)))


@pytest.mark.parametrize("rule", [Adafactor(), Partition([Part(Adafactor(), min_rank=2), VECTORS])])
def test_a_cycle_adds_no_momentum_to_adafactor(rule):
    optimizer = lion_torch.from_rule(rule, (model := network()).parameters())
    scheduler = SCHEDULERS["one cycle"](optimizer)
    train(model, [optimizer, scheduler], [0])
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    train(model, [optimizer, scheduler], [1])
    assert optimizer.state[model[0].weight].keys() == {"step", "row_var", "col_var"}


def test_a_cycle_moves_a_momentum_that_adafactor_was_given():
    optimizer = lion_torch.Adafactor((model := network()).parameters(), momentum=0.5)
    train(model, [optimizer, SCHEDULERS["one cycle"](optimizer)], [0, 1])
    assert 0.85 <= optimizer.state_dict()["param_groups"][0]["momentum"] < 0.95


def by_file(model, optimizer, folder):
    new = lion_torch.from_rule(RULE, model.parameters())
    new.load_state_dict(through_a_file(optimizer.state_dict()))
    return model, new


def by_checkpoint(model, optimizer, folder, flat=False):
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    dcp.save(get_optimizer_state_dict(model, optimizer, options=options), checkpoint_id=folder)
    new = lion_torch.from_rule(RULE, model.parameters())
    state = get_optimizer_state_dict(model, new, options=options)
    dcp.load(state, checkpoint_id=folder)
    set_optimizer_state_dict(model, new, state)
    return model, new


RESUMPTIONS = {
    "file": by_file,
    "checkpoint": by_checkpoint,
    "flat checkpoint": lambda *args: by_checkpoint(*args, flat=True),
    "pickle": lambda model, optimizer, _: pickle.loads(pickle.dumps((model, optimizer))),
    "copy": lambda model, optimizer, _: copy.deepcopy((model, optimizer)),
}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("resume", RESUMPTIONS.values(), ids=RESUMPTIONS)
def test_a_resumed_run_keeps_each_groups_settings(resume, tmp_path):
    optimizer = lion_torch.from_rule(RULE, (model := network()).parameters())
    optimizer.param_groups[1]["lr"] = 0.25
    model, optimizer = resume(train(model, [optimizer], [0]), optimizer, tmp_path)
    apart = one_for_each_part(twin := network(), (MATRICES, AdamW(0.25)))
    assert_equal(train(model, [optimizer], [1, 2]), train(twin, apart))


def test_a_scheduled_runs_recipe_has_its_own_lrs(tmp_path):
    optimizer = lion_torch.from_rule(RULE, (model := network()).named_parameters())
    assert lion_torch.snapshot(optimizer, model).rule == RULE
    train(model, [optimizer, scheduler := SCHEDULERS["cosine"](optimizer)], [0, 1])
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    torch.save({key: x.state_dict() for key, x in parts.items()}, tmp_path / "run.pt")
    snaps = (
        lion_torch.snapshot(optimizer, model, scheduler),
        convert(tmp_path / "run.pt", clip=None),
    )
    train(model, [optimizer, scheduler], [2, 3])
    for snap in snaps:
        other = lion_torch.from_rule(snap.recipe, (twin := network()).named_parameters())
        lion_torch.restore(snap, other, twin, weights=True)
        torch.testing.assert_close(train(twin, [other], [2, 3]).state_dict(), model.state_dict())
