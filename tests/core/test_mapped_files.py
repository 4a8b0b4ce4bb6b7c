"""Saving over what is loaded, where a mapped file cannot be replaced or removed, as on Windows."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

from conformance.tests.traces import FIXTURES, RULE, run
from lion_core import Snapshot
from lion_core._files import container
from lion_porting.trace import Trace

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/maps")


def is_mapped(path):
    return f"{os.path.realpath(path)}\n" in Path("/proc/self/maps").read_text()


@pytest.fixture(autouse=True)
def as_on_windows(monkeypatch):
    def refusing(function):
        def call(*paths, **options):
            if any(map(is_mapped, paths)):
                raise PermissionError(13, "Access is denied")
            return function(*paths, **options)

        return call

    for name in ("replace", "unlink"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))


@pytest.fixture
def path(tmp_path):
    Snapshot.load(FIXTURES / "snapshot-v1.safetensors").save(tmp_path / "run.safetensors")
    return tmp_path / "run.safetensors"


def contents(arrays):
    return {name: (x.dtype, x.shape, x.tobytes()) for name, x in arrays.items()}


def test_loaded_snapshots_outlive_a_save_over_their_file(path):
    link = path.with_name("latest")
    link.symlink_to(path)
    snap, other = Snapshot.load(path), Snapshot.load(link)
    assert is_mapped(path)
    before = contents(snap._arrays)
    snap.save(path, slot_dtype="bfloat16")
    assert contents(snap._arrays) == contents(other._arrays) == before
    assert contents(Snapshot.load(path)._arrays) != before


def test_only_that_file_is_taken_into_memory_and_each_read_is_still_a_copy(path):
    elsewhere = path.with_name("elsewhere")
    container.write(elsewhere, "trace", {}, {"x": np.ones(3)})
    snap, file = Snapshot.load(path), container.File(elsewhere)
    container.write(elsewhere, "trace", {}, {"x": np.zeros(3)})
    file["x"][:] = 5
    assert file["x"].tolist() == [1, 1, 1]
    assert is_mapped(path)
    assert snap.weights


def test_a_file_that_someone_else_maps_is_left_whole(path):
    before = path.read_bytes()
    with safe_open(path, framework="numpy"), pytest.raises(PermissionError, match="cannot write"):
        Snapshot.load(path).save(path, slot_dtype="bfloat16")
    assert (path.read_bytes(), os.listdir(path.parent)) == (before, [path.name])


def test_a_trace_is_recorded_over_one_that_is_being_read(tmp_path):
    old = Trace(run(tmp_path))
    step = old.step(2)
    before = contents(step.weights), contents(old.start.weights)
    run(tmp_path, RULE.replace(lr=1.0), steps=3, overwrite=True)
    assert (contents(step.weights), contents(old.start.weights)) == before
    assert contents(Trace(tmp_path).step(2).weights) != before[0]


def test_a_step_that_is_being_read_can_leave_the_window(tmp_path):
    held = []
    run(tmp_path, last=2, alter=lambda step, *_: step == 2 and held.append(Trace(tmp_path).step(1)))
    assert list(Trace(tmp_path).numbers) == [5, 6]
    assert held[0].weights["w"].shape == (6, 5)
