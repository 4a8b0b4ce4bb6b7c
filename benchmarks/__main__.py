"""Run ours and the peers in turns, and print Markdown tables: `python -m benchmarks`."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from . import report
from .cases import CASES, Case


def _measure(case: Case, device: str, folder: Path) -> dict | None:
    output = folder / f"{case}.json"
    caches = ("LION_SUITE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
    worker = subprocess.run(
        [sys.executable, "-m", "benchmarks.worker", json.dumps(case), device, output],
        env={**os.environ, **{name: str(folder / name) for name in caches}},
        capture_output=True,
        text=True,
        check=False,
    )
    if worker.returncode:
        print(f"{worker.stderr[-2000:]}\nnot run: {case}", file=sys.stderr)
        return None
    return json.loads(output.read_text())


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("only", nargs="*", help='run the cases whose name holds one, as "jax Lion"')
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="cuda: torch only")
    parser.add_argument("--chart", type=Path, help="draw Lion's step times into this image")
    options = parser.parse_args()

    cases = [case for case in CASES if any(part in str(case) for part in options.only or [""])]
    if options.device == "cuda":
        cases = [c for c in cases if c.suite.startswith(("torch", "training")) and c.threads > 1]
    if not cases:
        parser.error("no case matches; they are: " + ", ".join(map(str, CASES)))
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        for number, case in enumerate(cases, 1):
            print(f"[{number}/{len(cases)}] {case}", file=sys.stderr)
            if measured := _measure(case, options.device, Path(folder)):
                results[case] = measured
    print(report.markdown(results))
    if options.chart:
        report.chart(results, options.chart)
    return 0 if len(results) == len(cases) else 2


if __name__ == "__main__":
    sys.exit(main())
