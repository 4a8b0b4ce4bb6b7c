"""Saving and loading: our own state exactly, and stock optimizers' state."""

import copy
import inspect

import lion_pytorch
import pytest
import pytorch_optimizer
import torch
import torch.distributed.checkpoint as dcp
from lion_pytorch import cautious_lion
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import lion_core
import lion_torch
from tests.support import timm_optim
from tests.support.own_rules import NovoGrad, RowsAndColumns
from tests.support.rules import BUILT_IN

from .support import RECIPE, RULES, Twin, arrays, frozen, rule_name, through_a_file, to_torch


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("rule", RULES, ids=rule_name)
def test_state_and_settings_come_from_the_file(rule, dtype):
    twin = Twin(rule, dtype, foreach=True)
    twin.run(3)
    saved = through_a_file(twin.optimizer.state_dict())
    twin.optimizer = getattr(lion_torch, rule_name(rule))(twin.params.items(), foreach=False)
    twin.optimizer.load_state_dict(saved)
    twin.run(3)
    assert twin.optimizer.param_groups[0]["foreach"] is False


def test_settings_assigned_to_a_group_are_saved_as_plain_values():
    twin = Twin(lion_core.Lion())
    twin.optimizer.param_groups[0].update(RECIPE)
    saved = through_a_file(twin.optimizer.state_dict())
    assert saved["param_groups"][0]["clip"]["global_norm"] == 2


@pytest.mark.parametrize("module", [lion_torch, lion_torch.optim], ids=lambda x: x.__name__)
def test_loading_takes_over_the_tensors_as_torch_does(module):
    twin = Twin(lion_core.AdamW())
    twin.run()
    saved = through_a_file(twin.optimizer.state_dict())
    twin.optimizer = module.AdamW(twin.params.items())
    twin.optimizer.load_state_dict(saved)
    twin.run()
    slot = twin.optimizer.state[twin.params["weight"]]["exp_avg"]
    assert slot.data_ptr() == saved["state"][0]["exp_avg"].data_ptr()


def saved_by(rule, **twin_arguments):
    twin = Twin(rule, **twin_arguments)
    twin.run()
    return twin.optimizer.state_dict()


def edited(edit):
    saved = saved_by(lion_core.Adam())
    edit(saved)
    return saved


def stock(kind, **arguments):
    twin = Twin(lion_core.Adam())
    twin.feed()
    optimizer = kind(twin.params.values(), **arguments)
    optimizer.step()
    return optimizer.state_dict()


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (lambda: saved_by(lion_core.Yogi()), "belongs to Yogi, not to Adam"),
        (lambda: saved_by(lion_core.Adam(), shapes={"x": (1,)}), r"hold \[1\] parameters"),
        (lambda: stock(torch.optim.RMSprop), "Adam has no alpha"),
        (lambda: stock(lion_pytorch.Lion), r"has the slots \['exp_avg'\]"),
        (lambda: stock(torch.optim.NAdam), "Adam has no momentum_decay"),
        (lambda: stock(torch.optim.Adamax), "has the slots .*'exp_inf'"),
        (lambda: {"weight": torch.ones(1)}, "has the keys 'state' and 'param_groups'"),
        (
            lambda: edited(lambda s: s["state"][1].update(exp_avg=torch.ones(3))),
            r"'exp_avg' of 'bias' has shape \(3,\)",
        ),
        (lambda: edited(lambda s: s["state"][1].update(step=-1)), "step of 'bias'"),
        (lambda: edited(lambda s: s["param_groups"][0].update(eps=-1.0)), "eps must be"),
        (lambda: edited(lambda s: s["param_groups"][0]["param_names"].reverse()), "another order"),
    ],
)
def test_state_that_does_not_fit_is_refused_whole(saved, message):
    twin = Twin(lion_core.Adam(lr=0.5))
    twin.run(2)
    before = frozen(twin.optimizer)
    with pytest.raises(ValueError, match=message):
        twin.optimizer.load_state_dict(saved())
    assert frozen(twin.optimizer) == before


def timm(module, name):
    return lambda *args, **kwargs: getattr(timm_optim.load(module), name)(*args, **kwargs)


def train(optimizer, params, steps):
    for step in steps:
        optimizer.param_groups[0]["lr"] = 0.01 * 0.9**step
        for param, grad in zip(params, arrays(step + 1, "float64").values(), strict=False):
            param.grad = to_torch(grad)
        optimizer.step()


def new_params():
    return [to_torch(x).requires_grad_() for x in arrays(0, "float64").values()][:2]


DECAY = {"lr": 0.01, "weight_decay": 0.1}


@pytest.mark.parametrize(
    ("name", "theirs", "arguments"),
    [
        ("Lion", lion_pytorch.Lion, {**DECAY, "betas": (0.8, 0.9)}),
        ("Lion", timm("lion", "Lion"), {**DECAY, "caution": True, "corrected_weight_decay": True}),
        ("Lamb", timm("lamb", "Lamb"), {"trust_clip": True, "decoupled_decay": True}),
        ("RMSprop", timm("rmsprop_tf", "RMSpropTF"), {"momentum": 0.9}),
        ("SGD", torch.optim.SGD, {**DECAY, "momentum": 0.9, "dampening": 0.5}),
        ("Adagrad", torch.optim.Adagrad, {"eps": 0.1, "lr_decay": 0.1}),
        ("Adam", torch.optim.AdamW, {**DECAY, "amsgrad": True}),
        ("RMSprop", torch.optim.RMSprop, {"centered": True}),
        ("Adamax", torch.optim.Adamax, DECAY),
        ("AdEMAMix", pytorch_optimizer.AdEMAMix, {**DECAY, "t_alpha_beta3": 5}),
        ("AdEMAMix", pytorch_optimizer.AdEMAMix, {**DECAY, "weight_decouple": True}),
        ("Adadelta", torch.optim.Adadelta, {**DECAY, "rho": 0.8}),
        ("RAdam", torch.optim.RAdam, {**DECAY, "decoupled_weight_decay": True}),
    ],
)
def test_a_stock_optimizers_run_goes_on(name, theirs, arguments):
    expected = new_params()
    old = theirs(expected, **arguments)
    train(old, expected, range(3))
    params = copy.deepcopy(expected)
    new = getattr(lion_torch, name)(params, foreach=False)
    new.load_state_dict(through_a_file(old.state_dict()))
    train(old, expected, range(3, 7))
    train(new, params, range(3, 7))
    torch.testing.assert_close(params, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("b1", [0.9, 0.0])
def test_ademamix_goes_on_from_the_layout_of_its_authors(b1):
    """Their package is on no index. It has these keys, and no fast momentum if `b1` is 0."""
    group = {**DECAY, "betas": (b1, 0.99, 0.999), "eps": 1e-8, "alpha": 3.0}
    group |= {"beta3_warmup": 5, "alpha_warmup": None}
    train(old := lion_torch.AdEMAMix(expected := new_params(), **group), expected, range(3))
    state = through_a_file(old.state_dict())["state"]
    for its in state.values():
        its["exp_avg_fast"] = its["exp_avg"] if b1 else None
        del its["exp_avg"]
    new = lion_torch.AdEMAMix(params := copy.deepcopy(expected), like="pytorch_optimizer")
    new.load_state_dict({"state": state, "param_groups": [group | {"params": [0, 1]}]})
    train(old, expected, range(3, 7))
    train(new, params, range(3, 7))
    torch.testing.assert_close(params, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("theirs", "arguments"),
    [
        (lion_pytorch.Lion, {"decoupled_weight_decay": True, "use_triton": False}),
        (timm("lion", "Lion"), {"corrected_weight_decay": True, "maximize": True, "foreach": True}),
        (cautious_lion.Lion, {"cautious_factor": 0.25, "cautious_wd": False}),
    ],
)
def test_a_script_runs_after_a_change_of_import(theirs, arguments):
    results = []
    for kind in (theirs, lion_torch.Lion):
        params = new_params()
        train(kind(params, 0.01, (0.9, 0.99), 0.001, **arguments), params, range(6))
        results.append(params)
    torch.testing.assert_close(*results, rtol=0, atol=1e-12)


@pytest.mark.parametrize("name", BUILT_IN)
def test_each_foreign_keyword_changes_a_setting(name):
    kind = getattr(lion_torch, name)
    plain = kind(new_params()).defaults
    refused = "slice_p", "fsdp_in_use"  # But for their defaults.
    for keyword in inspect.signature(kind).parameters.keys() - {"params", *plain, *refused}:
        numbers = {"cautious_factor": 0.5, "eps": (0.5, 0.5), "t_alpha_beta3": 9}
        value = numbers.get(keyword, not keyword.endswith("decouple"))
        changed = kind(new_params(), **{keyword: value}).defaults
        assert changed.keys() == plain.keys()
        assert changed != plain, keyword


def test_a_wrappers_rho_does_not_make_a_state_adadeltas():
    saved = stock(torch.optim.Adam)
    saved["param_groups"][0]["rho"] = 0.05
    optimizer = Twin(lion_core.Adam()).optimizer
    optimizer.load_state_dict(saved)
    assert optimizer.param_groups[0]["rho"] == 0.05


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    ("rule", "lacking"),
    [
        (lion_core.Adam(weight_decay=0.1, decay="decoupled"), ["decoupled_weight_decay"]),
        (
            lion_core.Lion(weight_decay=0.1, decay_scale="squared"),
            ["corrected_weight_decay", "max_lr_snapshot"],
        ),
        (lion_core.NAdam(weight_decay=0.1, decay="decoupled"), []),
        (NovoGrad(), []),
        (RowsAndColumns(), []),
    ],
)
def test_a_distributed_checkpoint_opens_even_without_the_keys_newer_than_it(
    rule, lacking, tmp_path
):
    twin = Twin(rule)
    twin.run()
    twin.scramble_small_slots()
    model = torch.nn.ParameterDict(twin.params)
    saved = get_optimizer_state_dict(model, twin.optimizer)
    for key in lacking:
        del saved["param_groups"][0][key]
    dcp.save(saved, checkpoint_id=tmp_path)

    model.zero_grad()
    twin.optimizer = lion_torch.from_rule(rule, twin.params.items())
    twin.optimizer.step()  # An optimizer that has stepped asks for no more keys than a new one.
    assert twin.optimizer.state_dict()["param_groups"][0].keys() >= set(lacking)
    template = get_optimizer_state_dict(model, twin.optimizer)
    dcp.load(template, checkpoint_id=tmp_path)
    set_optimizer_state_dict(model, twin.optimizer, template)
    twin.run(2)


@pytest.mark.parametrize("foreach", [None, False, True])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_functional_lion(dtype, foreach):
    twin = Twin(lion_core.Lion(0.01, (0.8, 0.9), 0.1, slot_dtype=dtype, kahan=False), dtype)
    params = list(twin.params.values())
    twin.optimizer.state.update({p: {"exp_avg": torch.zeros_like(p)} for p in params})
    moments = [state["exp_avg"] for state in twin.optimizer.state.values()]
    for _ in range(3):
        twin.feed()
        grads = [param.grad for param in params]
        numbers = {"beta1": 0.8, "beta2": 0.9, "lr": 0.01, "weight_decay": 0.1}
        lion_torch.lion(params, grads, moments, False, foreach, **numbers)
    twin.check()


SETTINGS = {**RECIPE, "weight_decay": 0.5}


@pytest.mark.filterwarnings("error:torch.optim")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("rule", "name"),
    [
        (lion_core.AdamW(0.1, **SETTINGS), "Adam"),
        (lion_core.Adam(0.1, like="keras", slot_dtype={"exp_avg": "bfloat16"}), "AdamW"),
        (lion_core.Adam(0.1, weight_decay=0.5), "AdamW"),
        (lion_core.SGD(0.1, 0.9, decay="decoupled", like="keras", **SETTINGS), "SGD"),
        (lion_core.Adafactor(momentum=0.5), "Adafactor"),
    ],
    ids=lambda x: getattr(x, "_name", x),
)
@pytest.mark.sampled
def test_saved_settings_hold_in_a_drop_in_that_was_built_without_them(rule, name, dtype):
    twin = Twin(rule, dtype, {"weight": (7, 5), "bias": (37,)})
    for _ in range(3):  # From our class, and then from the drop-in.
        twin.feed()
        twin.optimizer.step()
        saved = through_a_file(twin.optimizer.state_dict())
        twin.optimizer = getattr(lion_torch.optim, name)(twin.params.values())
        twin.optimizer.load_state_dict(saved)
    for key, param in twin.params.items():
        assert torch.equal(param, to_torch(twin.expected[key]))


def test_our_adamws_decay_stays_decoupled_in_torchs_adam():
    optimizer = torch.optim.Adam(Twin(lion_core.AdamW()).params.values())
    optimizer.load_state_dict(saved_by(lion_core.AdamW()))
    assert optimizer.param_groups[0]["decoupled_weight_decay"]


def test_a_drop_in_refuses_another_rules_state_and_ignores_labels():
    optimizer = lion_torch.optim.Adam(Twin(lion_core.Adam()).params.values())
    with pytest.raises(ValueError, match="belongs to Yogi, not to Adam"):
        optimizer.load_state_dict(saved_by(lion_core.Yogi()))
    saved = stock(torch.optim.Adam)
    saved["param_groups"][0] |= {"clip": 1.0, "no_decay": ["bias"], "decay": 0.9, "schedule": "cos"}
    optimizer.load_state_dict(saved)
    assert optimizer.state_dict()["param_groups"] == saved["param_groups"]
    assert optimizer.defaults == torch.optim.Adam([torch.ones(1)]).defaults


@pytest.mark.parametrize(
    "second", [lion_torch.Lion, lion_torch.optim.AdamW], ids=["ours", "drop-in"]
)
def test_one_list_of_groups_serves_two_rules(second):
    found, arguments = [], {"lr": 0.01, "clip": lion_core.Clip(value=0.1)}
    for is_shared in (True, False):
        params = new_params()
        groups = [
            {"params": params[:1], "weight_decay": 0.5},
            {"params": params[1:], "weight_decay": 0},
        ]
        first = lion_torch.SGD(groups if is_shared else [dict(x) for x in groups], lr=0.01)
        train(second(groups, **arguments), params, range(2))
        train(first, params, range(2, 4))
        found.append(params)
    torch.testing.assert_close(*found, rtol=0, atol=0)
