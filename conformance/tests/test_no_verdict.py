"""Exit code 0 means that the check ran and agreed."""

import subprocess
import sys

import numpy as np
import pytest

from conformance.tests.traces import cli, recording, run
from lion_conformance import assert_conforms, identify, translate
from lion_conformance._harness.check.probes import ACCIDENTS, probes
from lion_core import SGD
from lion_porting.trace import Observed

COMMANDS = [["check"], ["identify"], ["translate", "--to", "jax"]]
MODULES = {
    "import": "{}",
    "build": "def sgd():\n    {}",
    "step": "def sgd(params, grads, state, lr):\n    {}",
}


def program(folder, module, *arguments):
    (folder / "mine.py").write_text(f"import atexit, os, sys\n{module}\n")
    command = [sys.executable, "-m", "lion_conformance", *arguments, "mine:sgd"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.mark.sampled
@pytest.mark.parametrize("when", MODULES)
@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
def test_sys_exit_is_no_verdict(tmp_path, monkeypatch, capsys, command, when):
    name = f"exits_at_{when}"
    (tmp_path / f"{name}.py").write_text("import sys\n" + MODULES[when].format("sys.exit(0)"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    code, error = cli(capsys, *command, f"{name}:sgd")
    assert (code, error.count("\n")) == (2, 1)
    assert "exits the program: SystemExit: 0" in error


@pytest.mark.parametrize(
    "call", [lambda x: assert_conforms(x, SGD()), identify, lambda x: translate(x, "jax")]
)
def test_sys_exit_does_not_end_the_caller(call):
    with pytest.raises(TypeError, match="exits the program"):
        call(lambda params, grads, state: sys.exit(0))


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("command", "when"), list(zip(COMMANDS, MODULES, strict=True)))
def test_os_exit_is_no_verdict(tmp_path, command, when):
    done = program(tmp_path, MODULES[when].format("os._exit(0)"), *command)
    assert (done.returncode, done.stdout) == (2, "")
    assert "ended with exit status 0 before any verdict" in done.stderr


@pytest.mark.parametrize(("sign", "code"), [("-", 0), ("+", 1)])
def test_the_verdict_outlasts_what_the_module_does_at_exit(tmp_path, sign, code):
    step = f"return {{k: p {sign} lr * grads[k] for k, p in params.items()}}, state"
    module = f"atexit.register(os._exit, {1 - code})\n" + MODULES["step"].format(step)
    done = program(tmp_path, module, "check")
    assert done.returncode == code
    assert ("does not conform" if code else "conforms") in done.stdout


def test_known_failures_alone_are_no_agreement():
    names = [probe.name for probe in probes(SGD()) if probe.name not in ACCIDENTS]
    names += ["large-tensor", "strided"]
    with pytest.raises(ValueError, match="nothing agreed"):
        assert_conforms(lambda params, grads, state, lr: 1 / 0, SGD(), known_failures=names)


def test_traces_without_a_weight_are_not_identical(tmp_path, capsys):
    folder = run(tmp_path, shapes={"w": (0, 3)})
    code, error = cli(capsys, "diff", folder, folder)
    assert code == 2
    assert "no weight that both runs train" in error


def growing(folder, *names_by_step, **window):
    trace = recording(folder, **window)
    for count, names in enumerate(names_by_step):
        weights = dict.fromkeys(names, np.arange(3.0))
        seen = {name: Observed(x, None, None, None, count, {}) for name, x in weights.items()}
        trace._add(count, seen, weights)
    return folder


def test_a_window_without_a_paired_tensor_is_not_identical(tmp_path, capsys):
    a, b = (growing(tmp_path / x, ["w"], [x], start=2) for x in "ab")
    assert cli(capsys, "diff", a, b)[0] == 2


def test_a_tensor_that_came_later_is_named_on_either_side(tmp_path, capsys):
    a, b = growing(tmp_path / "a", ["w"], ["w"]), growing(tmp_path / "b", ["w"], ["w", "head"])
    for sides in ((a, b), (b, a)):
        assert "Not compared, as they came later: 'head'" in cli(capsys, "diff", *sides)[1]
