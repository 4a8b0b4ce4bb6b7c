"""Snapshots and traces of many tensors: the work is linear, and a trace's files are safe."""

import jax.numpy as jnp
import keras
import numpy as np
import pytest
import torch

import lion_jax
import lion_tf
import lion_torch
from lion_core import Lion, Snapshot
from lion_core._files import container
from lion_porting.trace import Observed, Recording, Trace

from .work import lines_run

RULE = Lion()


def restorer(kind, arrays):
    if kind == "torch":
        model = {name: torch.tensor(array) for name, array in arrays.items()}
        optimizer = lion_torch.from_rule(RULE, model.values())
        return lambda snap: lion_torch.restore(snap, optimizer, model)
    if kind == "keras":
        model = {name: keras.Variable(array) for name, array in arrays.items()}
        return lambda snap: lion_tf.restore(snap, lion_tf.from_rule(RULE), model)
    params = {name: jnp.asarray(array) for name, array in arrays.items()}
    state = lion_jax.from_rule(RULE).init(params)
    return lambda snap: lion_jax.restore(snap, state, params, RULE)


@pytest.mark.sampled
@pytest.mark.parametrize("kind", ["torch", "keras", "jax"])
@pytest.mark.parametrize("scale", [0, 1], ids=["zeros", "distinct"])
def test_saving_and_restoring_grow_linearly(kind, scale, tmp_path):
    def work(count):
        arrays = {f"w{at}": scale * np.float32([1000 + at, 1]) for at in range(count)}
        model = {name: torch.tensor(array) for name, array in arrays.items()}
        optimizer, restore = lion_torch.from_rule(RULE, model.values()), restorer(kind, arrays)

        def move():
            lion_torch.snapshot(optimizer, model).save(tmp_path / "run")
            restore(Snapshot.load(tmp_path / "run"))

        return lines_run(move)[0]

    work(1)  # It builds the rule's program.
    assert work(80) < 4.4 * work(20)


def recording(folder, overwrite=False):
    return Recording(folder, "torch", "", start=1, stop=None, last=None, overwrite=overwrite)


def add_step(run, count=0, rules=(RULE,)):
    zeros = np.zeros(2, np.float32)
    tensors = {f"w{at}": Observed(zeros, zeros, rule, None, 0, {}) for at, rule in enumerate(rules)}
    run._add(count, tensors, dict.fromkeys(tensors, zeros))


def test_a_trace_with_a_rule_for_each_tensor_grows_linearly(tmp_path, monkeypatch):
    compared, equal = [], Lion.__eq__
    monkeypatch.setattr(Lion, "__eq__", lambda a, b: compared.append(a) or equal(a, b))

    def work(count):
        folder, rules = tmp_path / str(count), [Lion(1 / (1 + at)) for at in range(count)]
        lines, _ = lines_run(lambda: (add_step(recording(folder), 0, rules), list(Trace(folder))))
        return lines

    assert work(80) < 4.4 * work(20)
    assert len(compared) < 400


def test_a_private_trace_stays_private_and_a_killed_step_is_cleared(tmp_path):
    add_step(recording(tmp_path))
    for path in tmp_path.iterdir():
        path.chmod(0o600)
    (tmp_path / ".lion-suite.partial").mkdir()
    (tmp_path / ".lion-suite.partial" / ".tmp1").touch()
    run = recording(tmp_path, overwrite=True)
    for count in range(2):
        add_step(run, count)
    assert [path.stat().st_mode & 0o777 for path in tmp_path.iterdir()] == [0o600] * 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"slots": ["m"] * 33}, "33 slots; the limit is 32"),
        ({"rules": [{"rule": "Lion"}] * 33}, "more rules or tensors than it holds"),
        ({"part": "\x1b[2J\n" * 10**4}, "not a step"),
    ],
)
def test_an_odd_step_is_refused_in_one_short_line_of_text(change, message, tmp_path):
    add_step(recording(tmp_path))
    file = container.File(tmp_path / "step-000000001.safetensors")
    container.write(file.path, "trace", file.header | change, file)
    with pytest.raises(ValueError, match=message) as caught:
        list(Trace(tmp_path))
    assert str(caught.value).isprintable()
    assert len(str(caught.value)) < 1000
