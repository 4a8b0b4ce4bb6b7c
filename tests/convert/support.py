"""A converted checkpoint is right if it equals the snapshot of the live run."""

from collections import OrderedDict

import numpy as np
import torch
from torch import nn

import lion_torch
from lion_core._compile.codes import converted
from tests.support.command import main


def values(array):
    """A block of 8-bit codes may have its values under more than one scale."""
    return converted(array, "float32") if array.dtype == np.int8 else array


def assert_same_run(found, live, name_of=str, count=None):
    """`count` is the trainer's, for an optimizer that keeps none."""
    names = {name_of(name): name for name in live.weights}
    assert found.weights.keys() == names.keys()
    assert found.count == (count or live.count) > 0
    for name, own in names.items():
        ours, theirs = found._tensors[name], live._tensors[own]
        assert ours.rule.replace(lr=theirs.rule.lr) == theirs.rule, name
        np.testing.assert_allclose(ours.rule.lr, theirs.rule.lr, rtol=1e-6)
        assert (ours.step, ours.slots) == (count or theirs.step, theirs.slots), name
        assert found._header.schedules.get(name) == live._header.schedules.get(own)
        pairs = [(found._slot(slot), live._slot(slot)) for slot in ours.slots]
        for a, b in [(found.weights, live.weights), *pairs]:
            assert a[name].dtype == b[own].dtype, name
            np.testing.assert_array_equal(values(a[name]), values(b[own]), name, strict=True)
    for name, array in live.untrained.items():
        if name not in live._header.transient:
            np.testing.assert_array_equal(found.untrained[name_of(name)], array, name)


def assert_goes_on(snap, model, loss, goal, share=1e-3, steps=3, **more):
    """The snapshot's recipe takes a fresh model to `goal`, within a share of the way there."""
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    optimizer = lion_torch.from_rule(snap.recipe, trained.items(), fused=False)
    lion_torch.restore(snap, optimizer, model, weights=True, **more)

    def distance():
        return torch.cat([(p - goal[name]).flatten() for name, p in trained.items()]).norm()

    way = distance()
    for _ in range(steps):
        optimizer.zero_grad()
        loss(model).backward()
        optimizer.step()
    assert distance() < share * way


def refusal(capsys, checkpoint, *options):
    """The command's one line. It must leave no file."""
    out = checkpoint.parent / "refused" / "out.safetensors"
    out.parent.mkdir(exist_ok=True)
    capsys.readouterr()
    assert main(["convert", str(checkpoint), str(out), *map(str, options)]) == 2
    (line,) = (x for x in capsys.readouterr().err.splitlines() if not x.startswith("lion-suite: "))
    assert not list(out.parent.iterdir())
    return line


def network():
    """It has tied weights, buffers, a frozen tensor, and layers of one shape."""
    torch.manual_seed(0)
    model = nn.Sequential(
        OrderedDict(
            embed=nn.Embedding(7, 4),
            frozen=nn.Linear(4, 5, bias=False).requires_grad_(False),
            wide=nn.Linear(5, 6),
            bn=nn.BatchNorm1d(6),
            first=nn.Linear(6, 6),
            second=nn.Linear(6, 6),
            narrow=nn.Linear(6, 4),
            head=nn.Linear(4, 7, bias=False),
        )
    )
    model.head.weight = model.embed.weight
    return model


def decay_groups(model):
    trained = [p for p in model.parameters() if p.requires_grad]
    return [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in trained if p.ndim < 2], "weight_decay": 0.0},
    ]


def loss_of(model):
    tokens = torch.arange(7)
    return nn.functional.cross_entropy(model(tokens), tokens.roll(1))


def train(model, optimizer, scheduler=None, steps=3):
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
