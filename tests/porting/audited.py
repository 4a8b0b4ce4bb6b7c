"""A small model, and a loop with room for mistakes, for the tests of `audit`."""

import pytest
import torch
from torch import nn

import lion_torch

MATRICES = {"1.weight", "4.weight"}
EVERY = {"0.weight", "1.bias", "2.weight", "2.bias", "4.bias", *MATRICES}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def network(dtype=torch.float32, width=64):
    torch.manual_seed(0)
    layers = nn.Linear(width, width), nn.LayerNorm(width), nn.Tanh(), nn.Linear(width, 32)
    model = nn.Sequential(nn.Embedding(200, width), *layers)
    nn.init.normal_(model[2].bias, std=0.1)
    return model.to(dtype)


def matrices(width=64):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, width, False), nn.Tanh(), nn.Linear(width, 32, False))


def loss_of(model, batch=96):
    if any(isinstance(layer, nn.Embedding) for layer in model.modules()):
        inputs = torch.randint(200, (batch,))
    else:
        inputs = torch.randn(batch, 32).to(next(model.parameters()).dtype)
    return nn.functional.cross_entropy(model(inputs).float(), torch.randint(32, (batch,)))


def train(optimizer, model, steps=5, before=None, after=None, batch=96):
    for _ in range(steps):
        model.zero_grad()
        loss_of(model, batch).backward()
        before and before()
        optimizer.step()
        after and after()


def audited(optimizer, model, expect=None, resume=0, **loop):
    train(optimizer, model, resume, **loop)
    audit = lion_torch.audit(optimizer, model, expect)
    train(optimizer, model, **loop)
    return audit


def assert_faults(audit, tensors, words):
    """Each of those tensors has one fault, with these words, and no other has any."""
    assert sorted(fault.tensor for fault in audit.faults) == sorted(tensors), str(audit)
    assert all(words in fault.cause for fault in audit.faults), str(audit)
    assert not audit.passed
