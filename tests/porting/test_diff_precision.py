"""Without sketches too, models that magnify rounding are not blamed for it.

B takes its gradients in float64, so it rounds as no other float32 port would. A copy of the
model computes them, which `record` does not watch.
"""

import copy

import pytest
import torch
from torch import nn

import lion_torch
from conformance.tests.traces import cli


def train(folder, model, dtype, batch):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    lion_torch.record(optimizer, folder, model)
    for step in range(4):
        torch.manual_seed(step)
        x, y = batch()
        twin = copy.deepcopy(model).to(dtype)
        nn.functional.cross_entropy(twin(x.to(dtype)), y).backward()
        for param, other in zip(model.parameters(), twin.parameters(), strict=True):
            param.grad = other.grad.float()
        optimizer.step()
        optimizer.zero_grad()
    return folder


@pytest.fixture
def diff(tmp_path, capsys):
    def run(make, batch, *options):
        for side, dtype in (("a", torch.float32), ("b", torch.float64)):
            torch.manual_seed(0)
            train(tmp_path / side, make(), dtype, batch)
        return cli(capsys, "diff", tmp_path / "a", tmp_path / "b", *options)

    return run


@pytest.mark.parametrize("activation", [nn.SiLU, nn.ReLU])
def test_a_bias_before_a_batch_norm_has_a_gradient_of_pure_rounding(diff, activation):
    def make():
        blocks = ([nn.BatchNorm2d(16), activation(), nn.Conv2d(16, 16, 3)] for _ in range(3))
        layers = (layer for block in blocks for layer in block)
        return nn.Sequential(nn.Conv2d(3, 16, 3), *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())

    code, text = diff(make, lambda: (torch.rand(16, 3, 32, 32), torch.randint(16, (16,))))
    assert code == 0, text
    assert "would not show" not in text


def rows():
    return torch.randn(64, 16), torch.randint(10, (64,))


def test_outliers_among_the_weights_allow_for_more_rounding(diff, capsys, tmp_path):
    def make():
        model = nn.Sequential(nn.Linear(16, 512), nn.Tanh(), nn.Linear(512, 10))
        model[2].weight.data[:, 0] += 1000  # It adds the same to every logit.
        return model

    code, text = diff(make, rows)
    assert code == 0, text
    assert cli(capsys, "diff", tmp_path / "a", tmp_path / "b", "--tolerance", 1e-6)[0] == 1
