"""Running backends side by side, each in its own process, since frameworks can clash in one."""

import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lion_core._util.lists import one_line

from ..._common.isolated import isolated
from ..check.outcome import Outcome
from ..vectors import Vector
from .table import Backend, Mode

_ENVIRONMENT = {
    "cpu": {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"},
    # Each framework would otherwise claim most of the GPU's memory for itself.
    "cuda": {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"},
}
_LOG_LINES = 6


@dataclass
class Results:
    """The outcomes of one execution mode, or the reason why it was not run."""

    mode: Mode
    version: str | None = None
    not_run: str | None = None
    outcomes: list[Outcome] = field(default_factory=list)


def run(
    modes: Sequence[Mode],
    vectors: Sequence[Vector],
    device: str,
    identical: bool,
    timeout: float,
    progress: Callable[[int, int], None],
) -> list[Results]:
    """Run every vector in every mode. A process that is silent for `timeout` seconds is stopped.

    `progress` is told how many runs are done, and how many there are.
    """
    results = [Results(mode, not_run=mode.missing()) for mode in modes]
    backends = dict.fromkeys(result.mode.backend for result in results if not result.not_run)
    # The processes end first, so that no thread waits for one after an interrupt.
    with tempfile.TemporaryDirectory() as logs, ThreadPoolExecutor() as pool, ExitStack() as stack:
        jobs = []
        for backend in backends:
            own = [x for x in results if x.mode.backend == backend and not x.not_run]
            call, log = stack.enter_context(isolated(timeout)), Path(logs, backend.name)
            jobs.append(pool.submit(_run_backend, call, log, own, vectors, device, identical))
        while wait(jobs, timeout=0.5).not_done:
            due = [len(result.outcomes) for result in results if not result.not_run]
            progress(sum(due), len(due) * len(vectors))
        for job in jobs:
            job.result()
    return results


def _run_backend(
    call: Callable[..., Any],
    log: Path,
    results: list[Results],
    vectors: Sequence[Vector],
    device: str,
    identical: bool,
) -> None:
    backend = results[0].mode.backend
    log.touch()
    try:
        version, has_device = call(_start, backend, device, log)
        for result in results:
            result.version = version
            result.not_run = None if has_device else f"{backend.name} finds no {device} device"
        for vector in vectors if has_device else ():
            for result in results:
                result.outcomes.append(call(result.mode.run, vector, device, identical))
    except Exception as error:  # Blame the run that was under way, and give up those after it.
        said = log.read_text(errors="replace").splitlines()[-_LOG_LINES:]
        event = error if isinstance(error, ChildProcessError) else f"failed: {error!r}"
        lost = f"the {backend.name} process"
        blamed = min(results, key=lambda result: len(result.outcomes))
        vector = vectors[len(blamed.outcomes)]
        detail = "\n    ".join(map(one_line, [f"{lost} {event}", *said]))
        blamed.outcomes.append(Outcome(vector.name, vector.catches, "crashed", detail))
        for result in results:
            rest = vectors[len(result.outcomes) :]
            result.outcomes += [
                Outcome(x.name, x.catches, "not run", f"{lost} was lost") for x in rest
            ]


def _start(backend: Backend, device: str, log: Path) -> tuple[str, bool]:
    """In the new process. Returns the framework's version, and whether it has the device."""
    os.environ.update(_ENVIRONMENT[device], KERAS_BACKEND="tensorflow")
    with log.open("ab") as file:  # Frameworks print as they please.
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    has_device = backend.load().has_device(device)
    return sys.modules[backend.needs[0]].__version__, has_device
