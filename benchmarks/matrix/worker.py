"""Measures cells of one interface in a process of their own, and appends a line for each."""

import gc
import json
import os
import sys
import time
from statistics import median
from typing import Any

from ..cases import OURS
from ..measure import compare, reason
from .cells import Cell
from .contenders import contenders

_SECONDS = 0.6


def measure(cell: Cell, seed: int, cpu_time: bool) -> dict[str, Any]:
    clock = time.process_time if cpu_time else time.perf_counter
    found = compare(contenders(cell, seed), lambda _: None, clock=clock, seconds=_SECONDS, least=5)
    runs = {name: x for name, x in found.items() if isinstance(x, dict)}
    if len(runs) == 1:
        return {"not run": f"stock fails: {[*found.values()][-1]}"}
    sides = [runs.pop(OURS), min(runs.values(), key=lambda run: median(run["times"]))]
    return {
        "step": [median(side["times"]) for side in sides],
        **{name: [side[name] for side in sides] for name in ("first step", "first step's memory")},
    }


def main(cells: list[Cell], seed: int, cpu_time: bool, results: str) -> None:
    if cpu_time:  # Each framework starts a thread for each core.
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, [cores[os.getpid() % len(cores)]])
    # A framework's first step also pays for its own start, which is neither side's cost.
    for step in contenders(Cell(cells[0].interface, "SGD", "mlp", "float32"), 0).values():
        step.prepare()()
    for cell in cells:
        try:
            found = measure(cell, seed, cpu_time)
        except Exception as error:
            found = {"not run": reason(error)}
        with open(results, "a", encoding="utf-8") as file:
            print(json.dumps({"cell": cell, "seed": seed, **found}), file=file)
        gc.collect()


if __name__ == "__main__":
    listed, *rest = json.loads(sys.argv[1])
    main([Cell(*cell) for cell in listed], *rest)
