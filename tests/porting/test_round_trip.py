"""A run goes torch -> JAX -> Keras -> torch in mid-run, and ends where it would have at home."""

import runpy
from pathlib import Path

import jax.numpy as jnp
import keras
import optax
import pytest
import torch

import lion_core
from lion_core import Clip, NoDecay, Schedule, Snapshot
from tests.support.rules import BUILT_IN

from .network import JaxRun, KerasRun, TorchRun, assert_same_weights, distance

pytestmark = pytest.mark.filterwarnings("error:the restored run")

# The moves come after steps 3, 6 and 9: within the warm-up, and twice within the cosine.
RECIPE = {
    "lr": 0.05,
    "weight_decay": 0.1,
    "schedule": Schedule("cosine", 14, warmup_steps=4),
}
EVERY_SLOT = {
    "Lamb": {"no_decay": NoDecay(max_rank=1)},
    "SGD": {"momentum": 0.9, "dampening": 0.25, "clip": Clip(global_norm=5.0)},
    "Adam": {"amsgrad": True},
    "Adafactor": {"momentum": 0.5},
    "Adagrad": {"lr_decay": 0.1},
    "RMSprop": {"momentum": 0.9, "centered": True},
}


def travel(run, stations, path):
    """Three steps in each place. Only the weights are ported by hand."""
    run.train(0, 3)
    for at, station in enumerate(stations, 1):
        run.snapshot().save(path)
        run = station(run.weights).restore(Snapshot.load(path)).train(3 * at, 3 * at + 3)
    return run.weights


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", BUILT_IN)
def test_every_rule_ends_identical(name, tmp_path):
    rule = BUILT_IN[name](**RECIPE, **EVERY_SLOT.get(name, {}))
    if name == "Muon":
        rule = lion_core.Partition.muon(["tokens|[Ee]mbed"], rule)
    if name == "Adafactor":  # A convolution's last two axes are others in each framework.
        rule = lion_core.Partition([lion_core.Part(rule.replace(factor="none"), min_rank=3), rule])
    stations = [lambda w, kind=kind: kind.ours(rule, w) for kind in (JaxRun, KerasRun, TorchRun)]
    moved = travel(TorchRun.ours(rule), stations, tmp_path / "run.safetensors")
    assert_same_weights(moved, TorchRun.ours(rule).train(0, 12).weights)


def test_bfloat16_weights_keep_their_carried_error(tmp_path):
    rule = lion_core.Lion(**{**RECIPE, "lr": 1e-3}, slot_dtype="bfloat16")
    stations = [
        lambda w: JaxRun.ours(rule, w, dtype=jnp.bfloat16),
        lambda w: KerasRun.ours(rule, w, dtype="bfloat16"),
        lambda w: TorchRun.ours(rule, w, dtype=torch.bfloat16),
    ]
    moved = travel(TorchRun.ours(rule, dtype=torch.bfloat16), stations, tmp_path / "run")
    assert_same_weights(moved, TorchRun.ours(rule, dtype=torch.bfloat16).train(0, 12).weights)


def warm_up_and_cosine(optimizer):
    schedulers = torch.optim.lr_scheduler
    phases = [
        schedulers.LinearLR(optimizer, 0.25, total_iters=4),
        schedulers.CosineAnnealingLR(optimizer, 10),
    ]
    return schedulers.SequentialLR(optimizer, phases, [4])


def stock_adamw(*weights):
    def make(params):
        return torch.optim.AdamW(params, lr=0.05, weight_decay=0.1)

    return TorchRun(make, *weights, schedule=warm_up_and_cosine)


def test_stock_adamw_at_both_ends_ends_close(tmp_path):
    schedule = Schedule("cosine", 14, warmup_steps=4, start=0.25)
    rule = lion_core.AdamW(lr=0.05, weight_decay=0.1, schedule=schedule, like="torch")
    stations = [lambda w: JaxRun.ours(rule, w), lambda w: KerasRun.ours(rule, w), stock_adamw]
    home = stock_adamw().train(0, 12).weights
    assert distance(travel(stock_adamw(), stations, tmp_path / "run"), home) < 2e-5

    without_state = stock_adamw(stock_adamw().train(0, 9).weights).train(9, 12).weights
    assert distance(without_state, home) > 0.1


def test_stock_adamw_all_the_way_ends_close(tmp_path):
    """Keras's eps comes before the bias correction, but it is tiny beside these gradients."""
    in_optax = optax.warmup_cosine_decay_schedule(0.0125, 0.05, 4, 14)
    rule = lion_core.AdamW(weight_decay=0.1, like="optax")
    in_keras = keras.optimizers.schedules.CosineDecay(
        0.0125, 10, warmup_target=0.05, warmup_steps=4
    )

    first = stock_adamw().train(0, 3)
    second = JaxRun(
        optax.adamw(in_optax, weight_decay=0.1), rule, first.weights, learning_rate=in_optax
    )
    second.restore(first.snapshot()).train(3, 6)
    third = KerasRun(keras.optimizers.AdamW(in_keras, 0.1, epsilon=1e-8), second.weights)
    with pytest.raises(
        ValueError, match="bias_correction is 'moments' in the snapshot and 'lr' here"
    ):
        third.restore(second.snapshot())
    third.restore(second.snapshot(), accept=["bias_correction"]).train(6, 9)
    last = stock_adamw(third.weights).restore(third.snapshot(), accept=["bias_correction"])
    assert distance(last.train(9, 12).weights, stock_adamw().train(0, 12).weights) < 5e-5


def test_the_example_ends_close_only_with_the_snapshot(monkeypatch, capsys):
    examples = Path(__file__).parents[2] / "examples"
    monkeypatch.syspath_prepend(examples)
    runpy.run_path(str(examples / "port.py"), run_name="__main__")
    _, *lines = capsys.readouterr().out.splitlines()
    restored, fresh = (float(line.split()[-1]) for line in lines)
    assert restored < 1e-3
    assert fresh > 0.5
