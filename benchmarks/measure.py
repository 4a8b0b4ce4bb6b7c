"""Timing steps in turns, and the memory that a step needs beside its tensors."""

import ctypes
import gc
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path

#: Takes one step, and returns when it is complete.
Step = Callable[[], object]

_LEAST_ROUNDS, _MOST_ROUNDS, _SECONDS = 7, 200, 8.0


def compare(
    steps: Mapping[str, Step], extra_bytes: Callable[[Step], int | None]
) -> dict[str, dict[str, object]]:
    """Each contender's first step, later steps (in seconds) and peak extra bytes."""
    first = {name: _seconds(step) for name, step in steps.items()}
    for step in steps.values():
        step()  # Some compile again once their state exists.
    times: dict[str, list[float]] = {name: [] for name in steps}
    deadline = time.perf_counter() + _SECONDS
    for done in range(_MOST_ROUNDS):
        if done >= _LEAST_ROUNDS and time.perf_counter() > deadline:
            break
        for name, step in steps.items():
            times[name].append(_seconds(step))
    return {
        name: {"first": first[name], "times": times[name], "extra": extra_bytes(step)}
        for name, step in steps.items()
    }


def resident_growth(step: Step) -> int | None:
    """How far the process's resident memory rises during a step. None except on Linux."""
    gc.collect()
    try:
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # Or freed memory would be used again unseen.
        Path("/proc/self/clear_refs").write_text("5")  # Resets this process's peak.
    except OSError:
        return None
    before = _peak_resident()
    step()
    return _peak_resident() - before


def _peak_resident() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _seconds(step: Step) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start
