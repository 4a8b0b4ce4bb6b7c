"""With 16-bit weights, the drop-in module and `lion` follow the run in float32."""

import pytest
import torch

import lion_torch
from lion_torch import optim

from .support import through_a_file

pytestmark = pytest.mark.filterwarnings("error:torch.optim")
HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def run(kind, dtype, grads, shape=(32, 32), **arguments):
    """From weights near 1. Each of `grads` is the size of one step's gradient."""
    param = torch.linspace(1, 1.5, shape[0] * shape[1]).view(shape).bfloat16().to(dtype)
    start, optimizer = param.float().clone(), kind([param], **arguments)
    sizes = torch.linspace(0.75, 1.25, param.numel()).view(shape)
    for grad in grads:
        param.grad = (grad * sizes).to(dtype)
        optimizer.step()
    return (start - param.float()).mean().item(), optimizer.state[param]


@HALVES
@pytest.mark.parametrize(
    ("name", "arguments"),
    [("AdamW", {}), ("SGD", {}), ("SGD", {"momentum": 0.5}), ("Adafactor", {}), ("RMSprop", {})],
)
def test_small_steps_add_up(name, arguments, dtype):
    arguments = {"lr": 2e-4, **arguments}
    moved, _ = run(getattr(optim, name), dtype, [1.0] * 200, **arguments)
    expected, _ = run(getattr(torch.optim, name), torch.float32, [1.0] * 200, **arguments)
    assert moved == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("own", [{}, {"kahan": True}])
def test_a_second_moment_rises_and_falls(own):
    grads = [1.0] * 700 + [0.01] * 500
    found = run(optim.AdamW, torch.bfloat16, grads, **own)[1]["exp_avg_sq"]
    expected = run(torch.optim.AdamW, torch.float32, grads)[1]["exp_avg_sq"]
    assert found.dtype == torch.bfloat16
    assert found.float().mean().item() == pytest.approx(expected.mean().item(), rel=0.03)


@pytest.mark.parametrize("name", ["AdamW", "NAdam", "Adamax", "RMSprop", "Adagrad"])
def test_float16_keeps_a_small_second_moment(name):
    moved, _ = run(getattr(optim, name), torch.float16, [1e-4, 0], lr=0.01)
    expected, _ = run(getattr(torch.optim, name), torch.float32, [1e-4, 0], lr=0.01)
    assert moved == pytest.approx(expected, rel=0.02)


def test_a_dtype_for_one_slot_leaves_float16s_second_moment_wide():
    _, state = run(optim.AdamW, torch.float16, [1], slot_dtype={"exp_avg": "bfloat16"})
    assert (state["exp_avg"].dtype, state["exp_avg_sq"].dtype) == (torch.bfloat16, torch.float32)


def test_adafactors_default_eps_is_torchs():
    states = []
    for module in (optim, torch.optim):
        param = torch.zeros(8, 8, dtype=torch.bfloat16)
        param.grad = torch.full_like(param, 1e-4)
        module.Adafactor([param]).step()
        states.append(param.float().mean().item())
    assert states[0] == pytest.approx(states[1], rel=0.02)


@HALVES
@pytest.mark.parametrize(
    ("name", "arguments"),
    [("SGD", {}), ("SGD", {"momentum": 0.5, "dampening": 0.5}), ("Adafactor", {}), ("Adam", {})],
)
def test_a_resumed_run_is_exact(name, arguments, dtype):
    found = []
    for resumes in (False, True):
        param = torch.linspace(1, 2, 64).view(8, 8).to(dtype)
        optimizer = getattr(optim, name)([param], **arguments)
        for step in range(6):
            param.grad = torch.linspace(-1, 1 + step, 64).view(8, 8).to(dtype)
            optimizer.step()
            if resumes:
                saved = through_a_file(optimizer.state_dict())
                optimizer = getattr(optim, name)([param])
                optimizer.load_state_dict(saved)
        found.append(param)
    assert torch.equal(*found)


@HALVES
def test_the_function_lion_adds_up_small_steps(dtype):
    numbers = {"beta1": 0.9, "beta2": 0.99, "lr": 2e-4, "weight_decay": 0.0}
    found = []
    for how in ("counted", "given", "nearest"):
        param = torch.linspace(1, 1.5, 1024).to(dtype)
        start, grad, exp_avg = param.float(), torch.linspace(1, 2, 1024).to(dtype), param * 0
        for step in range(50):
            more = {"given": {"step": step}, "nearest": {"rounding": how}}.get(how, {})
            lion_torch.lion([param.data], [grad], [exp_avg.data], **numbers, **more)
        found.append(start - param.float())
    assert found[0].mean().item() == pytest.approx(0.01, rel=0.1)
    assert torch.equal(found[0], found[1])
    assert not found[2].any()
