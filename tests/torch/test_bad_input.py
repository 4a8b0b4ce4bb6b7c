"""Bad input is refused by name, before anything changes."""

import pytest
import torch

import lion_core
import lion_torch

from .support import MODES, Twin, frozen


def named():
    return [("weight", torch.ones(2, 2, requires_grad=True))]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"lr": -1}, ValueError, "lr must be finite and at least 0"),
        ({"lr": torch.ones(2)}, TypeError, "lr must be a number"),
        ({"betas": (0.9, 1.5)}, ValueError, r"betas\[1\]"),
        ({"weight_decay": float("nan")}, ValueError, "weight_decay"),
        ({"like": "jax"}, ValueError, "the known ones are 'lion-pytorch'"),
        ({"foreach": True, "fused": True}, ValueError, "cannot both be True"),
        ({"no_decay": ["bais"]}, ValueError, "'bais' matches none of 'weight'"),
        ({"slot_dtype": torch.uint8}, TypeError, "slot_dtype"),
        ({"differentiable": True}, TypeError, "differentiable"),
        ({"corrected_weight_decay": True, "lr": 0}, ValueError, "greater than 0"),
    ],
)
def test_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        lion_torch.Lion(named(), **arguments)


def test_name_patterns_need_names():
    with pytest.raises(ValueError, match="pass named parameters"):
        lion_torch.Lion([named()[0][1]], no_decay=["bias"])


def test_from_rule_needs_a_rule():
    with pytest.raises(TypeError, match="rule must be a rule"):
        lion_torch.from_rule(lion_core.Lion, named())


TWICE = torch.ones(1, requires_grad=True)
FLOAT8 = torch.ones(1, dtype=torch.float8_e4m3fn, requires_grad=True)


@pytest.mark.parametrize(
    ("group", "error", "message"),
    [
        ({"params": [("w", FLOAT8)]}, TypeError, "'w' has dtype float8_e4m3fn"),
        ({"params": [("a", TWICE), ("b", TWICE)]}, ValueError, "'b' appears twice"),
        ({"params": named(), "eps": -1}, ValueError, "eps must be"),
        ({"params": named(), "like": "keras"}, ValueError, "like applies to the whole"),
        ({"params": named(), "caution": True}, ValueError, "does not support caution=True"),
    ],
)
def test_a_bad_group_is_not_added(group, error, message):
    optimizer = lion_torch.Lamb(named())
    with pytest.raises(error, match=message):
        optimizer.add_param_group(group)
    assert len(optimizer.param_groups) == 1


def set_slot(value):
    return lambda group, param, state: state.update(exp_avg=value)


def set_data(of, value):
    return lambda group, param, state: setattr(of(param), "data", value)


FAULTS = [
    (lambda group, *_: group.update(lr=float("nan")), ValueError, "lr must be finite"),
    (lambda group, *_: group.update(betas=(1, 0.9)), ValueError, r"betas\[0\]"),
    (lambda group, *_: group.update(rule_id=4), ValueError, "belongs to Yogi"),
    (set_data(lambda p: p.grad, torch.ones(2)), ValueError, r"gradient of 'last' has shape \(2,\)"),
    (set_data(lambda p: p.grad, torch.ones(9) * 1j), TypeError, "gradient of 'last' has dtype"),
    (set_data(lambda p: p, torch.ones(1).expand(9)), ValueError, "'last' is expanded"),
    (set_slot(torch.ones(3, 3)), ValueError, "'exp_avg' of 'last' has shape"),
    (set_slot(torch.ones(9).half()), TypeError, "'exp_avg' of 'last' has dtype float16"),
    (set_slot(torch.ones(9, device="meta")), ValueError, "'exp_avg' of 'last' is on meta"),
    (set_slot([1.0] * 9), TypeError, "'exp_avg' of 'last' must be a tensor"),
]


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
@pytest.mark.parametrize(("spoil", "error", "message"), FAULTS)
def test_a_fault_in_the_last_group_changes_no_tensor(spoil, error, message, mode):
    twin = Twin(lion_core.AdamW(lr=0.01), **mode)
    last = torch.ones(9, requires_grad=True)
    last.grad = torch.ones(9)
    twin.optimizer.add_param_group({"params": [("last", last)]})
    twin.run(2)
    spoil(twin.optimizer.param_groups[1], last, twin.optimizer.state[last])
    with pytest.raises(error, match=message):
        twin.optimizer.step()
    twin.check()
    assert twin.optimizer.param_groups[0]["updates"] == 2


def test_a_refused_first_step_leaves_no_state():
    twin = Twin(lion_core.Lion())
    twin.feed()
    twin.params["bias"].grad.data = torch.ones(2)
    before = frozen(twin.optimizer)
    with pytest.raises(ValueError, match="'bias'"):
        twin.optimizer.step()
    assert frozen(twin.optimizer) == before


def test_functional_checks_all_tensors_first():
    params = [torch.ones(2), torch.ones(2)]
    numbers = {"beta1": 0.9, "beta2": 0.99, "lr": 0.1, "weight_decay": 0.0}
    with pytest.raises(ValueError, match="one length, got 2, 2 and 1"):
        lion_torch.lion(params, params, [torch.zeros(2)], **numbers)
    with pytest.raises(ValueError, match=r"'exp_avg' of 'params\[1\]' has shape"):
        lion_torch.lion(params, params, [torch.zeros(2), torch.zeros(3)], **numbers)
    assert params[0].tolist() == [1, 1]


def test_a_gradient_without_plain_memory_never_reaches_the_kernel():
    ((_, param),) = params = named()
    param.grad = torch._efficientzerotensor(2, 2)
    with pytest.raises(ValueError, match="its gradient, a Tensor, has no plain memory"):
        lion_torch.Lion(params, fused=True).step()
    lion_torch.Lion(params, lr=0.5, weight_decay=0.5).step()
    assert param.tolist() == [[0.75] * 2] * 2
