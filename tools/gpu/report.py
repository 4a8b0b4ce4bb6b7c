"""What has been found so far, its verdict, and its Markdown file."""

import getpass
import os
import platform
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from benchmarks import running
from benchmarks.cases import Case, level_with_peers
from benchmarks.report import markdown, table
from lion_conformance._cli.check_backends import tally
from lion_conformance._cli.common import AGREES, COULD_NOT_RUN, DIFFERS
from lion_conformance._harness.check.outcome import Outcome
from lion_conformance._harness.modes import Mode
from lion_conformance._harness.modes.workers import OUT_OF_TIME, Results
from lion_conformance._harness.vectors import Vector
from lion_core._files.replacing import write_whole

from .torch_checks import FAILED, NOT_RUN, PASSED

_PACKAGES = (
    *("numpy", "torch", "triton", "llvmlite", "jax", "jaxlib", "optax", "tensorflow", "keras"),
    *("lion-pytorch", "torch-optimi"),
)
_FAILURES_SHOWN = 10  # For each mode.
_TITLE = "# lion-suite on "


def is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_TITLE)) == _TITLE.encode()


class Report:
    """A run is complete with the core vectors, the checks and the `needed` timings.

    Attributes:
        devices: By a mode's label, the name of the device that it found.
        outcomes: By a mode's label, and then by the vector's name.
        checks: By name, the verdict and its cause.
        under_way: The stage, until the run has ended.
    """

    def __init__(
        self,
        path: Path,
        device: str,
        modes: list[Mode],
        vectors: list[Vector],
        checks: list[str],
        cases: list[Case],
        needed: list[Case],
    ) -> None:
        self._path, self.device, self.modes, self._needed = path, device, modes, needed
        self.core, self._vectors = [x for x in vectors if x.core], vectors
        self.devices: dict[str, str] = {}
        self.outcomes: dict[str, dict[str, Outcome]] = {mode.label: {} for mode in modes}
        self.checks = dict.fromkeys(checks, (NOT_RUN, OUT_OF_TIME))
        self.timings: running.Results = dict.fromkeys(cases, OUT_OF_TIME)
        self.under_way: str | None = None
        self._obstacles = {mode.label: mode.missing() for mode in modes}
        self._start, self._versions = time.monotonic(), _versions()

    def add(self, results: Sequence[Results]) -> None:
        """They may still be growing. A vector that was never begun gets no outcome."""
        for result in results:
            label = result.mode.label
            self._obstacles[label] = self._obstacles[label] or result.not_run
            if result.device_name:
                self.devices[label] = result.device_name
            for x in list(result.outcomes):
                if x.status == "crashed" and label not in self.devices:  # As on import.
                    alike = (m.label for m in self.modes if m.backend == result.mode.backend)
                    self._obstacles |= dict.fromkeys(alike, x.detail)
                if x.status != "not run" or not x.detail.endswith((OUT_OF_TIME, "was lost")):
                    self.outcomes[label].setdefault(x.vector, x)
        self.save()

    def obstacle(self, mode: Mode) -> str | None:
        """Why the mode cannot run here, if that is known."""
        return self._obstacles[mode.label]

    def has(self, backend: str) -> bool:
        """Whether that framework has found the device."""
        return any(x.backend.name == backend and x.label in self.devices for x in self.modes)

    def verdict(self) -> tuple[int, str]:
        outcomes = [x for own in self.outcomes.values() for x in own.values()]
        checks = Counter(verdict for verdict, _ in self.checks.values())
        if (failures := sum(x.failed for x in outcomes)) or checks[FAILED]:
            return DIFFERS, f"FAILED: {failures} runs of vectors and {checks[FAILED]} checks."
        if any(x.status == "crashed" for x in outcomes):
            return COULD_NOT_RUN, "INCOMPLETE: a process was lost."
        modes = [mode for mode in self.modes if not self.obstacle(mode)]
        if not modes:
            return COULD_NOT_RUN, f"NOT RUN: no framework finds a {self.device} device."
        lacking = {
            "runs of core vectors": sum(
                x.name not in self.outcomes[mode.label] for mode in modes for x in self.core
            ),
            "checks": sum(cause == OUT_OF_TIME for _, cause in self._checks().values()),
            "timings": sum(
                isinstance(x, str) and (case in self._needed or x != OUT_OF_TIME)
                for case, x in self.timings.items()
                if not self._absence(case.backend)
            ),
        }
        if told := ", ".join(f"{count} {what}" for what, count in lacking.items() if count):
            return COULD_NOT_RUN, f"INCOMPLETE: all that ran agrees, but these did not: {told}."
        if not any(x.passed for x in outcomes):
            return COULD_NOT_RUN, "INCOMPLETE: no vector was run."
        return (
            AGREES,
            f"Passed: {checks[PASSED]} checks, and of the vectors' runs {tally(outcomes)}.",
        )

    def save(self) -> str:
        """Replaces the file in one move, and returns its text."""
        seconds = time.monotonic() - self._start
        took = f"It took {seconds:.0f} s."
        if self.under_way:
            took = f"The run had not ended after {seconds:.0f} s. It was at {self.under_way}."
        timings = {case: self._absence(case.backend) or x for case, x in self.timings.items()}
        measured = [case for case, x in timings.items() if not isinstance(x, str)]
        checks = [[name, *found] for name, found in self._checks().items()]
        sections = {
            "Versions": table(["Software", "Version"], self._versions),
            "Vectors": self._vector_tables(),
            "Checks": table(["Check", "Result", "Cause"], checks),
        }
        parts = [
            f"{_TITLE}{self.device}\n\n{self.verdict()[1]} {took}\n\n",
            *(f"## {title}\n\n{text}" for title, text in sections.items() if text),
            markdown(timings, level_with_peers(measured), (), every_peer=True),
        ]
        text = without_private("".join(parts)).rstrip() + "\n"
        write_whole(self._path, lambda partial: partial.write_text(text, encoding="utf-8"))
        return text

    def _absence(self, backend: str) -> str | None:
        """Why nothing of that framework can run, if that is known."""
        obstacles = [self.obstacle(x) for x in self.modes if x.backend.name == backend]
        return obstacles[0] if obstacles and all(obstacles) else None

    def _checks(self) -> dict[str, tuple[str, str]]:
        absence = self._absence("torch")
        return dict.fromkeys(self.checks, (NOT_RUN, absence)) if absence else self.checks

    def _vector_tables(self) -> str:
        rows, details = [], []
        for mode in self.modes:
            own = self.outcomes[mode.label]
            told = [f"not run: {self.obstacle(mode)}", ""]
            if not self.obstacle(mode):
                others = [x for x in self._vectors if not x.core]
                told = [_tally(own, vectors) for vectors in (self.core, others)]
            rows.append([mode.label, self.devices.get(mode.label, ""), *told])
            details += [[mode.label, *row] for row in _details(list(own.values()))]
        summary = table(["Mode", "Device", "Core vectors", "Other vectors"], rows)
        return summary + table(["Mode", "Vectors", "What happened"], details)


def _tally(outcomes: dict[str, Outcome], vectors: list[Vector]) -> str:
    found = [outcomes[x.name] for x in vectors if x.name in outcomes]
    late = len(vectors) - len(found)
    return ", ".join(filter(None, [tally(found), f"{late} not begun" if late else ""]))


def _details(outcomes: list[Outcome]) -> list[list[str]]:
    wrong = [x for x in outcomes if x.failed or x.status == "crashed"]
    rows = [[x.vector, x.detail] for x in wrong[:_FAILURES_SHOWN]]
    close = [x for x in outcomes if x.status == "close"]
    for listed, what in ((wrong[_FAILURES_SHOWN:], "fail too"), (close, "close, not identical")):
        rows += [[", ".join(x.vector for x in listed), what]] if listed else []
    skipped = Counter(x.detail for x in outcomes if x.status == "not run")
    return rows + [[str(count), f"not run: {reason}"] for reason, count in skipped.items()]


def without_private(text: str) -> str:
    """Errors quote paths, and may name the host or the user."""
    own = sorted({str(Path.home()), str(Path.cwd()), sys.prefix}, key=len, reverse=True)
    for folder in (x for x in own if len(Path(x).parts) > 1):  # They may hold spaces.
        for spelling in (folder, repr(folder)[1:-1]):
            text = text.replace(spelling, "/folder")
    text = re.sub(r"""(?<![\w.])(?:[A-Za-z]:|~|\.\.?)?[/\\]+[\w.][^\s'"|,()]*""", "<path>", text)
    names = {platform.node(), platform.node().partition(".")[0]}
    with suppress(KeyError, OSError):  # A container's user may have no name.
        names.add(getpass.getuser())
    for name in sorted(filter(None, names), key=len, reverse=True):
        text = re.sub(rf"(?<![\w-]){re.escape(name)}(?![\w-])", "<name>", text)
    return text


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
