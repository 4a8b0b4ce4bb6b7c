"""What torch's users and tools expect of an Optimizer."""

import copy
import inspect
import pickle
from random import Random

import pytest
import torch
from torch.optim import lr_scheduler
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

import lion_core
import lion_torch
from lion_engines.torch.runners import fused
from tests.support.rules import BUILT_IN as KINDS

from .support import (
    LAMB,
    RECIPE,
    RMSPROP,
    RULES,
    Twin,
    arrays,
    check_many_groups,
    frozen,
    rule_name,
)

LION = lion_core.Lion(lr=0.01, weight_decay=0.1)


def ones(*shape, grad=1.0):
    param = torch.ones(shape, requires_grad=True)
    param.grad = torch.full(shape, grad)
    return param


@pytest.mark.parametrize("name", KINDS)
def test_signature_has_every_setting_and_the_same_defaults(name):
    kind, optimizer = KINDS[name], getattr(lion_torch, name)
    ours, spec = (inspect.signature(x).parameters for x in (optimizer, kind))
    assert all(ours[key].kind == argument.kind for key, argument in spec.items())
    group = optimizer([ones(1)]).param_groups[0]
    assert kind(**{key: group[key] for key in spec}) == kind()


def test_explicit_arguments_win_over_the_dialect():
    group = lion_torch.Lamb([ones(1)], like="timm", clip=None).param_groups[0]
    assert (group["weight_decay"], group["clip"]) == (0.01, None)


@pytest.mark.parametrize("rule", RULES, ids=rule_name)
def test_the_defaults_build_an_equal_optimizer(rule):
    twin = Twin(rule, foreach=False)
    twin.optimizer.load_state_dict(twin.optimizer.state_dict())
    twin.optimizer = type(twin.optimizer)(twin.params.items(), **twin.optimizer.defaults)
    twin.run(2)


def test_fused_is_the_default(monkeypatch):
    calls = []
    run = fused.FusedRunner.run
    monkeypatch.setattr(fused.FusedRunner, "run", lambda *args: calls.append(1) or run(*args))
    Twin(LION, foreach=False).run()
    Twin(LION, foreach=True).run()
    Twin(LION, fused=False).run()
    assert not calls
    Twin(LION).run()
    assert len(calls) == 1  # For all tensors.


def test_groups_have_their_own_settings():
    a, b, c = ones(2), ones(2), ones(2)
    groups = [{"params": [a]}, {"params": [b], "lr": 0.5, "maximize": True, "name": "mine"}]
    optimizer = lion_torch.Lion(groups, lr=0.25)
    optimizer.add_param_group({"params": c, "weight_decay": 1.0})
    optimizer.step()
    assert [x[0].item() for x in (a, b, c)] == [0.75, 1.5, 0.5]
    assert optimizer.param_groups[1] is groups[1]
    assert groups[1]["name"] == "mine"


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        (lion_torch.optim.AdamW, torch.bfloat16),
        (lion_torch.optim.NAdam, torch.float64),
        (lion_torch.optim.Adafactor, torch.float32),
        (lion_torch.Lamb, torch.float32),
    ],
)
def test_groups_that_share_a_call_keep_their_numbers_and_counts(kind, dtype):
    check_many_groups(kind, dtype)


def test_many_groups_take_one_call_and_one_plan_under_a_scheduler(monkeypatch):
    params = [ones(2, n + 1) for n in range(30)]
    optimizer = lion_torch.optim.AdamW([{"params": [param]} for param in params])
    peaks = [0.01 * n for n in range(1, 31)]
    scheduler = lr_scheduler.OneCycleLR(optimizer, peaks, 9)
    optimizer.step()
    calls, run = [], fused.run_on_threads
    monkeypatch.setattr(fused, "run_on_threads", lambda *args: calls.append(run(*args)))
    monkeypatch.delattr("lion_torch._optim.stepper.checked")
    for _ in range(3):
        scheduler.step()
        for param in params:
            param.grad = torch.ones_like(param)
        optimizer.step()
    assert len(calls) == 3


@pytest.mark.parametrize(
    "rule", [lion_core.AdamW(), lion_core.SGD(0.1, 0.9, dampening=0.5)], ids=rule_name
)
def test_gradients_that_come_and_go_need_no_new_plan_and_then_one_call(rule, monkeypatch):
    params, twins = ([ones(2, n + 1) for n in range(6)] for _ in range(2))
    kind, arguments = getattr(lion_torch.optim, rule._name), rule._arguments()
    optimizer, alone = kind(params, **arguments), [kind([x], **arguments) for x in twins]
    random, calls, run = Random(0), [], fused.run_on_threads

    def step(present):
        for at, (param, twin) in enumerate(zip(params, twins, strict=True)):
            param.grad = twin.grad = torch.randn_like(param) if present[at // 2] else None
        for each in (*alone, optimizer):
            calls.clear()
            each.step()

    monkeypatch.setattr(fused, "run_on_threads", lambda *args: calls.append(run(*args)))
    for present in ([1, 0, 1], [1, 1, 1], [0, 1, 1], [1, 1, 1]):
        step(present)
    with monkeypatch.context() as patch:
        patch.delattr("lion_torch._optim.cohort.plan")
        for _ in range(10):
            step([random.random() < 0.5 for _ in range(3)])
    for _ in range(20):
        step([1, 1, 1])
    assert len(calls) == 1
    torch.testing.assert_close(params, twins, rtol=0, atol=0)


@pytest.mark.parametrize("betas", [(0.5, 1.0), (0.5, 1 - 1e-9), (0.5, float("nan")), (0.5,), 0.5])
def test_numbers_that_change_between_steps_are_checked(betas):
    optimizer = lion_torch.AdamW([ones(1)])
    optimizer.step()
    optimizer.param_groups[0]["betas"] = betas
    with pytest.raises((TypeError, ValueError), match="betas"):
        optimizer.step()


def test_global_norm_spans_groups():
    a, b = ones(1, grad=3.0), ones(1, grad=4.0)
    clip = lion_core.Clip(global_norm=2.5)
    lion_torch.SGD([{"params": [a]}, {"params": [b], "lr": 2}], lr=1, clip=clip).step()
    assert (a.item(), b.item()) == (-0.5, -3)


def test_a_group_added_later_joins_the_schedule_where_it_is():
    schedule = lion_core.Schedule("piecewise", boundaries=[2], factors=[0.5])
    optimizer = lion_torch.SGD([ones(1)], lr=1, schedule=schedule)
    optimizer.step()
    optimizer.step()
    optimizer.add_param_group({"params": [late := ones(1)]})
    optimizer.step()
    assert late.item() == 0.5


def test_closure_runs_first_and_with_gradients():
    param = torch.ones(1, requires_grad=True)

    def closure():
        loss = (3 * param).sum()
        loss.backward()
        return loss

    with torch.no_grad():
        assert lion_torch.Lion([param], lr=0.25).step(closure) == 3
    assert param.item() == 0.75


@pytest.mark.parametrize("rule", [LION, lion_core.SGD(0.1), lion_core.AdamW()], ids=rule_name)
def test_one_cycle_rewrites_lr_and_momentum(rule):
    twin = Twin(rule.replace(momentum=0.9) if isinstance(rule, lion_core.SGD) else rule)
    scheduler = lr_scheduler.OneCycleLR(twin.optimizer, 0.1, 6, anneal_strategy="linear")
    group = twin.optimizer.param_groups[0]
    for _ in range(6):
        live = {key: group[key] for key in ("lr", "betas", "momentum") if key in group}
        twin.rule = twin.rule.replace(**live)
        twin.run()
        scheduler.step()
    assert group["lr"] < 0  # The scheduler overshoots, and the run must still be saved.
    twin.optimizer.load_state_dict(twin.optimizer.state_dict())


def test_momentum_that_starts_later_gets_its_slot():
    param = ones(1)
    optimizer = lion_torch.SGD([param], lr=1)
    optimizer.step()
    optimizer.param_groups[0]["momentum"] = 0.5
    optimizer.step()
    optimizer.step()
    assert param.item() == 1 - 1 - 1 - 1.5


def test_tensor_lr_is_read_on_every_step_and_times_our_schedule():
    twin = Twin(LION.replace(**RECIPE))
    lr = torch.tensor(0.5)
    twin.optimizer = lion_torch.Lion(twin.params.items(), lr, weight_decay=0.1, **RECIPE)
    for _ in range(3):
        twin.feed(lr=lr.mul_(0.3).item())
        twin.optimizer.step()
    twin.check()


def test_compiled_step_does_not_recompile_as_lr_changes():
    twin = Twin(LION)
    scheduler = lr_scheduler.ExponentialLR(twin.optimizer, 0.5)
    step = torch.compile(twin.optimizer.step)
    for index in range(5):
        twin.feed(lr=scheduler.get_last_lr()[0])
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            step()
        scheduler.step()
    twin.check()


def test_grad_scaler_unscales_and_skips_overflow():
    param = torch.ones(2, requires_grad=True)
    optimizer, scaler = lion_torch.SGD([param], lr=0.25), torch.amp.GradScaler("cpu")
    for factor in (1.0, float("inf"), 1.0):
        optimizer.zero_grad()
        scaler.scale(param.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert param.tolist() == [0.5, 0.5]
    assert optimizer.param_groups[0]["updates"] == 2


def test_hooks_run_once_each():
    optimizer, seen = lion_torch.Lion([ones(1)]), []
    hooks = ["step_pre", "step_post", "state_dict_pre", "state_dict_post"]
    hooks += ["load_state_dict_pre", "load_state_dict_post"]
    for hook in hooks:
        getattr(optimizer, f"register_{hook}_hook")(lambda *_, hook=hook: seen.append(hook))
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == hooks


def test_a_profiler_and_a_global_hook_see_a_step():
    optimizer, seen = lion_torch.optim.SGD([ones(1)]), []
    optimizer.step()
    with torch.autograd.profiler.profile() as profile:
        optimizer.step()
    assert [event.name for event in profile.function_events].count("Optimizer.step#SGD.step") == 1
    for register in (register_optimizer_step_pre_hook, register_optimizer_step_post_hook):
        with register(lambda stepped, *_: seen.append(stepped)):
            optimizer.step()
    assert seen == [optimizer] * 2


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_go_on_alone(duplicate):
    twin = Twin(LAMB)
    twin.run(2)
    original, before = twin.optimizer, frozen(twin.optimizer)
    twin.params, twin.optimizer = duplicate((twin.params, twin.optimizer))
    twin.run(2)
    assert frozen(original) == before


@pytest.mark.parametrize("rule", [LAMB, RMSPROP.replace(weight_decay=0.1)], ids=rule_name)
def test_a_trainers_dummy_step_creates_state_and_shifts_nothing(rule):
    twin = Twin(rule)
    for param in twin.params.values():
        param.grad = torch.zeros_like(param)
    twin.optimizer.param_groups[0]["lr"] = 0.0
    twin.optimizer.step()
    assert len(twin.optimizer.state) == len(twin.params)
    twin.optimizer.param_groups[0]["lr"] = rule.lr
    twin.run(3)


def test_a_warm_up_from_zero_is_no_dummy_step():
    twin = Twin(lion_core.AdamW())
    lr_scheduler.LambdaLR(twin.optimizer, lambda index: index)
    twin.feed(arrays(1), lr=0.0)
    twin.optimizer.step()
    twin.check()


def test_no_decay_by_rank_needs_no_names():
    matrix, vector = ones(1, 1, grad=0.0), ones(1, grad=0.0)
    no_decay = lion_core.NoDecay(max_rank=1)
    lion_torch.Lion([matrix, vector], lr=0.5, weight_decay=1, no_decay=no_decay).step()
    assert (matrix.item(), vector.item()) == (0.5, 1)


def test_other_devices_take_plain_operations():
    param = torch.ones(3, device="meta", requires_grad=True)
    param.grad = torch.ones_like(param)
    optimizer = lion_torch.Lamb([param], clip=lion_core.Clip(global_norm=1))
    optimizer.step()
    assert optimizer.state[param]["exp_avg"].is_meta
    with pytest.raises(ValueError, match=r"fused=True cannot update .* device meta"):
        lion_torch.Lion([param], fused=True).step()
