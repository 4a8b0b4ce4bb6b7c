"""Running backends side by side, each in its own process, since frameworks can clash in one."""

import json
import os
import queue
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

from lion_core._util.lists import one_line

from ..check.outcome import Outcome
from ..vectors import Label
from .table import Way

_COMMAND = [sys.executable, "-P", "-m", f"{__package__}.worker"]
_ENVIRONMENT = {
    "cpu": {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"},
    # Each framework would otherwise claim most of the GPU's memory for itself.
    "cuda": {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"},
}
_LOG_LINES = 6


@dataclass
class Results:
    """The outcomes of one way, or the reason why it was not run."""

    way: Way
    version: str | None = None
    not_run: str | None = None
    outcomes: list[Outcome] = field(default_factory=list)


def run(
    ways: Sequence[Way],
    vectors: Sequence[Label],
    device: str,
    identical: bool,
    timeout: float,
    progress: Callable[[int, int], None],
) -> list[Results]:
    """Run every vector in every way. A worker that is silent for `timeout` seconds is stopped.

    `progress` is told how many runs are done, and how many there are.
    """
    results = [Results(way, not_run=way.missing()) for way in ways]
    by_backend: dict[str, list[Results]] = {}
    for result in results:
        if result.not_run is None:
            by_backend.setdefault(result.way.backend.name, []).append(result)

    inbox: queue.Queue[tuple[_Worker, str]] = queue.Queue()
    with ExitStack() as stack:
        workers = [
            _Worker(own, vectors, device, identical, inbox, stack) for own in by_backend.values()
        ]
        while busy := [worker for worker in workers if worker.pending]:
            try:
                worker, line = inbox.get(timeout=0.5)
                worker.receive(line)
            except queue.Empty:
                pass
            for worker in busy:
                if worker.pending and time.monotonic() - worker.last_heard > timeout:
                    worker.abandon(f"gave no result for {timeout:g} s, and was stopped")
            done = sum(len(result.outcomes) for result in results)
            progress(done, done + sum(len(worker.pending) for worker in workers))
    return results


class _Worker:
    def __init__(
        self,
        results: list[Results],
        vectors: Sequence[Label],
        device: str,
        identical: bool,
        inbox: "queue.Queue[tuple[_Worker, str]]",
        stack: ExitStack,
    ) -> None:
        self.pending = deque((result, vector) for vector in vectors for result in results)
        self.last_heard = time.monotonic()
        self._results, self._device = results, device
        self._backend = results[0].way.backend.name
        self._log = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115

        request = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        runs = [(result.way.label, vector.name) for result, vector in self.pending]
        asked = {"backend": self._backend, "device": device, "identical": identical, "runs": runs}
        json.dump(asked, request)
        request.seek(0)
        environment = {**os.environ, **_ENVIRONMENT[device], "KERAS_BACKEND": "tensorflow"}
        self._process = subprocess.Popen(
            _COMMAND, stdin=request, stdout=subprocess.PIPE, stderr=self._log, env=environment
        )
        stack.callback(self._stop)
        threading.Thread(target=self._listen, args=(inbox,), daemon=True).start()

    def _listen(self, inbox: "queue.Queue[tuple[_Worker, str]]") -> None:
        """Pass on each whole line, and an empty one at the end."""
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            for line in lines:
                if line.endswith(b"\n"):
                    inbox.put((self, line.decode()))
        inbox.put((self, ""))

    def receive(self, line: str) -> None:
        self.last_heard = time.monotonic()
        if not self.pending:
            return
        if not line:
            self.abandon(f"ended with exit status {self._process.wait()}")
        elif "has_device" in (message := json.loads(line)):
            self._greet(message["version"], message["has_device"])
        else:
            result, _ = self.pending.popleft()
            result.outcomes.append(Outcome.from_json(message))

    def _greet(self, version: str, has_device: bool) -> None:
        for result in self._results:
            result.version = version
            if not has_device:
                result.not_run = f"{self._backend} finds no {self._device} device"
        if not has_device:
            self.pending.clear()

    def abandon(self, event: str) -> None:
        """Blame the run that was under way, and give up those after it."""
        self._stop()
        self._log.seek(0)
        said = self._log.read().decode(errors="replace").splitlines()[-_LOG_LINES:]
        detail = "\n    ".join([f"the {self._backend} process {event}", *map(one_line, said)])
        result, vector = self.pending.popleft()
        result.outcomes.append(Outcome(vector.name, vector.catches, "crashed", detail))
        while self.pending:
            result, vector = self.pending.popleft()
            reason = f"the {self._backend} process was lost"
            result.outcomes.append(Outcome(vector.name, vector.catches, "not run", reason))

    def _stop(self) -> None:
        self._process.kill()
        self._process.wait()
