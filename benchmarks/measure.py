"""Timing steps in turns, and the memory that a step needs beside its tensors."""

import ctypes
import gc
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from lion_core._util.lists import one_line

from .cases import OURS

#: Takes one step.
Step = Callable[[], object]

_MOST_ROUNDS = 200


class Prepared(NamedTuple):
    """A step that needs work before it which is not to be timed, such as new gradients."""

    prepare: Callable[[], Step]


def compare(
    steps: Mapping[str, Step | Prepared],
    extra_bytes: Callable[[Step], int | None],
    synchronize: Callable[[], object] = lambda: None,
    clock: Callable[[], float] = time.perf_counter,
    seconds: float = 4.0,
    least: int = 7,
) -> dict[str, dict[str, Any] | str]:
    """Each contender's seconds and peak extra bytes, or why a peer could not take its first step.

    `synchronize` waits until the device has done all that it was given. The rounds go on for so
    many `seconds`, and are at `least` so many.
    """

    def ready(step: Step | Prepared) -> Step:
        return step.prepare() if isinstance(step, Prepared) else step

    def timed(step: Step | Prepared) -> float:
        take = ready(step)
        synchronize()
        gc.disable()  # As in `timeit`: a full collection would fall on one contender or another.
        try:
            start = clock()
            take()
            synchronize()
            return clock() - start
        finally:
            gc.enable()

    def first(step: Step | Prepared) -> dict[str, Any]:
        taken = []
        grown = resident_growth(lambda: taken.append(timed(step)))
        return {"first step": taken[0], "first step's memory": grown, "times": []}

    results: dict[str, Any] = {}
    for name, step in steps.items():
        try:
            results[name] = first(step)
        except Exception as error:
            if name == OURS:
                raise
            results[name] = reason(error)
    steps = {name: step for name, step in steps.items() if not isinstance(results[name], str)}
    for step in steps.values():
        timed(step)  # Some compile again once their state exists.
    deadline = clock() + seconds
    for done in range(_MOST_ROUNDS):
        if done >= least and clock() > deadline:
            break
        for name, step in steps.items():
            results[name]["times"].append(timed(step))
    for name, step in steps.items():
        results[name]["extra memory"] = extra_bytes(ready(step))
    return results


def reason(error: Exception) -> str:
    return one_line(f"{type(error).__name__}: {error}")


def resident_growth(step: Step) -> int | None:
    """How far the process's resident memory rises during a step. None except on Linux."""
    gc.collect()
    try:
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # Or freed memory would be used again unseen.
        Path("/proc/self/clear_refs").write_text("5")  # Resets this process's peak.
    except OSError:
        step()
        return None
    before = peak_resident()
    step()
    return peak_resident() - before


def peak_resident() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
