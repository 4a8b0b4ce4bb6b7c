"""What `convert` may replace, and what it says of a file that is no checkpoint."""

import gzip
import json
import os
import pickle
import shutil
import tarfile
import zipfile

import h5py
import numpy as np
import pytest
import torch
from flax import serialization
from safetensors.torch import save_file

import lion_torch
from lion_conformance import convert
from lion_core import Snapshot
from lion_core._files import container
from tests.convert.support import refusal
from tests.support.command import main

LFS = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'4d' * 32}\nsize 12345\n"
WEIGHTS = {"weight": torch.ones(2, 3)}


@pytest.fixture
def checkpoint(tmp_path):
    """With the run's own snapshot beside it."""
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.AdamW(model.named_parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    lion_torch.snapshot(optimizer, model).save(tmp_path / "live.safetensors")
    tree = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(tree, tmp_path / "epoch1.pt")
    return tmp_path / "epoch1.pt"


def cli(capsys, *arguments):
    capsys.readouterr()
    return main(list(map(str, arguments))), capsys.readouterr().err


@pytest.mark.parametrize("name", ["epoch2.pt", "model.safetensors", "live.safetensors"])
def test_anothers_file_needs_force(checkpoint, capsys, name):
    shutil.copy(checkpoint, checkpoint.with_name("epoch2.pt"))
    save_file(WEIGHTS, checkpoint.with_name("model.safetensors"))
    out = checkpoint.with_name(name)
    before = out.read_bytes()
    code, error = cli(capsys, "convert", checkpoint, out)
    with pytest.raises(ValueError, match="did not write it"):
        convert(checkpoint, out)
    assert (code, out.read_bytes()) == (2, before)
    assert "--force" in error
    assert cli(capsys, "convert", checkpoint, out, "--force")[0] == 0
    assert cli(capsys, "convert", checkpoint, out)[0] == 0
    assert Snapshot.load(out).count == 1


def test_no_input_is_replaced_even_by_force(checkpoint, capsys):
    names, weights, soft, hard = map(checkpoint.with_name, ("names", "w.safetensors", "s", "h"))
    names.write_text(json.dumps(["weight", "bias"]))
    save_file(torch.load(checkpoint)["model"], weights)
    soft.symlink_to(checkpoint)
    os.link(checkpoint, hard)
    for out in (checkpoint, names, weights, soft, hard):
        before, options = out.read_bytes(), ["--names", names, "--weights", weights, "--force"]
        assert "is an input" in cli(capsys, "convert", checkpoint, out, *options)[1]
        assert out.read_bytes() == before


def test_nor_is_a_file_that_a_checkpoints_folder_links_to(checkpoint):
    (folder := checkpoint.with_name("revision")).mkdir()
    (folder / "optimizer.pt").symlink_to(checkpoint)
    with pytest.raises(ValueError, match=r"is part of .*revision"):
        convert(folder, checkpoint, force=True)


def in_archive(kind, mode):
    def make(path):
        torch.save(WEIGHTS, inner := path.with_name("inner.pt"))
        with kind(path, mode) as archive:
            (archive.add if kind is not zipfile.ZipFile else archive.write)(inner, "inner.pt")

    return make


def by_file(save):
    def make(path):
        with path.open("wb") as file:
            save(file)

    return make


SOUND = {
    "safetensors file": lambda path: save_file(WEIGHTS, path),
    "Git LFS pointer": lambda path: path.write_text(LFS),
    "git-annex pointer": lambda path: path.write_text("/annex/objects/SHA256E-s1--4d.pt\n"),
    "web page": lambda path: path.write_text("\n<!DOCTYPE html>\n<html>Sign in</html>"),
    "JSON text": lambda path: path.write_text('["abc", {"a": 1}]', "utf-16"),
    " text": lambda path: path.write_text("lr: 1\n"),
    "HDF5": lambda path: h5py.File(path, "w").close(),
    "Python pickle": lambda path: path.write_bytes(pickle.dumps({"step": 1})),
    "before 1.6": lambda path: torch.save(WEIGHTS, path, _use_new_zipfile_serialization=False),
    "MessagePack": lambda path: path.write_bytes(serialization.to_bytes({"w": np.ones(2)})),
    "NumPy array": by_file(lambda file: np.save(file, np.ones(2))),
    "(npz|zip)": by_file(lambda file: np.savez(file, w=np.ones(2))),
    "gzip": lambda path: path.write_bytes(gzip.compress(b"data")),
    "tar archive": in_archive(tarfile.open, "w"),
    "zip archive": in_archive(zipfile.ZipFile, "w"),
    "format": lambda path: path.write_bytes(bytes(range(256))),
}


@pytest.mark.parametrize("name", ["file.pt", "file.safetensors", "file.keras"])
@pytest.mark.parametrize("what", SOUND)
def test_a_sound_file_is_called_what_it_is(tmp_path, checkpoint, what, name):
    SOUND[what](path := tmp_path / name)
    readers = [convert, Snapshot.load]
    if what != "safetensors file":
        readers.append(lambda path: convert(checkpoint, weights=path))
    for read in readers:
        with pytest.raises(ValueError, match=what) as caught:
            read(path)
        assert not {"damaged", "truncated", "sound"} & {*str(caught.value).replace(":", "").split()}


@pytest.mark.parametrize(
    "names",
    [
        "optimizer.pt scheduler.pt trainer_state.json training_args.bin model.safetensors",
        ".metadata __0_0.distcp",
        "_METADATA manifest.ocdbt",
        "config.json model.weights.h5",
        "config.json model.safetensors",
    ],
)
def test_a_folder_of_pointers(tmp_path, capsys, names):
    (folder := tmp_path / "clone").mkdir()
    for name in names.split():
        (folder / name).write_text("{}" if name.endswith((".json", "METADATA")) else LFS)
    assert "git lfs pull" in refusal(capsys, folder)


def test_a_model_or_a_snapshot_is_no_checkpoint(checkpoint, capsys):
    assert "snapshot file of" in refusal(capsys, checkpoint.with_name("live.safetensors"))
    (folder := checkpoint.with_name("model")).mkdir()
    (folder / "config.json").write_text("{}")
    save_file(WEIGHTS, folder / "model.safetensors")
    assert "without its optimizer's state" in refusal(capsys, folder)


def test_a_rule_that_is_not_loaded_leaves_a_file_sound(checkpoint):
    file = container.File(path := checkpoint.with_name("live.safetensors"))
    container.write(path, "snapshot", file.header | {"rule": {"rule": "mylab.Own"}}, dict(file))
    with pytest.raises(ValueError, match=r"safetensors cannot be read here: unknown rule"):
        Snapshot.load(path)
