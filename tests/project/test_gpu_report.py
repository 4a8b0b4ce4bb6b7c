"""`python -m tools.gpu` and the benchmark that it runs, as far as a CPU can show them."""

import getpass
import os
import platform
import re
import signal
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import pytest

from benchmarks import measure, report, running
from benchmarks.cases import OURS, Case, level_with_peers
from lion_conformance._harness.check.outcome import Outcome
from lion_conformance._harness.modes import workers
from lion_conformance._harness.vectors import load
from tools.gpu import stages, torch_checks
from tools.gpu.report import without_private

ROOT = Path(__file__).parents[2]
CORE, OTHER = "lion-zeros", "sgd-zeros"
FUSED_HAS_RUN = re.compile(r"torch/fused \| CPU \| \d+ identical")
LATE = ("not run", workers.OUT_OF_TIME)


@pytest.fixture
def run(tmp_path):
    def run(*arguments):
        code = stages.main([*arguments, "--output", str(tmp_path / "report.md")])
        return code, (tmp_path / "report.md").read_text(encoding="utf-8")

    return run


class Machine:
    """One where only torch has the GPU. It keeps the `order` of what was asked of it."""

    def __init__(self, monkeypatch):
        self.order, self.triton, self.check = [], {}, ("passed", "")
        self.timing = {
            OURS: timed(0.002),
            "torch.optim, fused": timed(0.001),
            "peer": "ImportError",
        }
        monkeypatch.setattr(stages, "shipped", lambda: [load(OTHER), load(CORE)])
        monkeypatch.setattr(workers, "run", self.vectors)
        monkeypatch.setattr(stages, "isolated", lambda _: nullcontext(self.call))
        monkeypatch.setattr(running, "run", self.timings)

    def vectors(self, modes, vectors, *_):
        self.order.append(f"{modes[0].backend.name} {' '.join(x.name for x in vectors)}")

        def results(mode):
            if mode.backend.name != "torch":
                return workers.Results(mode, not_run="no device")
            found = self.triton if mode.name == "triton" else {}
            outcomes = [Outcome(x.name, "", *found.get(x.name, ["identical"])) for x in vectors]
            return workers.Results(mode, "2", "H100", outcomes=outcomes)

        return list(map(results, modes))

    def call(self, function, name, device):
        self.order.append(name.partition(":")[0])
        return self.check

    def timings(self, cases, *_):
        self.order += map(str, cases)
        return dict.fromkeys(cases, self.timing)


@pytest.fixture
def machine(monkeypatch):
    return Machine(monkeypatch)


def timed(seconds):
    return {"times": [seconds] * 3, "first step": 1, "first step's memory": 0, "extra memory": None}


def test_the_most_telling_comes_first_and_what_is_absent_has_its_cause(run, machine):
    code, text = run("--device", "cuda", "--backend", "jax", "torch")
    steps = [f"torch {CORE}", "CUDA graph", "torch AdamW gpt2 float32", f"jax {CORE}"]
    steps += ["torch Lion gpt2 float32", f"torch {OTHER}"]
    assert [x for x in dict.fromkeys(machine.order) if x in steps] == steps
    assert code == 0
    for row in (
        "| torch/triton | H100 | 1 identical | 1 identical |",
        "| jax/jit |  | not run: no device |  |",
        "| torch AdamW gpt2 float32 | 2 | fastest peer | 1 | 0.50x | 1x | **missed** |",
        "| torch AdamW gpt2 float32 | peer | ImportError |",
        "| jax Lion gpt2 float32 | all | no device |",
    ):
        assert row in text


@pytest.mark.parametrize(
    ("how", "code", "said"),
    [
        ({"triton": {CORE: ["close"]}}, 0, f"| torch/triton | {CORE} | close, not identical |"),
        ({"triton": {OTHER: ("error", f"no {Path.home()}/k.so")}}, 1, f"| {OTHER} | no <path> |"),
        ({"triton": {OTHER: ("crashed", "it hung")}}, 2, "INCOMPLETE: a process was lost"),
        ({"triton": {CORE: LATE}}, 2, "these did not: 1 runs of core vectors"),
        ({"triton": {OTHER: LATE}}, 0, "| torch/triton | H100 | 1 identical | 1 not begun |"),
        ({"check": ("FAILED", "it waits")}, 1, "| FAILED | it waits |"),
        ({"timing": workers.OUT_OF_TIME}, 2, "these did not: 4 timings"),
    ],
)
def test_verdicts(run, machine, how, code, said):
    vars(machine).update(how)
    found, text = run("--device", "cuda")
    assert found == code
    assert said in text


def test_a_stage_that_hangs_is_stopped_in_time(run, machine, monkeypatch):
    monkeypatch.setattr(running, "run", lambda *_: time.sleep(600))
    code, text = run("--device", "cuda", "--minutes", "0.05")
    assert code == 2
    assert "| torch/triton | H100 | 1 identical | 1 not begun |" in text
    assert "| torch SGD gpt2 float32 | all | the time ran out |" in text


@pytest.mark.parametrize(
    "arguments", [["--minutes", "0"], ["--minutes", "nan"], ["--vector", "no"], ["--output", "."]]
)
def test_bad_arguments_are_refused(arguments, capsys):
    with pytest.raises(SystemExit):
        stages.main(arguments)
    assert f"error: {arguments[0]}" in capsys.readouterr().err


def test_a_file_that_is_no_report_is_not_replaced(tmp_path, capsys):
    (notes := tmp_path / "notes.md").write_text("# Notes")
    with pytest.raises(SystemExit):
        stages.main(["--output", str(notes)])
    assert "did not write it" in capsys.readouterr().err
    assert notes.read_text() == "# Notes"


def command(folder, *arguments, without=()):
    """Where those modules cannot be imported, in any of its processes."""
    hook = f"import sys; sys.modules.update(dict.fromkeys({without}))"
    (folder / "sitecustomize.py").write_text(hook)
    return subprocess.Popen(
        [sys.executable, "-m", "tools.gpu", *arguments, "--output", folder / "report.md"],
        cwd=ROOT,
        env={**os.environ, "PYTHONPATH": str(folder), "CUDA_VISIBLE_DEVICES": ""},
        stdout=subprocess.PIPE,
        text=True,
    )


def test_without_an_accelerator_or_a_framework_it_says_so_and_fails(tmp_path):
    process = command(tmp_path, "--device", "cuda", without=("torch", "tensorflow"))
    text, _ = process.communicate()
    assert process.returncode == 2
    assert "NOT RUN: no framework finds a cuda device" in text
    assert "| jax/jit |  | not run: jax finds no cuda device |" in text
    assert "| not run | torch is not installed" in text


def test_a_missing_dependency_is_named(tmp_path):
    process = command(tmp_path, without=("ml_dtypes",))
    assert "NOT RUN: lion-suite needs ml_dtypes" in process.communicate()[0]
    assert process.returncode == 2


@pytest.mark.slow
@pytest.mark.parametrize("how", ["SIGKILL", "SIGTERM"])
def test_what_was_done_is_reported_even_if_it_is_killed(how, tmp_path):
    path, absent = tmp_path / "report.md", ("nox", "platformdirs", "pytest")
    arguments = "--device", "cpu", "--backend", "torch", "--vector", "lion-*"
    with command(tmp_path, *arguments, without=absent) as process:
        while not (path.exists() and FUSED_HAS_RUN.search(path.read_text())):
            assert process.poll() is None
            time.sleep(0.1)
        process.send_signal(getattr(signal, how))
        process.communicate()
    assert process.returncode
    text = path.read_text()
    assert "INCOMPLETE: all that ran agrees" in text
    assert "The run had not ended after" in text
    assert FUSED_HAS_RUN.search(text)


@pytest.mark.slow
def test_a_check_fails_where_a_drop_in_takes_stocks_step(monkeypatch):
    setting = torch_checks._Setting("optim.AdamW", arguments={"differentiable": True})
    monkeypatch.setitem(torch_checks.CHECKS, "own", torch_checks._large(*setting)[1])
    monkeypatch.setattr(os, "environ", dict(os.environ))
    verdict, cause = torch_checks.run("own", "cpu")
    assert verdict == "FAILED"
    assert "Warning: torch.optim" in cause


def test_nothing_private_is_reported(monkeypatch):
    monkeypatch.setattr(platform, "node", lambda: "rig7.lab.example")
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(Path, "home", lambda: Path("/home/Ada Lovelace"))
    private = (
        r"'/home/Ada Lovelace/x.py', (/opt/secret/lib.so) C:\Users\Lovelace\x ~/secret "
        "file:///srv/secret on rig7.lab.example, or rig7, by ada"
    )
    left = without_private(private)
    assert not [word for word in ("Lovelace", "secret", "rig7", "lab.", "ada") if word in left]
    public = "torch/triton adagrad-zeros, 2.13.0+cu130 lion-suite 1 / 2"
    assert without_private(public) == public


def test_a_time_is_that_of_the_device_and_of_that_contender_alone():
    """On this device, work takes its time only when it is waited for."""
    now, queued = [0.0], []

    def synchronize():
        now[0] += sum(queued)
        queued.clear()

    steps = {OURS: lambda: queued.append(1), "peer": lambda: queued.append(3)}
    found = measure.compare(steps, lambda step: None, synchronize, clock=lambda: now[0])
    assert [{x["first step"], *x["times"]} for x in found.values()] == [{1}, {3}]


def test_a_peer_that_fails_is_not_run_and_meets_no_target():
    found = measure.compare({OURS: int, "peer": lambda: 1 / 0}, lambda step: None)
    text = report.markdown({Case("torch"): found}, level_with_peers([Case("torch")]), ())
    assert "| 1x | not run |" in text
    assert "| peer | ZeroDivisionError: division by zero |" in text
    with pytest.raises(ZeroDivisionError):
        measure.compare({OURS: lambda: 1 / 0}, lambda step: None)


def test_a_case_is_stopped_when_the_time_runs_out():
    assert running.run([Case("torch")], "cpu", 0.1) == {Case("torch"): workers.OUT_OF_TIME}


@pytest.mark.slow
def test_a_rehearsal_on_the_cpu(run, monkeypatch):
    """Without Muon: torch's multiplies in bfloat16, which takes minutes on some processors."""
    cases = [case for case in stages.ACCELERATOR_CASES if case.rule != "Muon"]
    monkeypatch.setattr(stages, "ACCELERATOR_CASES", cases)
    code, text = run(
        "--device", "cpu", "--model", "block", "--vector", "l*-zeros", "--minutes", "30"
    )
    assert code == 0
    assert "## Not run" not in text
    assert "| Large tensors, as on the CPU: Adafactor, float32 | passed |" in text
    for row in ("torch/fused", "tensorflow/xla", "jax/jit"):
        assert f"| {row} | CPU | 2 identical |" in text
    for peer in ("optimi", "torch.optim, fused", "optax", "Keras"):
        assert f"|  | {peer} | " in text
