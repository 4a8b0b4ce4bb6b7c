"""Peak memory and time of `record` and `lion-suite diff`, by the number of steps and of tensors.

Run `python -m benchmarks.traces`. It needs torch, and fails if memory grows with the steps, or the
time of `diff` much faster than the tensors.
"""

import argparse
import io
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np

from conformance.tests.traces import run
from lion_conformance import _cli

_TENSORS, _ELEMENTS = 4, 2**16
_BYTES_A_STEP = 2 * 4 * _TENSORS * _ELEMENTS
#: Of what the extra steps add to one trace. Keeping them would cost all of it.
_ALLOWED_GROWTH = 0.05

_FEW, _MANY = 300, 3000
#: Of the time for each tensor. It would be 10 if every pair of tensors cost as much as one.
_ALLOWED_SLOWING = 2
#: What B's trace makes of A's tensors, and the exit code of `diff`.
_PORTS = {
    "the same": (dict, 0),
    "renamed, transposed": (lambda arrays: _renamed(arrays, 1.0), 0),
    "renamed, 0.1% apart": (lambda arrays: _renamed(arrays, 1.001), 1),
    "renamed, unrelated": (lambda arrays: _renamed(arrays, -3.0), 1),
}

_RECORD = f"""
import torch, lion_torch
torch.manual_seed(0)
weights = {{str(n): torch.randn({_ELEMENTS}, requires_grad=True) for n in range({_TENSORS})}}
optimizer = torch.optim.AdamW(weights.values())
lion_torch.record(optimizer, folder, weights)
began = time.process_time()
for _ in range(steps):
    for weight in weights.values():
        weight.grad = torch.randn_like(weight)
    optimizer.step()
"""
_GPT2 = """
import torch, transformers, lion_torch
torch.manual_seed(0)
config = transformers.GPT2Config(use_cache=False)
attention = "eager" if folder.endswith("b") else "sdpa"
model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()
optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
if not folder.endswith("unrecorded"):
    lion_torch.record(optimizer, folder, model)
began = time.process_time()
for _ in range(steps):
    tokens = torch.randint(config.vocab_size, (2, 16))
    optimizer.zero_grad()
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
"""
_DIFF = """
from lion_conformance._cli import main
began = time.process_time()
assert main(["diff", folder, folder]) == 0
"""
_AROUND = """
import resource, sys, time
folder, steps = sys.argv[1], int(sys.argv[2])
{}
unit = 1 if sys.platform == "darwin" else 1024
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit, time.process_time() - began)
"""


def _measure(code: str, folder: Path, steps: int) -> tuple[float, float]:
    """The peak bytes and the CPU seconds of a process of its own."""
    command = [sys.executable, "-c", _AROUND.format(code), str(folder), str(steps)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    peak, seconds = output.split()[-2:]
    return float(peak), float(seconds)


def _renamed(arrays: dict[str, np.ndarray], factor: float) -> dict[str, np.ndarray]:
    return {f"p{7 * int(name[1:]) + 3}": x.T * np.float32(factor) for name, x in arrays.items()}


def _diff_seconds(scratch: Path, count: int) -> list[float]:
    """The CPU time for each of the ports."""
    both = {"steps": 2, "shapes": {f"w{n}": (4, 8) for n in range(count)}, "overwrite": True}
    a, seconds = run(scratch / "a", **both), []
    for view, code in _PORTS.values():
        b, began = run(scratch / "b", **both, view=view), time.process_time()
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            assert _cli.main(["diff", str(a), str(b)]) == code
        seconds.append(time.process_time() - began)
    return seconds


def _is_linear_in_tensors() -> bool:
    print("diff of 2 steps of Adam on tensors of one shape, in CPU seconds")
    print(f"{'tensors of B':20}{_FEW:8}{_MANY:8}   ratio", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        _, few, many = (_diff_seconds(Path(scratch), count) for count in (10, _FEW, _MANY))
    for name, short, long in zip(_PORTS, few, many, strict=True):
        print(f"{name:20}{short:8.2f}{long:8.2f}{long / short:8.1f}")
    return max(np.divide(many, few)) <= _ALLOWED_SLOWING * _MANY / _FEW


def _is_flat_in_steps(short: int, long: int) -> bool:
    print(f"AdamW on {_TENSORS * _ELEMENTS:,} float32 weights")
    print("        steps  trace, MB  peak, MB  CPU ms a step")
    flat = True
    with tempfile.TemporaryDirectory() as scratch:
        for name, code in (("record", _RECORD), ("diff", _DIFF)):
            peaks = []
            for steps in (short, long):
                folder = Path(scratch) / str(steps)
                peak, seconds = _measure(code, folder, steps)
                size = sum(path.stat().st_size for path in folder.iterdir())
                figures = f"{size / 1e6:11.0f}{peak / 1e6:10.1f}{1e3 * seconds / steps:15.0f}"
                print(f"{name:7}{steps:6}{figures}", flush=True)
                peaks.append(peak)
            flat &= peaks[1] - peaks[0] <= _ALLOWED_GROWTH * (long - short) * _BYTES_A_STEP
    return flat


def _fits_gpt2() -> bool:
    print("2 steps of GPT-2 small under AdamW, with sdpa and with eager attention")
    print(f"{'':12}{'peak, MB':>10}{'CPU s':>8}")
    with tempfile.TemporaryDirectory() as scratch:
        diff = _DIFF.replace("folder, folder", "folder + '/a', folder + '/b'")
        for name, code in (("unrecorded", _GPT2), ("a", _GPT2), ("b", _GPT2), ("", diff)):
            peak, seconds = _measure(code, Path(scratch) / name, 2)
            print(f"{name or 'diff':12}{peak / 1e6:10.0f}{seconds:8.1f}", flush=True)
    return peak < 1e9 and seconds < 20


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, nargs=2, default=(10, 100), metavar=("SHORT", "LONG"))
    parser.add_argument("--gpt2", action="store_true", help="GPT-2 small alone: 6 GB of traces")
    if (args := parser.parse_args()).gpt2:
        return 0 if _fits_gpt2() else 1
    results = [_is_flat_in_steps(*args.steps), _is_linear_in_tensors()]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
