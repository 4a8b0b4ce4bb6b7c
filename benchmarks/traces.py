"""Peak memory and time of `record` and `lion-suite diff`, for a short run and a long one.

Run `python -m benchmarks.traces`. It needs torch, and fails if memory grows with the steps.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

_TENSORS, _ELEMENTS = 4, 2**16
_BYTES_A_STEP = 2 * 4 * _TENSORS * _ELEMENTS
#: Of what the extra steps add to one trace. Keeping them would cost all of it.
_ALLOWED_GROWTH = 0.05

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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, nargs=2, default=(10, 100), metavar=("SHORT", "LONG"))
    short, long = parser.parse_args().steps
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
    return 0 if flat else 1


if __name__ == "__main__":
    sys.exit(main())
