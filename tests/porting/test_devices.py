"""A restore spreads the state as the parameters are spread, and a snapshot gathers it again."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import keras
import pytest
import tensorflow as tf
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from lion_core import AdamW, NAdam, Snapshot
from tests.support.identical import assert_identical

from .network import JaxRun, KerasRun, TorchRun, assert_same_weights, distance, random_tensors

pytestmark = pytest.mark.filterwarnings("error:the restored run")

RULE = AdamW(0.05)
ALONE = "the framework had started with one device: run tests/porting by itself"


@pytest.fixture
def home():
    return TorchRun.ours(RULE).train(0, 3)


def assert_same_state(run, home):
    back = TorchRun.ours(RULE, run.weights).restore(run.snapshot())
    assert_same_weights(back.train(4, 5).weights, home.train(4, 5).weights)


def test_jax_sharding(home):
    if jax.device_count() < 2:
        pytest.skip(ALONE)
    run, mesh = JaxRun.ours(RULE, home.weights), Mesh(jax.devices()[:2], ("x",))

    def sharded(x):
        return jax.device_put(x, NamedSharding(mesh, PartitionSpec(*[None] * (x.ndim - 1), "x")))

    run.params = jax.tree.map(sharded, run.params)
    shardings = jax.tree.map(lambda x: x.sharding, run.params)
    run.restore(home.snapshot(), weights=True)
    for tree in (run.params, *run.state.slots.values()):
        assert jax.tree.map(lambda x: x.sharding, tree) == shardings
    assert_same_state(run.train(3, 4), home.train(3, 4))


@pytest.mark.parametrize("stock", [False, True])
def test_mirrored_strategy(stock, home):
    devices = tf.config.list_logical_devices("CPU")
    if len(devices) < 2:
        pytest.skip(ALONE)
    strategy = tf.distribute.MirroredStrategy(devices)
    with strategy.scope():
        adamw = keras.optimizers.AdamW(0.05, 0.01, epsilon=1e-8)
        run = KerasRun(adamw, home.weights) if stock else KerasRun.ours(RULE, home.weights)
    run.restore(home.snapshot(), accept=["bias_correction"])
    for variable in run.optimizer.variables:
        if variable.name != "stamp":
            first, second = strategy.experimental_local_results(variable.value)
            assert_identical(first.numpy(), second.numpy())
    halves = {name: grad / 2 for name, grad in random_tensors(3).items()}
    tf.function(lambda: strategy.run(lambda: run.step(halves)), autograph=False)()
    if stock:
        assert distance(run.weights, home.train(3, 4).weights) < 1e-4
    else:
        assert_same_state(run, home.train(3, 4))


def test_dtensor(tmp_path):
    """The ranks are gloo processes on the loopback. The embedding's shards are uneven."""
    rule = NAdam(0.05)  # It has a small slot too.
    home = TorchRun.ours(rule).train(0, 3)
    home.snapshot().save(tmp_path / "before")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    subprocess.run(
        [sys.executable, "-m", "tests.porting.sharded_ranks", tmp_path],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"},
        timeout=300,
        check=True,
    )
    home.step(home.weights)
    assert (tmp_path / "after-0").read_bytes() == (tmp_path / "after-1").read_bytes()
    back = TorchRun.ours(rule, home.weights).restore(Snapshot.load(tmp_path / "after-0"))
    assert_same_weights(back.train(4, 5).weights, home.train(4, 5).weights)
