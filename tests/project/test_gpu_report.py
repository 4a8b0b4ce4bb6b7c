"""`nox -s gpu` and the benchmark that it runs, as far as a CPU can show them."""

import getpass
import platform
from pathlib import Path

import pytest

from benchmarks import measure, report, running
from benchmarks.cases import OURS, Case, level_with_peers
from lion_conformance._harness.check.outcome import Outcome
from lion_conformance._harness.modes import workers
from lion_conformance._harness.vectors import load
from tools import gpu


@pytest.fixture
def run(tmp_path):
    def run(*arguments):
        code = gpu.main([*arguments, "--output", str(tmp_path / "report.md")])
        return code, (tmp_path / "report.md").read_text(encoding="utf-8")

    return run


def timed(seconds):
    return {"times": [seconds] * 3, "first step": 1, "first step's memory": 0, "extra memory": None}


def test_without_an_accelerator_it_says_so_and_fails(run, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    code, text = run("--device", "cuda", "--backend", "jax")
    assert code == 2
    assert "NOT RUN: no framework finds a cuda device" in text
    assert "| jax/jit |  | not run: jax finds no cuda device |" in text


@pytest.mark.parametrize(
    ("status", "detail", "code", "said"),
    [
        ("identical", "", 0, "Passed"),
        ("close", "", 0, "| torch/triton | lion-zeros | close, not identical |"),
        ("error", f"no {Path.home()}/kernel.so", 1, "| torch/triton | lion-zeros | no <path> |"),
        ("not run", workers.OUT_OF_TIME, 2, "INCOMPLETE: all that ran agrees, but 1 runs"),
    ],
)
def test_the_report_of_a_machine_where_only_torch_has_the_gpu(
    run, monkeypatch, status, detail, code, said
):
    def results(mode):
        if mode.backend.name != "torch":
            return workers.Results(mode, not_run="no device")
        found = (status, detail) if mode.name == "triton" else ("identical",)
        return workers.Results(mode, "2", "H100", outcomes=[Outcome("lion-zeros", "", *found)])

    monkeypatch.setattr(workers, "run", lambda modes, *_: list(map(results, modes)))
    monkeypatch.setattr(gpu, "shipped", lambda: [load("lion-zeros")])
    contenders = {OURS: timed(0.002), "optimi": timed(0.001), "lion-pytorch": "ImportError"}
    monkeypatch.setattr(running, "run", lambda cases, *_: dict.fromkeys(cases, contenders))
    found, text = run("--device", "cuda")
    assert found == code
    assert said in text
    assert "| torch Lion gpt2 float32 | 2 | fastest peer | 1 | 0.50x | 1x | **missed** |" in text
    assert "| torch Lion gpt2 float32 | lion-pytorch | ImportError |" in text
    assert "| jax Lion gpt2 float32 | all | no device |" in text


def test_nothing_private_is_reported(monkeypatch):
    monkeypatch.setattr(platform, "node", lambda: "rig7.lab.example")
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(Path, "home", lambda: Path("/home/Ada Lovelace"))
    private = (
        r"'/home/Ada Lovelace/x.py', (/opt/secret/lib.so) C:\Users\Lovelace\x ~/secret "
        "file:///srv/secret on rig7.lab.example, or rig7, by ada"
    )
    left = gpu.without_private(private)
    assert not [word for word in ("Lovelace", "secret", "rig7", "lab.", "ada") if word in left]
    public = "torch/triton adagrad-zeros, 2.13.0+cu130 lion-suite 1 / 2"
    assert gpu.without_private(public) == public


def test_a_time_is_that_of_the_device_and_of_that_contender_alone(monkeypatch):
    """On this device, work takes its time only when it is waited for."""
    now, queued = [0.0], []

    def synchronize():
        now[0] += sum(queued)
        queued.clear()

    monkeypatch.setattr(measure.time, "perf_counter", lambda: now[0])
    steps = {OURS: lambda: queued.append(1), "peer": lambda: queued.append(3)}
    found = measure.compare(steps, lambda step: None, synchronize)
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
def test_a_rehearsal_on_the_cpu(run):
    code, text = run("--device", "cpu", "--model", "gpt2-12m", "--vector", "l*-zeros")
    assert code == 0
    assert "not run" not in text.lower()
    for row in ("torch/fused", "tensorflow/xla", "jax/jit"):
        assert f"| {row} | CPU | 2 identical |" in text
    for peer in ("optimi", "torch.optim, fused", "optax", "Keras"):
        assert f"|  | {peer} | " in text
