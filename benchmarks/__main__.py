"""Time the changed import against stock, and print the cells worst first.

It exits with 1 if a cell is slower than stock, and with 2 if one was not run.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from itertools import groupby
from pathlib import Path

from lion_conformance._harness.modes.workers import ENVIRONMENT

from .matrix import report
from .matrix.cells import AXES, INTERFACES, Cell, rounds
from .matrix.models import OTHER_MODELS


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    for axis, values in AXES.items():
        choices = [*values, *OTHER_MODELS] if axis == "model" else values
        parser.add_argument(f"--{axis}", nargs="+", choices=choices, default=values)
    parser.add_argument("--rounds", type=int, help="of 10: each has a tenth of the cells")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="for the shapes")
    parser.add_argument("--cpu-time", action="store_true", help="on one core, for a busy machine")
    parser.add_argument("--results", type=Path, help="keep them here, and skip the cells it has")
    parser.add_argument("--heat-map", type=Path, help="draw it into this image")
    options = parser.parse_args()

    plan = rounds(*(getattr(options, axis) for axis in AXES))[: options.rounds]
    if not (cells := [cell for each in plan for cell in each]):
        parser.error("stock has no such optimizer")
    with tempfile.TemporaryDirectory() as folder:
        kept = options.results or Path(folder, "results.jsonl")
        kept.touch()
        done = _read(kept)
        left = [cell for cell in cells if cell not in done]
        for interface, own in groupby(left, lambda cell: cell.interface):
            _run(list(own), options.seed, options.cpu_time, kept)
            print(f"{len(_read(kept)) - len(done)}/{len(left)}: {interface}", file=sys.stderr)
        done = _read(kept)
    results = {cell: done.get(cell, {"not run": "its process ended"}) for cell in cells}
    seeds = sorted({x["seed"] for x in results.values() if "seed" in x})
    print(f"{report.markdown(results)}\n\nSeed: {', '.join(map(str, seeds))}")
    speeds = report.speeds(results)
    if options.heat_map and speeds:
        report.heat_map(results, options.heat_map)
    return 2 if len(speeds) < len(cells) else int(min(speeds.values()) < report.LEVEL)


def _read(results: Path) -> report.Results:
    lines = map(json.loads, results.read_text(encoding="utf-8").splitlines())
    return {Cell(*line["cell"]): line for line in lines}


def _run(cells: list[Cell], seed: int, cpu_time: bool, results: Path) -> None:
    """With an empty kernel cache, so that a first step compiles."""
    job = json.dumps([cells, seed, cpu_time, str(results.resolve())])
    backend = {"KERAS_BACKEND": INTERFACES[cells[0].interface].keras_backend}
    with tempfile.TemporaryDirectory() as cache:
        worker = subprocess.run(
            [sys.executable, "-m", "benchmarks.matrix.worker", job],
            cwd=Path(__file__).parents[1],
            env={**os.environ, **ENVIRONMENT["cpu"], **backend, "LION_SUITE_CACHE_DIR": cache},
            capture_output=True,
            text=True,
            check=False,
        )
    if worker.returncode:
        print(worker.stderr[-2000:], file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main())
