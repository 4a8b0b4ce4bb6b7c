"""A snapshot holds the training weights, whichever mode the run or its file is in."""

import keras
import numpy as np
import pytest
import torch

import lion_tf
import lion_torch
from lion_porting.convert import convert
from tests.support.identical import assert_identical
from tests.support.own_rules import Averaged

RULE = Averaged()


def assert_same(snap, expected):
    for (name, own), (other, its) in zip(snap.weights.items(), expected.weights.items()):  # noqa: B905
        assert_identical(own, its)
        assert_identical(snap._slot("mean")[name], expected._slot("mean")[other])
    assert (snap.count, len(snap.weights)) == (expected.count, len(expected.weights))


@pytest.mark.filterwarnings("ignore:the checkpoint does not say")
def test_torch(tmp_path):
    model = torch.nn.Linear(3, 2)
    optimizer = lion_torch.from_rule(RULE, model.named_parameters(), foreach=False)
    optimizer.eval()
    audit = lion_torch.audit(optimizer, model, steps=3)
    for _ in range(3):
        optimizer.train()
        model(torch.ones(3)).square().sum().backward()
        optimizer.step()
        expected = lion_torch.snapshot(optimizer, model)
        optimizer.eval()
    assert audit.passed, str(audit)
    assert_same(lion_torch.snapshot(optimizer, model), expected)
    torch.save(
        {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "a.pt"
    )
    assert_same(convert(tmp_path / "a.pt"), expected)
    with pytest.raises(ValueError, match=r"eval mode.*call optimizer\.train\(\)"):
        lion_torch.restore(expected, optimizer, model, weights=True)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda x: x, keras.optimizers.LossScaleOptimizer])
def test_keras(tmp_path, wrap):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
    model.compile(wrap(optimizer := lion_tf.from_rule(RULE)), "mse", run_eagerly=True)
    model.fit(np.ones((3, 3)), np.ones((3, 2)), batch_size=1, verbose=0)
    model.save(tmp_path / "a.keras")
    found = lion_tf.snapshot(optimizer, model)
    with pytest.raises(ValueError, match=r"eval mode.*call optimizer\.train\(\)"):
        lion_tf.restore(found, optimizer, model, weights=True)
    optimizer.train()
    assert_same(found, expected := lion_tf.snapshot(optimizer, model))
    assert_same(convert(tmp_path / "a.keras"), expected)
