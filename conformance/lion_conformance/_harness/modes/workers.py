"""Running backends side by side, each in its own process, since frameworks can clash in one."""

import gc
import math
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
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

#: What a process sets before it imports a framework.
ENVIRONMENT = {
    "cpu": {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"},
    # Each framework would otherwise claim most of the GPU's memory for itself.
    "cuda": {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"},
    "mps": {"PYTORCH_ENABLE_MPS_FALLBACK": "0"},
}
OUT_OF_TIME = "the time ran out"
#: XLA keeps all the code that it compiles, and runs out of memory maps after some 350 vectors.
_PER_PROCESS = 128
_LOG_LINES = 6
#: TensorFlow has the most to compile. With few cores it would end alone, unless the others yield.
_YIELDING = 6
#: At Python's default, walking a framework's long-lived objects takes a tenth of the time.
_OBJECTS_PER_COLLECTION = 20_000


@dataclass
class Results:
    """The outcomes of one execution mode, or the reason why it was not run."""

    mode: Mode
    version: str | None = None
    device_name: str | None = None
    not_run: str | None = None
    outcomes: list[Outcome] = field(default_factory=list)


def run(
    modes: Sequence[Mode],
    vectors: Sequence[Vector],
    device: str,
    identical: bool,
    timeout: float,
    progress: Callable[[int, int], None],
    processes: int = 1,
    seconds: float = math.inf,
    watch: Callable[[list[Results]], None] = lambda _: None,
) -> list[Results]:
    """Run every vector in every mode. A process that is silent for `timeout` seconds is stopped.

    `progress` is told how many runs are done, and how many there are. Each backend has that many
    `processes`, which take the vectors in order, and begin none after `seconds`. `watch` is shown
    the results as they grow.
    """
    results = [Results(mode, not_run=mode.missing()) for mode in modes]
    backends = dict.fromkeys(result.mode.backend for result in results if not result.not_run)
    deadline = time.monotonic() + seconds
    shares = [
        _Share([x for x in results if x.mode.backend == backend and not x.not_run], iter(vectors))
        for backend in backends
    ]
    for first in range(0, len(vectors) or 1, _PER_PROCESS):
        going = [x for x in shares if x.excuse == OUT_OF_TIME and not x.results[0].not_run]
        if first and time.monotonic() >= deadline:
            break
        for share in going:
            share.waiting = iter(vectors[first : first + _PER_PROCESS])
        threads = ThreadPoolExecutor(len(going) * processes or 1)
        # The processes end first, so that no thread waits for one after an interrupt.
        with tempfile.TemporaryDirectory() as logs, threads, ExitStack() as stack:
            jobs = []
            for number, share in enumerate(going * processes):
                call, log = stack.enter_context(isolated(timeout)), Path(logs, str(number))
                jobs.append(threads.submit(share.serve, call, log, device, identical, deadline))
            while wait(jobs, timeout=0.5).not_done:
                due = [len(result.outcomes) for result in results if not result.not_run]
                progress(sum(due), len(due) * len(vectors))
                watch(results)
            for job in jobs:
                job.result()
    for share in shares:
        share.complete(vectors)
    return results


@dataclass
class _Share:
    """One backend's part of the work, from which each of its processes takes the next vector."""

    results: list[Results]
    waiting: Iterator[Vector]
    excuse: str = OUT_OF_TIME

    def serve(
        self, call: Callable[..., Any], log: Path, device: str, identical: bool, deadline: float
    ) -> None:
        backend, result, vector = self.results[0].mode.backend, self.results[0], None
        log.touch()
        try:
            version, name = call(_start, backend, device, log)
            for each in self.results:
                each.version, each.device_name = version, name
                each.not_run = None if name else f"{backend.name} finds no {device} device"
            while name and time.monotonic() < deadline and (vector := next(self.waiting, None)):
                for result in self.results:
                    result.outcomes.append(call(result.mode.run, vector, device, identical))
        except Exception as error:  # Blame the run that was under way, or else the next.
            said = log.read_text(errors="replace").splitlines()[-_LOG_LINES:]
            event = error if isinstance(error, ChildProcessError) else f"failed: {error!r}"
            lost = f"the {backend.name} process"
            detail = "\n    ".join(map(one_line, [f"{lost} {event}", *said]))
            self.excuse = f"{lost} was lost"
            if vector := vector or next(self.waiting, None):
                result.outcomes.append(Outcome(vector.name, vector.catches, "crashed", detail))

    def complete(self, vectors: Sequence[Vector]) -> None:
        """Give each mode that began an outcome for each vector, in their order."""
        for result in self.results:
            found = {outcome.vector: outcome for outcome in result.outcomes}
            result.outcomes = [
                found.get(x.name) or Outcome(x.name, x.catches, "not run", self.excuse)
                for x in (() if result.not_run else vectors)
            ]


def _start(backend: Backend, device: str, log: Path) -> tuple[str, str | None]:
    """In the new process. Returns the framework's version, and the device's name if it has one."""
    os.environ.update(ENVIRONMENT[device], KERAS_BACKEND=backend.keras)
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    if backend.name != "tensorflow" and sys.platform != "win32":
        os.nice(_YIELDING)
    with log.open("ab") as file:  # Frameworks print as they please.
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    name = backend.load().device_name(device)
    return sys.modules[backend.needs[0]].__version__, name
