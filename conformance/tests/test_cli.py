"""`lion-suite check`, with real worker processes. The nox session runs it on every backend."""

import copy
import dataclasses
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from conformance.tests.lost import Lost
from lion_conformance._cli.rule_text import parse_rule
from lion_conformance._harness import modes
from lion_conformance._harness import vectors as _vectors
from lion_conformance._harness.modes import workers
from lion_conformance._harness.vectors import checksums
from lion_core import AdamW, Clip, Lion, Part, Partition, Schedule
from tests.support import own_rules
from tests.support.command import main

NUMPY = ["check", "--backend", "numpy"]
TWO = [*NUMPY, "--vector", "lion-zeros", "sgd-zeros"]
WRONG = "conformance.tests.wrong"


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        code = main([str(argument) for argument in arguments])
        return code, *capsys.readouterr()

    return run


def run_workers_once(monkeypatch, kept):
    """For tests that give one set of runs several verdicts."""
    run = workers.run

    def remembered(modes, vectors, *rest):
        key = tuple(mode.label for mode in modes), tuple(vector.name for vector in vectors)
        if key not in kept:
            kept[key] = run(modes, vectors, *rest)
        return copy.deepcopy(kept[key])

    monkeypatch.setattr(workers, "run", remembered)


@pytest.fixture(scope="module")
def spoiled_results():
    return {}


@pytest.fixture
def spoiled(tmp_path, monkeypatch, spoiled_results):
    """A copy of two vectors, in which one value of lion-zeros is NaN."""
    vector = _vectors.load("lion-zeros")
    vector.expected[6]["exp_avg", "weight"][3, 2] = np.nan
    checksums.write(
        tmp_path, [_vectors.save(x, tmp_path) for x in (vector, _vectors.load("sgd-zeros"))]
    )
    monkeypatch.setattr(_vectors.vector, "FOLDER", tmp_path)
    run_workers_once(monkeypatch, spoiled_results)


@pytest.fixture
def without_jax(monkeypatch):
    for mode in [label for label in modes.MODES if label.startswith("jax/")]:
        absent = dataclasses.replace(modes.MODES[mode], needs=("a_module_that_nobody_has",))
        monkeypatch.setitem(modes.MODES, mode, absent)


def test_the_module_runs_from_anywhere_and_imports_no_framework(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "lion_conformance", *NUMPY]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    core = sum(vector.core for vector in _vectors.shipped())
    assert f"Passed: {core} identical." in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "lion_conformance._cli" in imported
    assert not imported & {"torch", "tensorflow", "keras", "jax", "optax", "llvmlite"}


@pytest.mark.usefixtures("spoiled")
def test_a_difference_is_shown_and_exits_with_1(cli):
    code, out, _ = cli(*TWO)
    assert code == 1
    assert "lion-zeros: step 6, slot 'exp_avg' of 'weight', element [3, 2]: expected nan" in out

    code, out, _ = cli(*TWO, "--json")
    report = json.loads(out, parse_constant=pytest.fail)
    assert (code, report["exit_code"], report["version"]) == (1, 1, 1)
    first, second = report["ways"][0]["outcomes"]
    assert (first["status"], second["status"]) == ("differs", "identical")
    assert (first["difference"]["element"], first["difference"]["expected"]) == ([3, 2], "nan")


@pytest.mark.usefixtures("spoiled")
@pytest.mark.parametrize(
    ("listed", "code", "message"),
    [
        ("numpy/reference:lion-zeros", 0, "1 known to fail"),
        ("jax/jit:lion-zeros", 1, "FAILED: 1 of 2"),
        ("lion-zeros\nsgd-zeros", 1, "sgd-zeros is listed as a known failure, but it passes"),
    ],
)
def test_known_failures(cli, tmp_path, listed, code, message):
    (tmp_path / "known.txt").write_text(listed)
    found, out, _ = cli(*TWO, "--known-failures", tmp_path / "known.txt")
    assert found == code
    assert message in out


@pytest.mark.usefixtures("spoiled")
def test_known_failures_alone_are_no_agreement(cli, tmp_path):
    (tmp_path / "known.txt").write_text("lion-zeros")
    code, out, _ = cli(*NUMPY, "--vector", "lion-zeros", "--known-failures", tmp_path / "known.txt")
    assert code == 2
    assert "nothing agreed" in out


@pytest.mark.usefixtures("without_jax")
def test_a_missing_backend_is_not_run_and_fails_only_if_required(cli, monkeypatch):
    run_workers_once(monkeypatch, {})
    code, out, _ = cli(*TWO, "--backend", "jax")
    assert code == 0
    assert "not run: a_module_that_nobody_has is not installed" in out
    assert cli(*TWO, "--backend", "jax", "--require", "numpy")[0] == 0
    assert cli(*TWO, "--backend", "jax", "--require")[0] == 2
    assert cli("check", "--backend", "jax")[0] == 2


def test_a_missing_device_is_not_run(cli, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    code, out, _ = cli("check", "--device", "cuda", "--backend", "jax")
    assert code == 2
    assert "not run: jax finds no cuda device" in out


@pytest.mark.parametrize(
    ("action", "timeout", "message"),
    [
        ("crash", 60, "exit status 7\n    last words"),
        ("exit", 60, "exit status 0"),
        ("hang", 2, "gave no result for 2 s"),
    ],
)
def test_a_lost_worker_is_reported(cli, monkeypatch, action, timeout, message):
    monkeypatch.setitem(modes.MODES, "numpy/reference", Lost(modes.BACKENDS["numpy"], action))
    code, out, _ = cli(*TWO, "--timeout", timeout)
    assert code == 2
    assert "1 CRASHED, 1 not run" in out
    assert message in out


def test_list_shows_what_each_vector_catches(cli):
    assert "skips its tail" in cli("check", "--list", "--vector", "yogi-odd-*")[1]
    listed = json.loads(cli("check", "--list", "--full", "--json")[1])["vectors"]
    assert len(listed) == len(list(_vectors.FOLDER.glob("*.safetensors")))


@pytest.mark.slow
def test_a_rule_of_ones_own_gets_vectors_on_request(tmp_path):
    shutil.copy(own_rules.__file__, tmp_path / "mine.py")

    def program(*arguments):
        command = [sys.executable, "-P", "-m", "lion_conformance", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    own = ["--import", "mine", "--rule", "tests.NovoGrad(lr=0.1)"]
    assert "Passed: 20 identical." in program(*NUMPY, *own).stdout
    assert program("check", *own, "--save", "out").returncode == 0
    saved = "out/tests.novograd-float16.safetensors"
    assert "tests.NovoGrad(lr=0.1)" in program("inspect", saved, *own[:2]).stdout
    assert "its class is not loaded" in program("inspect", saved).stderr
    assert "holds vectors already" in program("check", "--save", "out").stderr


def test_the_released_name_of_the_mode_flag(cli):
    assert "Passed: 2 identical." in cli(*TWO, "--way", "reference")[1]


def test_a_target_in_the_current_folder(cli, tmp_path, monkeypatch):
    (tmp_path / "my_descent.py").write_text(
        "print('chatter')\n"
        "def sgd(params, grads, state, lr):\n"
        "    return {k: p - lr * grads[k] for k, p in params.items()}, state\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    code, out, _ = cli("check", "my_descent:sgd", "--json")
    assert (code, json.loads(out)["rule"]["rule"]) == (0, "SGD")
    code, out, _ = cli("check", "my_descent:sgd", "--rule", "SGD(momentum=0.9)")
    assert code == 1
    assert "sgd does not conform to SGD(lr=0.01, momentum=0.9)" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--vector", "lyon-*"], "matches no vector"),
        (["--mode", "fast"], "torch/fused"),
        (["--backend", "numpy", "--device", "cuda"], "numpy cannot run on cuda"),
        (["--backend", "numpy", "--require", "jax"], "jax, which is left out"),
        (["--known-failures", "absent.txt"], "absent.txt"),
        (["--timeout", "0"], "greater than 0"),
        (["--rule", "tests.Unloaded"], "add --import MODULE"),
        (["--import", "no_such_module"], "cannot import no_such_module"),
        ([f"{WRONG}:lion", "--full"], "--full does not go with MODULE:NAME"),
        (["lion"], "module:name"),
        (["no_such_module:lion"], "cannot import no_such_module"),
        ([f"{WRONG}:tiger"], "has no 'tiger'"),
        ([f"{WRONG}:F32"], "say which rule"),
        ([f"{WRONG}:lion", "--rule", "Tiger()"], "is not a rule"),
        ([f"{WRONG}:lion", "--rule", "Lion(lr=-1)"], "lr must be finite and at least 0"),
        ([f"{WRONG}:lion", "--rule", "Lion(lr=len('ab'))"], "must be literals"),
    ],
)
def test_bad_input_gets_one_line_and_exits_with_2(cli, arguments, message):
    code, out, err = cli("check", *arguments)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_a_rule_can_be_a_name_a_call_or_a_file(tmp_path):
    rule = AdamW(1e-2, like="keras", schedule=Schedule("cosine", 9), no_decay=["bias"])
    (tmp_path / "rule.json").write_text(rule.to_json())
    assert parse_rule(repr(rule)) == parse_rule(str(tmp_path / "rule.json")) == rule
    assert parse_rule("lion") == Lion()
    assert parse_rule("lion_core.Lion(clip=lion_core.Clip(norm=2))") == Lion(clip=Clip(norm=2))


PRINTED = [
    Partition.muon(["embed", r"\.head$"], lr=0.02, clip=Clip(global_norm=1.0)),
    Partition([Part(Lion(0.0), max_rank=1), AdamW(like="optax")], slot_dtype={"exp_avg": "int8"}),
    Lion(schedule=Schedule("joined", boundaries=(9,), parts=(Schedule(), Schedule("linear", 9)))),
]


@pytest.mark.parametrize("rule", PRINTED)
def test_a_rule_is_read_as_it_is_printed(rule):
    assert parse_rule(f" {rule!r}\n") == rule


def test_a_partition_is_read_as_it_is_written_and_is_translated(cli):
    text = "Partition.muon(['embed'], others=Lion())"
    assert parse_rule(text) == Partition.muon(["embed"], others=Lion())
    code, out, _ = cli("translate", repr(PRINTED[0]), "--to", "jax", "--json")
    assert (code, json.loads(out)["rule"]) == (0, PRINTED[0]._to_saved())
    with pytest.raises(ValueError, match="is not a rule"):
        parse_rule("Part(Lion())")
