"""Others touch our state and groups, and get what they get from torch.optim."""

import copy

import numpy as np
import pytest
import torch

import lion_core
import lion_torch
from lion_core._util.checks import MAX_COUNT
from lion_porting.trace.reading import Trace
from tests.support import timm_optim

from .support import MODES, frozen, through_a_file

STOCK = {
    "SGD": {"momentum": 0.9, "weight_decay": 0.1},
    "Adagrad": {"lr_decay": 0.1, "weight_decay": 0.1},
    "Adam": {"weight_decay": 0.5, "decoupled_weight_decay": True},
    "AdamW": {"amsgrad": True, "weight_decay": 0.5},
    "RMSprop": {"momentum": 0.5, "centered": True, "maximize": True},
}


def start(count=2, dtype=torch.float64):
    return [torch.tensor([1.0 + at, -2], dtype=dtype, requires_grad=True) for at in range(count)]


def build(ours, name, params, **arguments):
    arguments = {"lr": 0.1, **STOCK[name], **arguments}
    if ours:
        return getattr(lion_torch, name)(params, like="torch", **arguments)
    return getattr(torch.optim, name)(params, **arguments)


def train(optimizer, steps):
    """On the sum of squares. Returns the parameters."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for _ in range(steps):
        for param in params:
            param.grad = 2 * param.detach()
        optimizer.step()
    return params


def assert_as_stock(script, atol=1e-12):
    torch.testing.assert_close(script(ours=True), script(ours=False), rtol=0, atol=atol)


def test_lookahead_resumes():
    def wrapped(params):
        return timm_optim.load("lookahead").Lookahead(lion_torch.AdamW(params, lr=0.1), k=3)

    first = wrapped(start(1))
    second = wrapped(copy.deepcopy(train(first, 4)))
    second.load_state_dict(through_a_file(first.state_dict()))
    assert train(second, 4)[0].tolist() == pytest.approx([0.369696, -1.347473], abs=1e-6)


@pytest.mark.parametrize("ours", [True, False], ids=["our file", "stock's file"])
@pytest.mark.parametrize("name", STOCK)
def test_foreign_entries_survive_a_step_a_save_and_a_load(name, ours):
    params = start()
    old = build(ours, name, params)
    train(old, 1)
    entries = {"seen": 3, "mask": torch.ones(5) > 0, "past": [torch.ones(1), {"at": (1, 2)}]}
    old.state[params[0]].update(entries)
    old.state["of no parameter"] = torch.arange(3)
    old.param_groups[0]["phase"] = "late"
    new = build(True, name, params)
    new.load_state_dict(through_a_file(old.state_dict()))
    train(new, 2)
    saved = new.state_dict()
    torch.testing.assert_close({key: saved["state"][0][key] for key in entries}, entries)
    assert saved["state"]["of no parameter"].tolist() == [0, 1, 2]
    assert saved["param_groups"][0]["phase"] == "late"


def test_a_wrappers_entries_do_not_hide_a_trainers_dummy_step():
    (param,) = start(1)
    optimizer = lion_torch.Adam([param], lr=0.0)
    optimizer.state[param]["slow"] = param.detach().clone()
    param.grad = torch.zeros_like(param)
    optimizer.step()
    assert optimizer.state[param]["step"] == 0


def test_a_slot_that_lies_idle_is_saved_and_loaded():
    def script(ours):
        optimizer = build(ours, "AdamW", start())
        train(optimizer, 2)
        optimizer.param_groups[0]["amsgrad"] = False
        optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
        train(optimizer, 2)
        optimizer.param_groups[0]["amsgrad"] = True
        return train(optimizer, 2)

    assert_as_stock(script)


def zero_tensors(states):
    for state in states:
        for value in state.values():
            if torch.is_tensor(value):
                value.zero_()


def replace_tensors(states):
    for state in states:
        state.update({k: torch.zeros_like(v) for k, v in state.items() if torch.is_tensor(v)})


def replace_counts(states):
    for at, state in enumerate(states):
        state["step"] = torch.tensor(1.0 + 40 * at)


EDITS = {
    "all cleared": lambda state, params: state.clear(),
    "one cleared": lambda state, params: state[params[1]].clear(),
    "one deleted": lambda state, params: state.pop(params[0]),
    "all zeroed": lambda state, params: zero_tensors(state.values()),
    "one zeroed": lambda state, params: zero_tensors([state[params[1]]]),
    "replaced by zeros": lambda state, params: replace_tensors(state.values()),
    "counts replaced": lambda state, params: replace_counts(state.values()),
    "a count raised": lambda state, params: state[params[1]]["step"].add_(7.0),
    "swapped": lambda state, params: state.update(
        {params[0]: state[params[1]], params[1]: state[params[0]]}
    ),
}


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
@pytest.mark.parametrize("name", ["AdamW", "Adagrad"])
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_state_edited_between_steps(edit, name, mode):
    def script(ours):
        optimizer = build(ours, name, start(), **(mode if ours else {}))
        for _ in range(2):
            edit(optimizer.state, train(optimizer, 2))
        optimizer.load_state_dict(optimizer.state_dict())
        train(optimizer, 1)
        optimizer.load_state_dict(optimizer.state_dict())
        edit(optimizer.state, train(optimizer, 0))
        return train(optimizer, 2)

    assert_as_stock(script)


@pytest.mark.parametrize("edit", ["one zeroed", "counts replaced"])
def test_capturable_counts_edited_between_steps(edit):
    def script(ours):
        mode = {"fused": True, "capturable": True} if ours else {}
        optimizer = build(ours, "AdamW", start(), **mode)
        EDITS[edit](optimizer.state, train(optimizer, 2))
        return train(optimizer, 2)

    assert_as_stock(script)


def test_a_state_that_is_put_aside_keeps_its_count():
    def script(ours):
        optimizer = build(ours, "AdamW", start())
        aside = optimizer.state.pop(param := train(optimizer, 5)[0])
        train(optimizer, 1)
        optimizer.state[param] = aside
        return train(optimizer, 2)

    assert_as_stock(script)


@pytest.mark.parametrize(("first", "last"), [(2**24 - 2, 2**24 + 2), (MAX_COUNT - 1, MAX_COUNT)])
def test_large_counts_are_exact(first, last):
    optimizer = build(True, "AdamW", start())
    optimizer.state[train(optimizer, 1)[0]]["step"] = first
    train(optimizer, 4)
    steps = [state["step"] for state in optimizer.state_dict()["state"].values()]
    assert [(type(step), step) for step in steps] == [(int, last), (int, 5)]


def test_a_deleted_momentum_buffer_starts_without_dampening():
    def script(ours):
        optimizer = build(ours, "SGD", start(), dampening=0.5)
        del optimizer.state[train(optimizer, 2)[0]]["momentum_buffer"]
        return train(optimizer, 2)

    assert_as_stock(script)


def test_a_slot_reset_in_the_dtype_of_a_16_bit_parameter():
    optimizer = lion_torch.SGD(start(1, torch.bfloat16), lr=0.25, momentum=0.5)
    (param,) = train(optimizer, 1)
    optimizer.state[param]["momentum_buffer"] = torch.zeros_like(param)
    assert train(optimizer, 1)[0].tolist() == [0.25, -0.5]


@pytest.mark.parametrize("name", STOCK)
def test_our_run_goes_on_in_the_stock_optimizer_and_back(name):
    params = start()
    old = build(True, name, params)
    train(old, 2)
    for library in (torch.optim, lion_torch):
        new = getattr(library, name)(params)
        new.load_state_dict(through_a_file(old.state_dict()))
        train(old := new, 3)
    torch.testing.assert_close(params, train(build(False, name, start()), 8), rtol=0, atol=1e-12)
    if name != "SGD":  # torch's keeps no count.
        assert new.param_groups[0]["updates"] == 8


def test_our_run_goes_on_in_timms_lion():
    kind, arguments = timm_optim.load("lion").Lion, {"lr": 0.1, "weight_decay": 0.5}

    def script(ours):
        params = start()
        old = (lion_torch.Lion if ours else kind)(params, corrected_weight_decay=True, **arguments)
        train(old, 2)
        new = kind(params)
        new.load_state_dict(through_a_file(old.state_dict()))
        new.param_groups[0]["lr"] = 0.05
        return train(new, 3)

    assert_as_stock(script)


def test_saved_l2_decay_wins_over_the_constructors():
    def script(ours):
        params = start()
        old = build(False, "Adam", params, decoupled_weight_decay=False)
        train(old, 2)
        new = build(ours, "Adam", params)
        new.load_state_dict(old.state_dict())
        return train(new, 3)

    assert_as_stock(script)


def test_a_carry_does_not_come_back_from_the_stock_optimizer():
    params = start(1, torch.bfloat16)
    ours, stock = (build(each, "AdamW", params) for each in (True, False))
    train(ours, 2)
    assert ours.state[params[0]]["carry"].any()
    stock.load_state_dict(ours.state_dict())
    train(stock, 1)
    ours.load_state_dict(stock.state_dict())
    assert not ours.state[params[0]]["carry"].any()


def test_a_stock_optimizers_snapshot_has_no_setting_that_it_ignores():
    params = start(1)
    ours = build(True, "AdamW", params, clip=lion_core.Clip(value=1))
    stock = build(False, "AdamW", params)
    stock.load_state_dict(ours.state_dict())
    assert lion_torch.snapshot(stock, {"p": params[0]}).rule.clip is None


@pytest.mark.parametrize("label", ["no_decay", "decay", "schedule", "clip"])
def test_a_label_that_is_named_like_a_setting_stays_a_label(label):
    def script(ours):
        a, b = start()
        groups = [{"params": [a], label: True}, {"params": [b], label: False, "weight_decay": 0}]
        optimizer = build(ours, "AdamW", groups)
        train(optimizer, 2)
        optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
        assert [group[label] for group in optimizer.param_groups] == [True, False]
        assert lion_torch.snapshot(optimizer, {"a": a, "b": b}).count == 2
        return train(optimizer, 2)

    assert_as_stock(script)


def test_a_label_may_not_hide_a_setting_and_is_no_argument():
    with pytest.raises(ValueError, match="'no_decay' is True, which hides the optimizer's"):
        lion_torch.Lion(
            [{"params": start(), "no_decay": True}], no_decay=lion_core.NoDecay(max_rank=1)
        )
    with pytest.raises(TypeError, match="no_decay must be"):
        lion_torch.Lion(start(), no_decay=True)


@pytest.mark.parametrize("name", STOCK)
@pytest.mark.parametrize("place", [0, 1])
def test_a_group_put_straight_into_param_groups(name, place):
    def script(ours):
        a, b = start()
        optimizer = build(ours, name, [a])
        train(optimizer, 2)
        optimizer.param_groups.insert(place, {**optimizer.defaults, "params": [b], "lr": 0.3})
        if ours:
            assert lion_torch.snapshot(optimizer, {"a": a, "b": b}).count == 2
        return train(optimizer, 3)

    assert_as_stock(script)


def test_a_parameter_put_in_twice_is_refused():
    optimizer = build(True, "AdamW", start())
    params = train(optimizer, 1)
    before = frozen(optimizer)
    optimizer.param_groups.append({"params": params[:1]})
    with pytest.raises(ValueError, match="more than one parameter group"):
        optimizer.step()
    optimizer.param_groups.pop()
    optimizer.param_groups[0]["params"].append(params[0])
    with pytest.raises(ValueError, match="appears twice"):
        optimizer.step()
    optimizer.param_groups[0]["params"].pop()
    assert frozen(optimizer) == before


@pytest.mark.parametrize("ours", [True, False], ids=["our file", "stock's file"])
@pytest.mark.parametrize(("saved", "own"), [("ab", None), (None, "xy"), ("ab", "xy")])
def test_param_names_after_a_load(saved, own, ours):
    def named(names):
        return list(zip(names, start(), strict=True)) if names else start()

    optimizer = build(True, "AdamW", named(own))
    optimizer.load_state_dict(build(ours, "AdamW", named(saved)).state_dict())
    assert optimizer.param_groups[0]["param_names"] == list(saved or own)


def test_a_stock_optimizers_names_do_not_escape_our_patterns():
    (param,) = start(1)
    optimizer = build(True, "AdamW", [("bias", param)], no_decay=["^bias"])
    optimizer.load_state_dict(build(False, "AdamW", [("module.bias", param)]).state_dict())
    assert train(optimizer, 1)[0].tolist() == pytest.approx([0.9, -1.9])


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
@pytest.mark.parametrize("value", [-1e-12, np.float32(-0.25), torch.tensor(-0.25)], ids=repr)
@pytest.mark.parametrize("setting", ["lr", "weight_decay", "momentum"])
def test_a_scheduler_may_go_below_zero(setting, value, mode):
    def script(ours):
        optimizer = build(ours, "SGD", start(), **(mode if ours else {}))
        train(optimizer, 1)
        optimizer.param_groups[0][setting] = value if ours else float(value)
        train(optimizer, 1)
        optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
        return train(optimizer, 1)

    assert_as_stock(script, atol=1e-14)


def test_a_run_below_zero_is_recorded_with_its_true_lr(tmp_path):
    (param,) = start(1)
    optimizer = build(True, "AdamW", [param])
    with lion_torch.record(optimizer, tmp_path, {"p": param}):
        for lr in (0.1, -1e-12):
            optimizer.param_groups[0]["lr"] = lr
            train(optimizer, 1)
    assert [each.step.entries["p"].lr for each in Trace(tmp_path)] == [0.1, -1e-12]
    assert lion_torch.snapshot(optimizer, {"p": param}).count == 2
    with pytest.raises(ValueError, match="lr must be finite and at least 0"):
        optimizer.add_param_group({"params": start(1), "lr": -1e-12})


def test_functional_lion_takes_a_negative_lr():
    param, numbers = torch.ones(1), {"beta1": 0.9, "beta2": 0.99, "weight_decay": 0.0}
    lion_torch.lion([param], [torch.ones(1)], [torch.zeros(1)], lr=-0.25, **numbers)
    assert param.item() == 1.25
