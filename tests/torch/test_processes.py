"""What only a new process shows."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from .support import LAMB, Twin

ROOT = Path(__file__).parents[2]


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    quiet = {**os.environ, "OMP_NUM_THREADS": "1"}  # Spinning threads crawl on a busy machine.
    return subprocess.run(command, cwd=ROOT, env=quiet, capture_output=True, text=True, check=False)


RESUME = """
import sys, torch, lion_torch
from tests.torch.support import arrays, to_torch

saved = torch.load(sys.argv[1], weights_only=True)
params = saved["params"]
optimizer = lion_torch.Lamb(params.items())
optimizer.load_state_dict(saved["optimizer"])
for step in (4, 5):
    for name, grad in arrays(step, "bfloat16").items():
        params[name].grad = to_torch(grad)
    optimizer.step()
torch.save(params, sys.argv[1])
assert not {"jax", "tensorflow", "keras"} & set(sys.modules)
"""


def test_exact_resume_without_other_frameworks(tmp_path):
    twin, path = Twin(LAMB, "bfloat16"), tmp_path / "run.pt"
    twin.run(3)
    torch.save({"params": twin.params, "optimizer": twin.optimizer.state_dict()}, path)
    result = python("-c", RESUME, path)
    assert result.returncode == 0, result.stderr
    twin.run(2)
    torch.testing.assert_close(torch.load(path), twin.params, rtol=0, atol=0)


WITHOUT_LLVMLITE = """
import sys
sys.modules["llvmlite"] = None
import lion_core
from tests.torch.support import Twin

Twin(lion_core.Lion()).run(2)
print("stepped")
Twin(lion_core.Lion(), fused=True).run()
"""


def test_without_llvmlite_the_plain_path_runs():
    result = python("-c", WITHOUT_LLVMLITE)
    assert result.stdout == "stepped\n"
    assert "it needs llvmlite, from lion-suite's 'torch' extra" in result.stderr


DENIED = """
import ctypes, sys
import lion_core
from tests.torch.support import Twin

PR_SET_MDWE, REFUSE_EXEC_GAIN = 65, 1  # What systemd's MemoryDenyWriteExecute asks of Linux.
if sys.platform != "linux" or ctypes.CDLL(None).prctl(PR_SET_MDWE, REFUSE_EXEC_GAIN, 0, 0, 0):
    sys.exit(77)
Twin(lion_core.Lion()).run(2)
print("stepped")
Twin(lion_core.Lion(), fused=True).run()
"""


def test_without_executable_memory_the_plain_path_runs():
    result = python("-c", DENIED)
    if result.returncode == 77:
        pytest.skip("needs Linux 6.3")
    assert result.stdout == "stepped\n"
    assert "this process may not run generated code" in result.stderr


INTERRUPTED = """
import faulthandler, itertools, sys, threading
from lion_core._backends.cpu.threads import in_parallel

faulthandler.dump_traceback_later(120, exit=True)


def interrupt_at(moment):
    events = itertools.count()

    def trace(frame, event, argument):
        frame.f_trace_opcodes = True
        if next(events) == moment:
            raise KeyboardInterrupt
        return trace

    return trace


for moment in itertools.count():
    try:
        sys.settrace(interrupt_at(moment))
        in_parallel(lambda: None, 2)
        break
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(None)
    in_parallel(threading.Barrier(2, timeout=30).wait, 2)  # Both threads still come.
print(moment)
"""


def test_an_interrupt_at_any_instruction_leaves_the_threads_usable():
    result = python("-c", INTERRUPTED)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) > 50


FORKED_FIRST = """
import os, signal, sys, torch

torch.set_num_threads(2)
torch.ones(10**6).add_(1)  # Starts the threads that the child will lack.
if child := os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
signal.alarm(120)
import lion_torch

params = [torch.ones(10**4) for _ in range(40)]  # Too small for torch's own operations to hang.
for param in params:
    param.grad = param.clone()
lion_torch.SGD(params, lr=1, fused=True).step()
assert not any(param.any() for param in params)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_process_that_was_forked_before_the_import_can_step():
    result = python("-c", FORKED_FIRST)
    assert result.returncode == 0, result.stderr


def test_without_torch_the_error_names_the_extra():
    result = python("-c", "import sys; sys.modules['torch'] = None; import lion_torch")
    assert 'pip install ".[torch]"' in result.stderr


def figures(script, *arguments):
    """The number that ends each line of an example's output, by the text before it."""
    result = python(ROOT / "examples" / script, *arguments)
    assert result.returncode == 0, result.stderr
    lines = [line.rpartition(": ") for line in result.stdout.splitlines()]
    return {text: float(number.rstrip("%")) for text, _, number in lines}


def test_digits_example():
    assert figures("digits_torch.py")["held-out accuracy"] >= 95


@pytest.mark.slow
def test_bfloat16_example_reaches_the_float32_loss_where_stock_lion_does_not():
    loss = figures("bfloat16_torch.py")
    assert loss["lion-suite, bfloat16"] == pytest.approx(loss["lion-suite, float32"], rel=0.1)
    assert loss["lion-pytorch, bfloat16"] > 2 * loss["lion-suite, float32"]


@pytest.mark.slow
def test_the_inputs_of_torchs_own_suite():
    result = python("-m", "pytest", "-q", Path(__file__).with_name("optim_db.py"))
    assert result.returncode == 0, result.stdout + result.stderr
