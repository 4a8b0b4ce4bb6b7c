"""Run every vector and the benchmark on this machine's accelerator, and write one report.

The report holds versions, the device, verdicts and times, and no path or name of a host or user.
Exit codes: 0 all that ran agrees, 1 something differs, 2 no accelerator, or an incomplete run.
"""

import argparse
import getpass
import math
import os
import platform
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from importlib import metadata
from pathlib import Path

from benchmarks import report, running
from benchmarks.cases import ACCELERATOR_CASES, Case, level_with_peers
from benchmarks.shapes import SHAPES
from lion_conformance._cli.check_backends import tally, verdict
from lion_conformance._cli.common import AGREES, COULD_NOT_RUN, Progress
from lion_conformance._harness.modes import BACKENDS, DEVICES, MODES, Mode, workers
from lion_conformance._harness.modes.workers import OUT_OF_TIME, Results
from lion_conformance._harness.vectors import Vector, shipped

_PACKAGES = (
    *("lion-suite", "numpy", "torch", "triton", "jax", "jaxlib", "optax", "tensorflow", "keras"),
    *("lion-pytorch", "torch-optimi", "timm"),
)
#: The benchmark's share of the time. It runs first and alone, and the vectors get what it leaves.
_BENCHMARK_SHARE = 0.45
_TIMEOUT = 90.0
#: For each backend. Compiling takes the time, but each process also holds a context on the device.
_MOST_PROCESSES = 4
_FAILURES_SHOWN = 10  # For each mode.


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    start, seconds = time.monotonic(), 60 * args.minutes
    modes = [
        x for x in MODES.values() if args.device in x.devices and x.backend.name in args.backend
    ]
    vectors = [x for x in shipped() if any(fnmatchcase(x.name, name) for name in args.vector)]
    if not vectors:
        _parser().error("--vector matches no vector")
    vectors.sort(key=_urgency)

    # One vector tells which backends see the device.
    results = _check(modes, vectors[:1], args.device)
    present = {result.mode.backend.name for result in results if result.device_name}
    measured: running.Results = {}
    if present:
        cases = [case._replace(model=args.model or case.model) for case in ACCELERATOR_CASES]
        measured = _benchmark(cases, results, args.device, _BENCHMARK_SHARE * seconds)
        processes = max(1, min(_MOST_PROCESSES, (os.cpu_count() or 1) // len(present)))
        ready = [result.mode for result in results if result.device_name]
        left = seconds - (time.monotonic() - start)
        rerun = {x.mode.label: x for x in _check(ready, vectors, args.device, processes, left)}
        results = [rerun.get(result.mode.label, result) for result in results]
        code, message = _verdict(results, measured, present)
    else:
        code, message = COULD_NOT_RUN, f"NOT RUN: no framework finds a {args.device} device."

    parts = [
        f"# lion-suite on {args.device}\n\n{message} It took {time.monotonic() - start:.0f} s.\n\n",
        f"## Versions\n\n{report.table(['Software', 'Version'], _versions())}",
        f"## Vectors\n\n{_vectors(results)}",
        report.markdown(measured, level_with_peers(measured), (), every_peer=True),
    ]
    text = without_private("".join(parts)).rstrip() + "\n"
    args.output.write_text(text, encoding="utf-8")
    print(f"{text}\nThis report is in {args.output}.")
    return code


def without_private(text: str) -> str:
    """Errors quote paths, and may name the host or the user."""
    own = sorted({str(Path.home()), str(Path.cwd()), sys.prefix}, key=len, reverse=True)
    for folder in (
        folder for folder in own if len(Path(folder).parts) > 1
    ):  # They may hold spaces.
        for spelling in (folder, repr(folder)[1:-1]):
            text = text.replace(spelling, "/folder")
    text = re.sub(r"""(?<![\w.])(?:[A-Za-z]:|~|\.\.?)?[/\\]+[\w.][^\s'"|,()]*""", "<path>", text)
    names = {platform.node(), platform.node().partition(".")[0]}
    with suppress(KeyError, OSError):  # A container's user may have no name.
        names.add(getpass.getuser())
    for name in sorted(filter(None, names), key=len, reverse=True):
        text = re.sub(rf"(?<![\w-]){re.escape(name)}(?![\w-])", "<name>", text)
    return text


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nox -s gpu --", description=__doc__)
    add, backends = parser.add_argument, [name for name in BACKENDS if name != "numpy"]
    accelerator = "mps" if sys.platform == "darwin" else "cuda"
    add("--device", choices=DEVICES, default=accelerator, help="cuda is ROCm too; cpu rehearses")
    add("--minutes", type=float, default=8, help="begin nothing after this long")
    add("--backend", nargs="+", choices=backends, default=backends)
    add("--vector", nargs="+", default=["*"], metavar="PATTERN")
    add("--model", choices=SHAPES, help="benchmark on these shapes, if memory is short")
    add("--output", type=Path, default=Path("gpu-report.md"))
    return parser


def _urgency(vector: Vector) -> tuple[bool, bool]:
    """The core set first and long runs last, since the time may run out."""
    return not vector.core, vector.stream.steps > 100


def _check(
    modes: list[Mode],
    vectors: list[Vector],
    device: str,
    processes: int = 1,
    seconds: float = math.inf,
) -> list[Results]:
    with Progress("runs") as progress:
        return workers.run(modes, vectors, device, False, _TIMEOUT, progress, processes, seconds)


def _benchmark(
    cases: list[Case], found: list[Results], device: str, seconds: float
) -> running.Results:
    present = {result.mode.backend.name for result in found if result.device_name}
    reasons = {result.mode.backend.name: result.not_run for result in found}
    measured = running.run(
        [x for x in dict.fromkeys(cases) if x.backend in present], device, seconds
    )
    return {x: measured.get(x) or reasons.get(x.backend) or "left out" for x in cases}


def _verdict(
    results: list[Results], measured: running.Results, present: set[str]
) -> tuple[int, str]:
    code, message = verdict(results, set(), [])
    late = sum(x.detail == OUT_OF_TIME for result in results for x in result.outcomes)
    lacking = sum(isinstance(x, str) for case, x in measured.items() if case.backend in present)
    if code == AGREES and (late or lacking):
        return COULD_NOT_RUN, (
            f"INCOMPLETE: all that ran agrees, but {late} runs of vectors and {lacking} cases of "
            "the benchmark were not run. Where the time ran out, give more with --minutes."
        )
    return code, message


def _versions() -> list[list[str]]:
    rows = [["System", f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores"]]
    rows.append(["Python", platform.python_version()])
    with suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "-C", Path(__file__).parent, "rev-parse", "--short", "HEAD"]
        rows.append(["Commit", subprocess.check_output(command, stderr=subprocess.PIPE, text=True)])
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            rows.append([name, metadata.version(name)])
    return rows


def _vectors(results: list[Results]) -> str:
    rows, details = [], []
    for result in results:
        told = f"not run: {result.not_run}" if result.not_run else tally(result.outcomes)
        rows.append([result.mode.label, result.device_name or "", told])
        wrong = [x for x in result.outcomes if x.failed or x.status == "crashed"]
        about = [[x.vector, x.detail] for x in wrong[:_FAILURES_SHOWN]]
        close = [x for x in result.outcomes if x.status == "close"]
        for listed, what in (
            (wrong[_FAILURES_SHOWN:], "fail too"),
            (close, "close, not identical"),
        ):
            about += [[", ".join(x.vector for x in listed), what]] if listed else []
        skipped = Counter(x.detail for x in result.outcomes if x.status == "not run")
        about += [[str(count), f"not run: {reason}"] for reason, count in skipped.items()]
        details += [[result.mode.label, *row] for row in about]
    summary = report.table(["Mode", "Device", "Result"], rows)
    return summary + report.table(["Mode", "Vectors", "What happened"], details)


if __name__ == "__main__":
    sys.exit(main())
