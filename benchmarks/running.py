"""Running cases one after the other, each in a process of its own."""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lion_conformance._harness.modes.workers import ENVIRONMENT, OUT_OF_TIME

from .cases import Case

#: By case, what `measure.compare` returns, or the reason why the case was not run.
Results = dict[Case, dict[str, Any] | str]

_CACHES = ("LION_SUITE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def run(cases: Sequence[Case], device: str, seconds: float = math.inf) -> Results:
    """The caches start empty. A case that is under way after `seconds` is stopped."""
    results: Results = {}
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        for number, case in enumerate(cases, 1):
            gone = time.monotonic() - start
            print(f"[{number}/{len(cases)}, {gone:.0f} s] {case}", file=sys.stderr)
            left = None if seconds == math.inf else seconds - gone
            results[case] = _run_one(case, device, Path(folder), left)
    return results


def _run_one(case: Case, device: str, folder: Path, seconds: float | None) -> dict[str, Any] | str:
    output = folder / f"{case}.json"
    caches = {name: str(folder / name) for name in _CACHES}
    try:
        worker = subprocess.run(
            [sys.executable, "-m", "benchmarks.worker", json.dumps(case), device, output],
            cwd=Path(__file__).parents[1],
            env={**os.environ, **ENVIRONMENT[device], **caches, "KERAS_BACKEND": "tensorflow"},
            capture_output=True,
            text=True,
            timeout=seconds,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return OUT_OF_TIME
    if worker.returncode:
        print(worker.stderr[-2000:], file=sys.stderr)
    if not output.exists():
        return f"its process ended with exit status {worker.returncode}"
    return json.loads(output.read_text())
