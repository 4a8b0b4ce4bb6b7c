"""`lion-suite check --command` and `--results`."""

import json
import re
import shlex
import shutil
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from conformance.tests.traces import cli
from lion_conformance._cli import check_backends, main
from lion_conformance._harness import vectors

EXAMPLE = Path(__file__).parents[2] / "examples" / "lion.js"
shipped = cache(vectors.shipped)
needs_node = pytest.mark.skipif(not shutil.which("node"), reason="Node.js is not installed")


@pytest.fixture(autouse=True)
def vectors_read_once(monkeypatch):
    monkeypatch.setattr(check_backends, "shipped", shipped)


def node(script):
    return shlex.join(["node", str(script)])


def python(code):
    return shlex.join([sys.executable, "-S", "-c", f"import sys\n{code}"])


@needs_node
def test_the_example_is_identical_on_what_it_supports(capsys):
    patterns = (
        "lion-no-decay-*",
        "lion-subnormals",
        "lion-changing-lr",
        "lion-empty-*",
        "lion-float64",
    )
    arguments = "check", "--command", node(EXAMPLE), "--vector", *patterns
    code, text = cli(capsys, *arguments)
    assert code == 0
    assert "1 not run: another dtype than float32" in text
    assert "6 identical" in text
    code, text = verdict(capsys, *arguments[:4], "lion-zeros", "lion-float64", "--require")
    assert code == 2
    assert "required, but not run: 1 of 2 vectors" in text


@needs_node
def test_a_wrong_program_fails_with_the_place(capsys, tmp_path):
    wrong = tmp_path / "a wrong lion.js"
    wrong.write_text(EXAMPLE.read_text().replace("<= TINY", "< TINY"))
    names = "lion-zeros", "lion-case-least-product"
    code, text = cli(capsys, "check", "--command", node(wrong), "--vector", *names)
    assert code == 1
    assert "lion-case-least-product: step 1, parameter 'p', element [0]: expected 1.0" in text


def verdict(capsys, *arguments):
    code = main([*map(str, arguments), "--json"])
    report = json.loads(capsys.readouterr().out)
    assert set(report) == {"version", "exit_code", "message", "outcomes", "stale_known_failures"}
    return code, " ".join(
        [report["message"], *(x["detail"] for x in report["outcomes"][:1])]
    ).strip()


@pytest.mark.parametrize(
    ("program", "code", "message"),
    [
        ("pass", 1, "it wrote no result"),
        ("sys.exit('no \\x1b luck')", 1, r"exit status 1\n    no \\x1b luck"),
        ("sys.exit(77)", 2, "nothing was run"),
        ("open(sys.argv[2], 'w').write('[1]')", 1, "not a safetensors file"),
        ("import shutil; shutil.copy(*sys.argv[1:])", 1, "the result has 'grad/bias'"),
        ("sys.exit(77 * (b'expected/' not in open(sys.argv[1], 'rb').read()))", 2, "nothing"),
    ],
)
def test_a_program_without_a_result_never_passes(capsys, program, code, message):
    found = verdict(capsys, "check", "--command", python(program), "--vector", "sgd-zeros")
    assert found[0] == code
    assert re.search(message, found[1])


def test_a_program_that_hangs_is_stopped_and_ends_the_check(capsys):
    program = python("import time; time.sleep(600)")
    code, text = verdict(capsys, "check", "--command", program, "--timeout", 0.1, "--rule", "SGD")
    assert code == 2
    assert "no result for 0.1 s" in text


def write(folder, name, change=lambda rows: rows):
    """The reference's values after each step."""
    vector = vectors.load(name)
    steps = vectors.reference_values(vector.rule, vector.stream, range(1, vector.stream.steps + 1))
    rows = {f"result/{'/'.join(at)}": np.stack([x[at] for x in steps.values()]) for at in steps[1]}
    rows = {
        k: np.stack([x.real, x.imag], -1) if x.dtype.kind == "c" else x for k, x in rows.items()
    }
    save_file(change(rows), folder / f"{name}.safetensors")
    return "check", "--results", folder, "--vector", name


@pytest.mark.parametrize(
    "name", ["sgd-mixed-dtypes", "lion-complex64", "adam-float16", "lamb-odd-shapes"]
)
def test_results_of_every_dtype_and_shape(capsys, tmp_path, name):
    assert verdict(capsys, *write(tmp_path, name)) == (0, "Passed: 1 identical.")


def only(*parts):
    return lambda rows: {key: x for key, x in rows.items() if key.split("/")[1] in parts}


@pytest.mark.parametrize(
    ("change", "code", "message"),
    [
        (only("param"), 0, "no slot was given"),
        (only("param", "exp_avg"), 1, "lacks 'result/exp_avg_sq/weight'"),
        (only(), 1, "lacks 'result/param/weight'"),
        (
            lambda rows: {k: x[-1] for k, x in rows.items()},
            1,
            "float32 [12, 5, 7], but is float32 [5, 7]",
        ),
        (lambda rows: {k: np.float64(x) for k, x in rows.items()}, 1, "but is float64"),
        (lambda rows: {k: x * (1 + ("sq" in k)) for k, x in rows.items()}, 1, "slot 'exp_avg_sq'"),
    ],
)
def test_results_that_lack_something(capsys, tmp_path, change, code, message):
    found = verdict(capsys, *write(tmp_path, "adam-defaults", change))
    assert found[0] == code
    assert message in found[1]


def test_close_is_enough_only_on_request(capsys, tmp_path):
    def nudged(rows):
        return {key: np.nextafter(x, np.float32(9)) for key, x in only("param")(rows).items()}

    arguments = write(tmp_path, "adam-defaults", nudged)
    assert verdict(capsys, *arguments)[0] == 1
    assert verdict(capsys, *arguments, "--close")[1].startswith("Passed: 1 close")


def test_a_missing_result_fails_unless_it_is_known(capsys, tmp_path):
    arguments = *write(tmp_path, "sgd-zeros"), "adam-zeros"
    assert "adam-zeros: there is no file" in cli(capsys, *arguments)[1]
    (tmp_path / "known.txt").write_text("adam-zeros")
    assert verdict(capsys, *arguments, "--known-failures", tmp_path / "known.txt")[0] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--command", " "], "is empty"),
        (["--command", "node 'x"], "No closing quotation"),
        (["--command", "a-program-that-nobody-has"], "not a program that can be run"),
        (["--command", "x", "--results", "."], "--results does not go with --command"),
        (["--command", "x", "--backend", "jax"], "--backend does not go with --command"),
        (["--results", ".", "--close", "--identical"], "--close does not go with --identical"),
        (["--close"], "--close does not go with our own backends"),
        (["--results", __file__], "takes a folder"),
        (["--results", EXAMPLE.parent], "holds no result"),
    ],
)
def test_bad_arguments(capsys, arguments, message):
    code, error = cli(capsys, "check", "--rule", "SGD", *arguments)
    assert code == 2
    assert message in error
