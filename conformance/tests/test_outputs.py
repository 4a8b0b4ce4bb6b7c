"""No command replaces an input, nor without `--force` a file that it did not write."""

import errno
import os
from unittest.mock import Mock

import pytest
from PIL import Image

from lion_core import SGD
from tests.support.command import main

from .traces import run


def cli(capsys, *arguments):
    capsys.readouterr()
    return main(list(map(str, arguments))), capsys.readouterr().err


@pytest.fixture
def plot(tmp_path, capsys):
    trace = run(tmp_path / "a", SGD(), 1)
    return lambda path, *options: cli(capsys, "diff", trace, trace, "--plot", path, *options)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("suffix", ["png", "svg", "pdf"])
def test_a_plot_replaces_only_an_unedited_plot(tmp_path, plot, suffix):
    path = tmp_path / f"gaps.{suffix}"
    assert plot(path)[0] == plot(path)[0] == 0
    if suffix == "png":
        with Image.open(path) as picture:
            picture.verify()
    for other in (path.read_bytes() + b"\n", b"a figure of my paper"):
        path.write_bytes(other)
        code, error = plot(path)
        assert (code, path.read_bytes()) == (2, other)
        assert "--force" in error


def test_a_plot_is_no_input_and_is_written_whole(tmp_path, plot, monkeypatch):
    mapping, link = tmp_path / "mapping.svg", tmp_path / "link.svg"
    mapping.write_text("{}")
    link.symlink_to(tmp_path / "a" / "start.safetensors")
    for path in (mapping, link):
        assert "is an input" in plot(path, "--mapping", mapping, "--force")[1]
    monkeypatch.setattr(os, "fsync", Mock(side_effect=OSError(errno.ENOSPC, "No space left")))
    assert "No space left" in plot(mapping, "--force")[1]
    assert mapping.read_text() == "{}"


def test_vectors_replace_only_vectors(tmp_path, capsys):
    save = ["check", "--save", tmp_path, "--vector", "sgd-zeros", "lion-zeros"]
    result, sums = tmp_path / "sgd-zeros.safetensors", tmp_path / "SHA256SUMS"
    result.write_bytes(b"a result of my program")
    assert "did not write it" in cli(capsys, *save)[1]
    assert os.listdir(tmp_path) == [result.name]
    assert cli(capsys, *save, "--force")[0] == cli(capsys, "inspect", result)[0] == 0
    assert "--force" in cli(capsys, *save)[1]
    sums.unlink()  # As an interrupted save leaves it.
    assert cli(capsys, *save)[0] == 0
    assert "is an input" in cli(capsys, *save, "--force", "--known-failures", sums)[1]
