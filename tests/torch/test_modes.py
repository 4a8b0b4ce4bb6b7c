"""torch's global modes and its other ways to call a step change no value."""

import warnings
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.overrides import BaseTorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import lion_core
import lion_torch
from lion_torch import optim

from .support import RECIPE

pytestmark = pytest.mark.filterwarnings("error:torch.optim")


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return operator(*args, **kwargs or {})


@contextmanager
def setting(setter, value, usual):
    setter(value)
    try:
        yield
    finally:
        setter(usual)


MODES = {
    "anomaly detection": partial(torch.autograd.set_detect_anomaly, True),
    "deterministic": partial(setting, torch.use_deterministic_algorithms, True, False),
    "dispatch mode": Passing,
    "function mode": BaseTorchFunctionMode,
    "flop counter": partial(FlopCounterMode, display=False),
    "profiler": partial(torch.profiler.profile, record_shapes=True, profile_memory=True),
    "inference": torch.inference_mode,
    "autocast": partial(torch.autocast, "cpu"),
    "default device": partial(torch.device, "meta"),
    "default dtype": partial(setting, torch.set_default_dtype, torch.bfloat16, torch.float32),
    "flush denormal": partial(setting, torch.set_flush_denormal, True, False),
    "warnings as errors": partial(warnings.catch_warnings, action="error"),
}
BUILDS = {
    "AdamW": optim.AdamW,
    "NAdam": optim.NAdam,
    "Adafactor": optim.Adafactor,
    "plain Lamb": partial(lion_torch.Lamb, clip=RECIPE["clip"], foreach=True),
    "plain Muon": partial(lion_torch.Muon, foreach=False),
    "plain Adafactor": partial(lion_torch.Adafactor, foreach=False),
    "capturable int8": partial(lion_torch.AdamW, slot_dtype="int8", capturable=True),
    "sparse": partial(lion_torch.Adagrad, foreach=True),
}


def run(name, mode):
    """Every other step is in the mode, the first and a load among them."""
    torch.manual_seed(0)
    params = [nn.Parameter(torch.randn(20, 16)), nn.Parameter(torch.randn(3, 5).half())]
    optimizer = BUILDS[name](params)
    for step in range(4):
        for param in params:
            grad = (torch.randn(param.shape) * 10.0 ** torch.randint(-40, 1, param.shape)).to(param)
            param.grad = grad.to_sparse(1) if name == "sparse" else grad
        with nullcontext() if step % 2 else mode():
            optimizer.step()
            if step == 2:
                optimizer.load_state_dict(optimizer.state_dict())
    return params


@pytest.mark.sampled
@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
@pytest.mark.parametrize("name", BUILDS)
def test_a_mode_changes_no_value(name, mode):
    torch.testing.assert_close(run(name, mode), run(name, nullcontext), rtol=0, atol=0)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))


def train(model, optimizer, compiled=lambda step: step):
    @compiled
    def step():
        model(torch.ones(3)).square().sum().backward()
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()

    for _ in range(3):
        step()
    return list(model.parameters())


def assert_as_usual(params, kind):
    expected = train(model := network(), kind(model.parameters()))
    torch.testing.assert_close(params, expected, rtol=0, atol=0)


@pytest.mark.parametrize("kind", [optim.AdamW, lion_torch.Lamb])
def test_a_compiled_training_step(kind):
    compiled = partial(torch.compile, backend="eager")
    assert_as_usual(train(model := network(), kind(model.parameters()), compiled), kind)


@pytest.mark.parametrize("kind", [optim.AdamW, lion_torch.Lamb])
def test_a_step_in_the_backward_pass(kind):
    _apply_optimizer_in_backward(kind, (model := network()).parameters(), {})
    assert_as_usual(train(model, None), kind)


def test_a_step_in_the_backward_pass_has_no_global_norm():
    clip = lion_core.Clip(global_norm=1.0)
    _apply_optimizer_in_backward(optim.SGD, (model := network()).parameters(), {"clip": clip})
    with pytest.raises(ValueError, match="needs all gradients for the global norm"):
        train(model, None)
    torch.testing.assert_close(model.state_dict(), network().state_dict(), rtol=0, atol=0)
