"""The command's stages, the most telling first, each within its share of the time."""

import argparse
import os
import signal
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from benchmarks import running
from benchmarks.cases import ACCELERATOR_CASES, AGAINST_FUSED, Case
from benchmarks.shapes import SHAPES
from lion_conformance._cli.common import COULD_NOT_RUN, Progress
from lion_conformance._common.isolated import isolated
from lion_conformance._harness.modes import DEVICES, MODES, workers
from lion_conformance._harness.vectors import Vector, shipped
from lion_core._files.replacing import check_output
from tools import gpu

from . import torch_checks
from .report import Report, is_report

#: A process that is silent for so long is stopped.
_TIMEOUT = 90.0
#: A timing gets so long, or half of what is left, so that a slow one does not crowd out the rest.
_CASE = 60.0
#: Compiling takes the time, but each process also holds a context on the device.
_MOST_PROCESSES = 8

#: Takes the time at which it must begin nothing more.
_Stage = Callable[[float], None]


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    vectors = [x for x in shipped() if any(fnmatchcase(x.name, name) for name in args.vector)]
    if not vectors:
        parser.error("--vector matches no vector")
    if not 0 < args.minutes < 10_000:
        parser.error(f"--minutes must be between 0 and 10000, got {args.minutes:g}")
    if not args.output.parent.is_dir():
        parser.error("--output must name a file in a folder that exists")
    try:
        check_output(args.output, (), is_report, args.force)
    except ValueError as error:
        parser.error(f"--output {error}")
    vectors.sort(key=_urgency)
    modes = [
        x for x in MODES.values() if args.device in x.devices and x.backend.name in args.backend
    ]
    first, cases = (
        [x._replace(model=args.model or x.model) for x in cases if x.backend in args.backend]
        for cases in (AGAINST_FUSED, ACCELERATOR_CASES)
    )
    checks = list(torch_checks.CHECKS) if "torch" in args.backend else []
    report = Report(args.output, args.device, modes, vectors, checks, cases, first)
    others = [name for name in args.backend if name != "torch"]
    # With the share of the time by which each ends. What one leaves goes to the next.
    stages: list[tuple[str, float, _Stage]] = [
        ("torch's core vectors", 0.2, partial(_vectors, report, ["torch"], report.core)),
        ("torch's checks", 0.35, partial(_checks, report)),
        ("timings against torch's fused optimizers", 0.55, partial(_timings, report, first)),
        ("the other frameworks' core vectors", 0.7, partial(_vectors, report, others, report.core)),
        ("the other timings", 0.8, partial(_timings, report, cases)),
        ("torch's other vectors", 0.9, partial(_vectors, report, ["torch"], vectors)),
        ("the other frameworks' other vectors", 0.97, partial(_vectors, report, others, vectors)),
        ("the rest of torch's vectors", 0.97, partial(_vectors, report, ["torch"], vectors)),
    ]
    is_whole = _run(stages, report, 60 * args.minutes)
    print(f"{report.save()}\nThis report is in {args.output}.")
    return report.verdict()[0] or (0 if is_whole else COULD_NOT_RUN)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m tools.gpu", description=gpu.__doc__)
    add = parser.add_argument
    backends = list(dict.fromkeys(x.backend.name for x in MODES.values() if "cuda" in x.devices))
    accelerator = "mps" if sys.platform == "darwin" else "cuda"
    add("--device", choices=DEVICES, default=accelerator, help="cuda is ROCm too; cpu rehearses")
    add("--minutes", type=float, default=9, help="stop after this long (default: 9)")
    add("--backend", nargs="+", choices=backends, default=backends)
    add("--vector", nargs="+", default=["*"], metavar="PATTERN")
    add("--model", choices=SHAPES, help="benchmark on these shapes, if memory is short")
    add("--output", type=Path, default=Path("gpu-report.md"))
    add("--force", action="store_true", help="replace a file that is no such report")
    return parser


def _urgency(vector: Vector) -> tuple[bool, bool, int]:
    """The core set first, long runs last, and the rules mixed, since the time may run out."""
    return not vector.core, vector.stream.steps > 100, zlib.crc32(vector.name.encode())


def _run(stages: list[tuple[str, float, _Stage]], report: Report, seconds: float) -> bool:
    """False if it was stopped from outside."""
    start = time.monotonic()
    try:
        with _interrupted_after(seconds):
            for name, share, stage in stages:
                print(f"[{time.monotonic() - start:.0f} s] {name}", file=sys.stderr, flush=True)
                report.under_way = name
                report.save()
                stage(start + share * seconds)
    except KeyboardInterrupt:
        if time.monotonic() - start < seconds:
            return False
    report.under_way = None
    return True


@contextmanager
def _interrupted_after(seconds: float) -> Iterator[None]:
    """Within it, SIGTERM acts as Ctrl-C does, which ends the processes that are at work."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    timer = threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGTERM))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        signal.signal(signal.SIGTERM, before)


def _vectors(report: Report, backends: list[str], vectors: list[Vector], until: float) -> None:
    """Those that have no outcome yet. The first call for a backend also finds its device."""
    modes = [x for x in report.modes if x.backend.name in backends and not report.obstacle(x)]
    due = [x for x in vectors if any(x.name not in report.outcomes[mode.label] for mode in modes)]
    is_known = all(mode.label in report.devices for mode in modes)
    if is_known and not (due and time.monotonic() < until):
        return
    sharing = len({mode.backend for mode in modes})
    processes = max(1, min(_MOST_PROCESSES, (os.cpu_count() or 1) // 2) // sharing)
    with Progress("runs") as progress:
        left = until - time.monotonic()
        found = workers.run(
            modes, due, report.device, False, _TIMEOUT, progress, processes, left, report.add
        )
    report.add(found)


def _checks(report: Report, until: float) -> None:
    """A new process follows each failure, which may have left the device unusable."""
    waiting = list(report.checks) if report.has("torch") else []
    while waiting and time.monotonic() < until:
        with isolated(_TIMEOUT) as call:
            while waiting and time.monotonic() < until:
                name = waiting.pop(0)
                try:
                    report.checks[name] = call(torch_checks.run, name, report.device)
                except ChildProcessError as error:
                    report.checks[name] = torch_checks.FAILED, f"its process {error}"
                report.save()
                if report.checks[name][0] == torch_checks.FAILED:
                    break


def _timings(report: Report, cases: list[Case], until: float) -> None:
    for case in cases:
        left = until - time.monotonic()
        if left > 0 and report.has(case.backend) and report.timings[case] == workers.OUT_OF_TIME:
            report.timings |= running.run([case], report.device, min(left, max(left / 2, _CASE)))
            report.save()
