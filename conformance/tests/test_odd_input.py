"""Files and text that are too large, damaged, saved in other ways, or full of odd characters."""

import shutil
import stat
from xml.etree import ElementTree

import pytest

from conformance.tests.traces import RULE, VECTOR, cli, run
from lion_conformance import translate
from lion_conformance._harness import vectors
from lion_core import SGD, Adam, Lion
from tests.support.command import main

TARGET = "conformance.tests.homemade:sgd"
MIB = 2**20
ODD = "a\x1b[2J\x07\r\n\x9b\u202eb"
ESCAPED = r"a\x1b[2J\x07\r\n\x9b\u202eb"


@pytest.fixture
def reading(tmp_path, capsys):
    """The exit code and the text of the command that takes these bytes as that kind of file."""

    def read(kind, content):
        path = tmp_path / ("file" if kind == "inspect" else "file.json")
        path.write_bytes(content)
        trace = run(tmp_path / "trace", steps=1, overwrite=True)
        commands = {"--mapping": ["diff", trace, trace], "inspect": []}
        return cli(capsys, *commands.get(kind, ["check", TARGET]), kind, path)

    return read


SOUND = {
    "--rule": '{"rule": "SGD",\n "lr": 0.125}\n',
    "inspect": '{"rule": "SGD",\n "lr": 0.125}\n',
    "--mapping": '{"b":\n null}\n',
    "--known-failures": "# Gr\xf6\xdfe\nzeros\n",
}


@pytest.mark.parametrize(
    ("kind", "limit"), [("--rule", 1), ("inspect", 1), ("--known-failures", 1), ("--mapping", 16)]
)
def test_a_file_has_a_size_limit(reading, kind, limit):
    content = SOUND[kind].encode().ljust(limit * MIB)
    assert reading(kind, content)[0] != 2
    code, error = reading(kind, content + b" ")
    assert (code, error.count("\n")) == (2, 1)
    assert f"the limit is {limit} MiB" in error


def test_a_vector_has_a_size_limit(tmp_path):
    with (tmp_path / "large").open("wb") as file:
        file.truncate(64 * MIB + 1)
    with pytest.raises(ValueError, match="the limit is 64 MiB"):
        vectors.read(tmp_path / "large")


@pytest.mark.parametrize("depth", [16, 100_000])
@pytest.mark.parametrize("kind", ["--rule", "inspect", "--mapping"])
def test_json_has_a_nesting_limit(reading, kind, depth):
    code, error = reading(kind, b'{"w": ' + b"[" * depth + b"]" * depth + b"}")
    assert (code, error.count("\n")) == (2, 1)
    assert "nested more than 16 levels deep" in error


@pytest.mark.parametrize(
    ("content", "key"),
    [(b'{"b": "w", "b": null}', "b"), (b'{"b": {"from": 1, "from": "b"}}', "from")],
)
def test_a_repeated_key_in_a_mapping_is_refused(reading, content, key):
    code, error = reading("--mapping", content)
    assert code == 2
    assert f"{key!r} twice" in error


def test_a_repeated_argument_is_refused(capsys):
    for command in (
        ["check", TARGET, "--rule", "SGD(lr=1, lr=2)"],
        ["translate", "lion_core.SGD(lr=1, lr=2)", "--to", "jax"],
    ):
        code, error = cli(capsys, *command)
        assert code == 2
        assert "got lr twice" in error


@pytest.mark.parametrize("kind", SOUND)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_a_file_from_windows_reads_like_a_clean_one(reading, kind, encoding):
    def result(content):
        code, text = reading(kind, content)
        return code, text.replace(f"bytes: {len(content)}", "")

    clean = result(SOUND[kind].encode())
    assert clean[0] != 2
    assert result(SOUND[kind].replace("\n", "\r\n").encode(encoding)) == clean


@pytest.mark.parametrize(
    ("kind", "content"),
    [("--known-failures", "{}"), ("--mapping", '{{"{}": null}}'), ("--rule", '{{"rule": "{}"}}')],
)
def test_an_error_line_is_short(reading, kind, content):
    code, error = reading(kind, content.format("x" * 500_000).encode())
    assert (code, error.count("\n")) == (2, 1)
    assert len(error) <= 1001


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """A copy of the shipped vectors, in their place."""
    folder = shutil.copytree(vectors.FOLDER, tmp_path / "vectors")
    monkeypatch.setattr(vectors.vector, "FOLDER", folder)
    return folder / "sgd-zeros.safetensors"


def test_a_damaged_vector_is_refused(installed, capsys):
    data = bytearray(installed.read_bytes())
    data[-1] ^= 1
    installed.write_bytes(data)
    for command in (["check", "--list"], ["inspect", installed]):
        code, error = cli(capsys, *command)
        assert code == 2
        assert "sgd-zeros.safetensors is not the file that SHA256SUMS lists" in error


def test_a_lost_vector_is_missed(installed, capsys):
    installed.unlink()
    code, error = cli(capsys, "check", "--list")
    assert code == 2
    assert installed.name in error


def test_inspect_says_whether_a_vector_had_a_checksum(capsys):
    shipped = vectors.FOLDER / "sgd-zeros.safetensors"
    found = [cli(capsys, "inspect", path, "--json")[1]["verified"] for path in (shipped, VECTOR)]
    assert found == [True, False]


def oddly_named(folder, rule):
    return run(folder, rule, steps=2, view=lambda arrays: {ODD: arrays["w"], "b": arrays["b"]})


def shown(capsys, *arguments):
    main([str(argument) for argument in arguments])
    text = "".join(capsys.readouterr())
    assert text.replace("\n", "").isprintable()
    return text


def test_names_stay_text_in_the_terminal(tmp_path, capsys):
    a, b = oddly_named(tmp_path / "a\x1b[2J", RULE), oddly_named(tmp_path / "b", Adam(0.02))
    assert f"{ESCAPED} (6, 5)" in " ".join(shown(capsys, "inspect", a).split())
    assert f"moved {ESCAPED}[" in shown(capsys, "diff", a, b)
    assert r"\x1b[2J" in shown(capsys, "inspect", tmp_path / ODD)


def raises_oddly(params, grads, state):
    raise RuntimeError(ODD + "x" * 100_000)


def test_a_targets_error_stays_text(capsys):
    text = shown(capsys, "check", "conformance.tests.test_odd_input:raises_oddly", "--rule", "SGD")
    assert ESCAPED in text
    assert max(map(len, text.splitlines())) < 1100


def test_a_bad_argument_stays_text(capsys):
    with pytest.raises(SystemExit):
        main(["inspect", "a", ODD])
    assert ESCAPED in capsys.readouterr().err


def test_names_stay_text_in_the_plot(tmp_path, capsys):
    a, path = oddly_named(tmp_path / "a\x1b--><", RULE), tmp_path / "plot.svg"
    assert cli(capsys, "diff", a, a, "--plot", path)[0] == 0
    assert ElementTree.parse(path).getroot().tag.endswith("svg")
    assert f"<!-- {ESCAPED} -->" in path.read_text()


def test_names_stay_text_in_written_code():
    pattern = "a\x1b\nraise SystemExit('\u2028')"
    script, names = str(translate(Lion(weight_decay=0.1, no_decay=[pattern]), "jax")), {}
    assert script.replace("\n", "").isprintable()
    exec(script, names)
    assert names["optimizer"].update.__self__.rule.no_decay.names == (pattern,)


def test_a_plot_follows_a_link_and_keeps_the_mode(tmp_path, capsys):
    trace, real, link = run(tmp_path / "a", SGD(), 1), tmp_path / "real.svg", tmp_path / "link.svg"
    real.touch(0o600)
    link.symlink_to(real)
    assert cli(capsys, "diff", trace, trace, "--plot", link)[0] == 0
    assert (link.is_symlink(), stat.S_IMODE(real.stat().st_mode)) == (True, 0o600)
    assert "<svg" in real.read_text()


def test_a_plot_that_fails_leaves_the_earlier_one(tmp_path, capsys, monkeypatch):
    trace, path = run(tmp_path / "a", SGD(), 1), tmp_path / "plot.svg"
    path.write_text("earlier")

    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("matplotlib.backends.backend_svg.RendererSVG.finalize", interrupt)
    assert cli(capsys, "diff", trace, trace, "--plot", path, "--force")[0] == 130
    assert path.read_text() == "earlier"
