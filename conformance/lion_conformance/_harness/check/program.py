"""Running someone's program on a vector, by the protocol of docs/reference/formats.md."""

import math
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from lion_core._util.lists import one_line

from ..vectors import Vector, save
from .outcome import Outcome
from .results import judge_results

#: The exit status for a vector that a program does not support, as in Automake's and Meson's tests.
SKIPPED = 77
_LOG_BYTES, _LOG_LINES = 4096, 6


def words_of(command: str) -> list[str]:
    """A file's path, or else a program and its arguments. No shell reads them."""
    try:
        words = (
            [command] if os.path.isfile(command) else shlex.split(command, posix=os.name != "nt")
        )
    except ValueError as error:
        raise ValueError(f"cannot split --command into words: {error}") from None
    if not words:
        raise ValueError("--command is empty")
    if not (found := shutil.which(words[0]) or shutil.which(os.path.abspath(words[0]))):
        raise FileNotFoundError(f"{words[0]!r} is not a program that can be run")
    return [found, *words[1:]]


def judge_program(words: list[str], vector: Vector, timeout: float, *, close: bool) -> Outcome:
    about = vector.name, vector.catches
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
        given, result = (
            save(vector, Path(folder), expected=False),
            Path(folder, "result.safetensors"),
        )
        process = subprocess.Popen(
            [*words, str(given), str(result)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            status = process.wait(timeout if timeout < math.inf else None)
        except subprocess.TimeoutExpired:
            return Outcome(
                *about, "crashed", f"it gave no result for {timeout:g} s, and was stopped"
            )
        finally:
            _stop(process)
        if status == 0 and result.exists():
            return judge_results(result, vector, close=close)
        log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_BYTES))
        said = log.read().decode(errors="replace").strip().splitlines()[-_LOG_LINES:]
    if status == SKIPPED:
        return Outcome(*about, "not run", one_line(said[-1]) if said else "it is not supported")
    event = f"it ended with exit status {status}" if status else "it wrote no result"
    return Outcome(*about, "error", "\n    ".join(map(one_line, [event, *said])))


def _stop(process: subprocess.Popen[bytes]) -> None:
    """With its children, since it may be a launcher such as `cargo run`."""
    if process.poll() is None:
        if hasattr(os, "killpg"):
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.wait()
