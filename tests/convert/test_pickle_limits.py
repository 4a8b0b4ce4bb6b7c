"""Pickles that stand for far more than their size, in a process with little memory and time."""

import argparse
import os
import pickle
import struct
import subprocess
import sys
import zipfile

import pytest

from lion_porting.convert import pickle_limits, pickles

CAPPED = """
import resource, sys
from tests.support.command import main
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**28,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
sys.exit(main(["convert", *sys.argv[1:]]))
"""
LIST = b"](" + b"N" * 10**5 + b"eq\1"
TEXT = b"X" + struct.pack("<I", 10**6) + b"a" * 10**6 + b"q\1"
slow = pytest.mark.slow


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(
    ("body", "message"),
    [
        pytest.param(b"})" + b"q\0h\0\x86" * 64 + b"Ns", "values", id="shared tuples as a key"),
        pytest.param(b"})" + b"\x85" * 300_000 + b"Ns", "1000 levels", id="a deep key"),
        pytest.param(b"](" + b"}" * 5 * 10**6 + b"e", "objects", id="empty dicts"),
        *(
            pytest.param(body, message, id=name, marks=slow)
            for name, body, message in [
                ("shared by DUP", b"()" + b"2\x86" * 64 + b"\x91", "values"),
                ("deep lists", b"]" * 300_000 + b"a" * 299_999, "levels"),
                ("deep objects", b"ca\nb\nq\0" + b"h\0)\x81" * 5000 + b"b" * 4999, "levels"),
                ("copies", LIST + b"ctorch\nSize\nq\2(" + b"h\2h\1\x85R" * 10**4 + b"l", "values"),
                (
                    "text",
                    TEXT + b"c_codecs\nencode\nq\2(" + b"h\2h\1N\x86R" * 10**4 + b"l",
                    "values",
                ),
                ("classes", b"(" + b"ca\nb\n" * 10**6 + b"l", "values"),
                ("numbers", b"(" + b"N" * 5 * 10**7 + b"l", "values"),
                (
                    "within the limits",
                    b"(" + b"N" * 4 * 10**6 + b"}" * 10**5 + b"l",
                    "no optimizer",
                ),
                ("a far memo", b"Nr\xff\xff\xff\x7f", "numbers an object"),
                ("a long string", b"\x8e" + struct.pack("<Q", 2**40), "breaks off"),
            ]
        ),
    ],
)
def test_a_quick_refusal(tmp_path, body, message):
    with zipfile.ZipFile(path := tmp_path / "run.pt", "w") as archive:
        archive.writestr("run/data.pkl", b"\x80\2" + body + b".")
    command = [sys.executable, "-c", CAPPED, path, tmp_path / "out"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert (done.returncode, done.stderr.count("\n"), os.listdir(tmp_path)) == (2, 1, [path.name])
    assert message in done.stderr


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_what_python_pickles_is_within_the_limits(protocol):
    deep, cycle, node = [], [], None
    for _ in range(200):
        deep = [deep]
    cycle.append((cycle,))
    for _ in range(64):  # Objects may share each other, as the nodes of a graph do.
        node = argparse.Namespace(left=node, right=node)
    plain = {"deep": deep, "losses": [0.5, 2**70, "a\nb" * 99, None, True] * 999, (1, 2): ()}
    data = pickle.dumps([plain, plain, cycle[0], node, {1}, b"\n", bytearray(3)], protocol)
    assert pickles.loads(data)[:2] == [plain, plain]


def test_the_limit_grows_with_the_tensors(monkeypatch):
    monkeypatch.setattr(pickle_limits, "MAX_OBJECTS", 10)
    data = pickle.dumps([{} for _ in range(40)])
    with pytest.raises(ValueError, match="more than 30 objects"):
        pickles.loads(data, tensors=1)
    assert pickles.loads(data, tensors=2) == [{}] * 40
