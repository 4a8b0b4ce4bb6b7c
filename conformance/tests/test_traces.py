"""The trace's folder: windows, earlier traces, a killed run, and damage."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from conformance.tests.traces import cli, noise, recording, run
from lion_core._files import container
from lion_porting.trace import Observed, Trace
from lion_porting.trace.files import step_path


@pytest.mark.parametrize(
    ("window", "kept"),
    [
        ({"start": 3, "stop": 4}, [3, 4]),
        ({"last": 2}, [5, 6]),
        ({"stop": 4, "last": 9}, [1, 2, 3, 4]),
    ],
)
def test_a_window_keeps_its_steps_and_the_first_weights(tmp_path, window, kept):
    trace = Trace(run(tmp_path, **window))
    assert [loaded.step.number for loaded in trace] == kept
    assert list(trace.step(kept[0]).slots) == ["exp_avg", "exp_avg_sq"]
    np.testing.assert_array_equal(trace.start.weights["w"], noise(0)["w"])


def test_later_steps_hold_no_weights_twice(tmp_path):
    step = Trace(run(tmp_path)).step(2)
    assert (step.whole, list(step.before), step.slots) == (False, [], {})


@pytest.mark.parametrize(
    "window", [{"start": 0}, {"last": 0}, {"start": 3, "stop": 2}, {"last": 1.5}]
)
def test_a_bad_window_is_refused(tmp_path, window):
    with pytest.raises((TypeError, ValueError), match=list(window)[-1]):
        recording(tmp_path / "trace", **window)
    assert not (tmp_path / "trace").exists()


def test_an_earlier_trace_is_replaced_only_on_request(tmp_path):
    run(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        recording(tmp_path)
    assert len(Trace(tmp_path).numbers) == 6
    assert len(Trace(run(tmp_path, steps=2, overwrite=True)).numbers) == 2
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_recording_that_was_taken_over_writes_no_more(tmp_path):
    old = recording(tmp_path)
    run(tmp_path, steps=2, overwrite=True)
    with pytest.warns(UserWarning, match="took it over"):
        old._add(0, {"x": Observed(np.ones(1), None, None, None, 0, {})}, {"x": np.ones(1)})
    assert [list(loaded.after) for loaded in Trace(tmp_path)] == [["w", "b"]] * 2


def test_a_killed_run_leaves_its_finished_steps(tmp_path, capsys):
    killed, shapes = tmp_path / "killed", {"w": (20_000,)}
    call = f"run({str(killed)!r}, steps=10**6, shapes={shapes})"
    code = f"from conformance.tests.traces import run; {call}"
    env = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    with subprocess.Popen([sys.executable, "-c", code], env=env) as process:
        while process.poll() is None and not step_path(killed, 3).exists():
            time.sleep(0.01)
        process.kill()
    steps = len(Trace(killed).numbers)
    assert steps >= 3
    whole = run(tmp_path / "whole", steps=steps, shapes=shapes)
    assert cli(capsys, "diff", killed, whole, "--identical")[0] == 0


def test_stray_files_do_no_harm(tmp_path, capsys):
    run(tmp_path)
    for name in (".DS_Store", "._step-000000001.safetensors", "Thumbs.db", ".1f.partial"):
        (tmp_path / name).write_bytes(b"\0junk")
    assert cli(capsys, "inspect", tmp_path, "--json")[1]["steps"] == 6


def rewrite(path, drop=None, **fields):
    file = container.File(path)
    arrays = {key: np.array(array) for key, array in file.items() if key != drop}
    container.write(path, "trace", file.header | fields, arrays)


def replace_bytes(path, change):
    path.write_bytes(change(path.read_bytes()))


DAMAGE = {
    "step 3 is missing": lambda path: path.unlink(),
    "truncated": lambda path: replace_bytes(path, lambda data: data[:-9]),
    "checksum": lambda path: replace_bytes(path, lambda data: data[:-4] + b"\1\2\3\4"),
    "newer": lambda path: replace_bytes(
        path, lambda d: d.replace(b'version\\":1', b'version\\":9')
    ),
    "not a lion-suite file": lambda path: path.write_text("some words, and not a tensor"),
    "holds step 4": lambda path: shutil.copy(step_path(path.parent, 4), path),
    "another run": lambda path: rewrite(path, run="other"),
    "disagree about 'grads/w'": lambda path: rewrite(path, drop="grads/w"),
    "'tensors' in its header": lambda path: rewrite(path, tensors=7),
    "rule that is not listed": lambda path: rewrite(path, rules=[]),
    "lacks the steps before step 2": lambda path: step_path(path.parent, 1).unlink(),
    "is not a trace": lambda path: (path.parent / "start.safetensors").unlink(),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_gets_one_clear_message(tmp_path, capsys, message):
    DAMAGE[message](step_path(run(tmp_path / "a", steps=4), 3))
    for command in (["inspect", tmp_path / "a"], ["diff", tmp_path / "a", tmp_path / "a"]):
        code, error = cli(capsys, *command)
        assert code == 2
        assert message in error.splitlines()[-1]
