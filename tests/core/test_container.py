"""The file format."""

import json
import os
import signal
import struct
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from lion_core._files import container
from lion_core._files.container import MAX_HEADER_BYTES, VERSIONS, File, write
from lion_core._util.dtypes import SUPPORTED, to_numpy
from lion_core._util.strict_json import MAX_DEPTH

ONES = {"x": np.ones(3, np.float32)}
HEADER = {"kind": "trace", "version": 1, "complex": []}
VIEWS = {
    "plain": lambda x: x,
    "transposed": lambda x: x.T,
    "sliced": lambda x: x[::2, ::-1],
    "broadcast": lambda x: np.broadcast_to(x[0], (2, 6)),
    "0-d": lambda x: x[1, 1, ...],
    "scalar": lambda x: x[1, 2],
    "empty": lambda x: x[:0],
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file.safetensors"


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize("dtype", [*SUPPORTED, "int16", "int32", "int64", "bool"])
def test_a_round_trip_keeps_dtype_shape_and_bits(path, dtype):
    full = np.arange(-5, 19).reshape(4, 6) * (1 - 0.5j if "complex" in dtype else 1)
    tensors = {name: view(full.astype(to_numpy(dtype))) for name, view in VIEWS.items()}
    write(path, "snapshot", {"note": ["é", 1e-300, None]}, tensors)
    file = File(path, "snapshot")
    assert file.header["note"] == ["é", 1e-300, None]
    assert (set(file), len(file)) == (set(tensors), len(tensors))
    for name, tensor in tensors.items():
        assert (file[name].dtype, file[name].shape) == (tensor.dtype, tensor.shape), name
        assert file[name].tobytes() == tensor.tobytes(), name


def test_special_values_and_a_foreign_byte_order(path):
    x = np.float32([np.nan, -np.inf, -0.0, 1e-45])
    write(path, "trace", {}, {"x": x.astype(">f4")})
    assert File(path)["x"].tobytes() == x.tobytes()


def test_any_safetensors_reader_finds_pairs_of_reals_and_one_key(path):
    write(path, "vector", {"b": 1, "a": 2}, {"z": np.complex64([1 + 2j])})
    assert load_file(path)["z"].tolist() == [[1, 2]]
    data = path.read_bytes()
    metadata = json.loads(data[8 : 8 + struct.unpack("<Q", data[:8])[0]])["__metadata__"]
    assert metadata == {"lion-suite": '{"a":2,"b":1,"complex":["z"],"kind":"vector","version":1}'}


def test_equal_contents_give_equal_bytes(path):
    write(path, "trace", {"a": 1, "b": 2}, {"x": np.ones(1), "y": np.zeros(2)})
    first = path.read_bytes()
    write(path, "trace", {"b": 2, "a": 1}, {"y": np.zeros(2), "x": np.ones(1)})
    assert path.read_bytes() == first


def test_a_file_without_tensors(path):
    write(path, "trace", {}, {})
    assert "x" not in File(path)
    with pytest.raises(KeyError, match="x"):
        File(path)["x"]


def test_a_file_gets_the_usual_permissions(path):
    write(path, "trace", {}, ONES)
    path.with_name("other").touch()
    assert path.stat().st_mode == path.with_name("other").stat().st_mode


def test_a_file_is_replaced_and_never_written_in_place(path):
    write(path, "trace", {}, ONES)
    old = File(path)
    write(path, "trace", {}, {"x": np.zeros(3, np.float32)})
    assert (old["x"].sum(), File(path)["x"].sum()) == (3, 0)


@pytest.mark.parametrize(
    ("header", "tensors", "error", "message"),
    [
        ({"x": float("nan")}, ONES, ValueError, "JSON"),
        ({"x": nested(MAX_DEPTH)}, ONES, ValueError, "levels deep"),
        (None, ONES, ValueError, "bytes of metadata; the limit is"),
        ({}, {"x": np.array([None])}, OSError, "cannot write"),
    ],
)
def test_a_failed_write_leaves_the_old_file_and_nothing_else(path, header, tensors, error, message):
    write(path, "trace", {}, ONES)
    before = path.read_bytes()
    with pytest.raises(error, match=message):
        write(path, "trace", {"x": "x" * MAX_HEADER_BYTES} if header is None else header, tensors)
    assert path.read_bytes() == before
    assert os.listdir(path.parent) == [path.name]


def test_a_place_that_cannot_be_written_or_read_is_named(path):
    with pytest.raises(
        FileNotFoundError, match=r"cannot write .*file\.safetensors/x: No such file"
    ):
        write(path / "x", "trace", {}, ONES)
    with pytest.raises(FileNotFoundError, match=r"file\.safetensors"):
        File(path)


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_only_a_regular_file_is_replaced(path, make):
    make(path)
    with pytest.raises(FileExistsError, match="is not a regular file"):
        write(path, "trace", {}, ONES)
    assert not path.is_file()


def test_a_file_cut_at_any_byte_is_refused(path):
    write(path, "trace", {}, ONES)
    data = path.read_bytes()
    for length in range(len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(ValueError, match=r"file\.safetensors is .*truncated"):
            File(path)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"PK\x03\x04 a zip file, as torch.save writes", "not in the safetensors format"),
        (b'{"rule": "Lion", "lr": 1}', "not in the safetensors format"),
        (struct.pack("<Q", MAX_HEADER_BYTES + 1) + b"{", "bytes of metadata; the limit is"),
    ],
)
def test_a_foreign_or_oversized_file_is_refused(path, data, message):
    path.write_bytes(data)
    with pytest.raises(ValueError, match=message):
        File(path)


@pytest.mark.parametrize(
    ("header", "message"),
    [
        (None, "not one of lion-suite's"),
        ("{", "header is not valid JSON"),
        ("[]", "no kind and version"),
        (HEADER | {"version": True}, "no kind and version"),
        (HEADER | {"version": VERSIONS["trace"] + 1}, "newer than .* upgrade"),
        (HEADER | {"kind": "future"}, "'future' file .* upgrade"),
        (HEADER | {"kind": "vector"}, "is a vector file, not a trace file"),
        (HEADER | {"complex": [1]}, "does not list the complex tensors"),
        (HEADER | {"complex": ["x"]}, "'x' does not hold pairs of reals"),
        (HEADER | {"x": nested(MAX_DEPTH)}, f"more than {MAX_DEPTH} levels deep"),
        pytest.param("[" * 10**6, f"more than {MAX_DEPTH} levels deep", id="very deep"),
    ],
)
def test_a_bad_header_is_refused(path, header, message):
    text = json.dumps(header) if isinstance(header, dict) else header
    save_file(ONES, path, text and {"lion-suite": text})
    with pytest.raises(ValueError, match=message):
        File(path, "trace")["x"]


def test_the_deepest_legal_header_is_read(path):
    write(path, "trace", {"x": nested(MAX_DEPTH - 1)}, ONES)
    assert File(path).header["x"] == nested(MAX_DEPTH - 1)


@pytest.mark.parametrize("mode", [0o600, 0o444, 0o664])
def test_a_file_that_is_replaced_keeps_its_mode(path, mode):
    write(path, "trace", {}, ONES)
    path.chmod(mode)
    write(path, "trace", {"new": 1}, ONES)
    assert (path.stat().st_mode & 0o777, File(path).header["new"]) == (mode, 1)


def test_a_link_is_followed_and_stays(path):
    link = path.with_name("latest")
    link.symlink_to(path.name)
    for number in range(2):  # At first it dangles.
        write(link, "trace", {"number": number}, ONES)
        assert (link.is_symlink(), File(path).header["number"]) == (True, number)


def test_a_link_to_itself_is_refused(path):
    path.symlink_to(path.name)
    with pytest.raises(OSError, match="cannot write"):
        write(path, "trace", {}, ONES)
    assert path.is_symlink()


KILLED = """
import resource, signal, sys, numpy
from lion_core._files import container
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
container.write(sys.argv[1], "trace", {}, {"x": numpy.ones(1000)})
"""


def test_killed_saves_leave_the_old_file_and_do_not_pile_up(path):
    """The system ends each process in the middle of its write."""
    write(path, "trace", {}, ONES)
    before, left = path.read_bytes(), []
    for target in (path, path.with_name("another")):
        done = subprocess.run([sys.executable, "-B", "-c", KILLED, target], check=False)
        assert done.returncode == -signal.SIGXFSZ
        left.append(len(list(path.parent.rglob("*"))))
    assert path.read_bytes() == before
    assert left[0] == left[1] > 1
    write(path, "trace", {}, ONES)
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("name", ["file.safetensors", "another"])
@pytest.mark.parametrize("moment", ["save_file", "_raw_header"])
def test_two_saves_into_one_folder_at_once_both_succeed(path, name, moment, monkeypatch):
    original = getattr(container, moment)

    def overtaken(*arguments):
        monkeypatch.undo()
        write(path.with_name(name), "trace", {"by": "second"}, ONES)
        return original(*arguments)

    monkeypatch.setattr(container, moment, overtaken)
    write(path, "trace", {"by": "first"}, ONES)
    found = {each.name: File(each).header["by"] for each in path.parent.iterdir()}
    assert found == {name: "second", path.name: "first"}


def test_an_interrupted_save_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    write(path, "trace", {"by": "first"}, ONES)
    monkeypatch.setattr(os, "fsync", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        write(path, "trace", {"by": "second"}, ONES)
    assert (os.listdir(path.parent), File(path).header["by"]) == ([path.name], "first")


def raw_file(tensors, metadata=HEADER):
    """`tensors` is the text of their entries. Four bytes of data follow."""
    text = metadata if isinstance(metadata, str) else json.dumps(metadata)
    header = f'{{"__metadata__":{json.dumps({"lion-suite": text})},{tensors}}}'.encode()
    return struct.pack("<Q", len(header)) + header + bytes(4)


def entry(name="x", dtype="F32", shape=(1,)):
    about = {"dtype": dtype, "shape": shape, "data_offsets": [0, 4]}
    return f"{json.dumps(name)}:{json.dumps(about)}"


ODD = "\x1b[2J\n" * 10**4
ODD_FILES = {
    "has 'kind' twice": raw_file(entry(), '{"kind":"vector",' + json.dumps(HEADER)[1:]),
    "has 'a' twice": raw_file(entry(), '{"in":[{"a":1,"a":2}],' + json.dumps(HEADER)[1:]),
    "has 'x' twice": raw_file(f"{entry(dtype='I32')},{entry()}"),
    "upgrade": raw_file(entry(), HEADER | {"kind": ODD}),
    "is damaged: .*variant": raw_file(entry(dtype=ODD)),
    "pairs of reals": raw_file(entry(ODD), HEADER | {"complex": [ODD]}),
    "dtype": raw_file(entry(dtype="F8_E4M3", shape=[4])),
    "is damaged": raw_file(entry(shape=[1] * 100)),
}


@pytest.mark.parametrize("message", ODD_FILES)
def test_an_odd_file_is_refused_in_one_short_line_of_text(path, message):
    path.write_bytes(ODD_FILES[message])
    with pytest.raises(ValueError, match=message) as caught:
        dict(File(path))
    assert str(caught.value).isprintable()
    assert len(str(caught.value)) < 1000


def test_a_pipe_is_not_read(path):
    os.mkfifo(path)
    writer = os.open(path, os.O_RDWR)
    os.write(writer, raw_file(entry())[:8] + b"not ours")
    with pytest.raises(ValueError, match="is a pipe"):
        File(path)
    os.close(writer)
