"""Time and extra memory of saving and restoring a snapshot: `python -m benchmarks.snapshots`.

AdamW on GPT-2 small's shapes, in a process for each framework. Each way takes turns with
safetensors alone, and its best time counts. Extra memory is the peak resident size above the size
before, less the state that a restore makes. It needs Linux, and counts the file's mapped pages.

With `--convert` it measures `convert` on a `torch.save` and an orbax checkpoint of that run.
With `--growth` it times a restore in torch of 300 and of 3,000 tensors of one shape instead.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import lion_core

from .measure import resident_growth
from .shapes import SHAPES, random_arrays
from .snapshot_runs import RULE, RUNS

MAX_TIME, MAX_TENSORS, ROUNDS = 2, 2, 3
FEW, MANY, MAX_GROWTH = 300, 3000, 15


def measured(work: Callable[[], object]) -> dict[str, float]:
    start = time.perf_counter()
    grown = resident_growth(work)
    return {"seconds": time.perf_counter() - start, "bytes": grown}


def framework(name: str, model: str, folder: str) -> dict[str, Any]:
    """By way, the best seconds and the most extra bytes."""
    from safetensors import numpy as plain

    ours, theirs = Path(folder, "snapshot"), Path(folder, "plain")
    weights = dict(zip(names_of(model), random_arrays(model, 0.02), strict=True))
    run, largest = RUNS[name](weights), max(x.nbytes for x in weights.values())
    del weights

    def save_plain() -> None:
        plain.save_file(run.arrays(), theirs)
        with theirs.open("rb+") as file:  # As a snapshot is, before it replaces the old one.
            os.fsync(file.fileno())

    ways: dict[str, Callable[[], object]] = {
        "safetensors: save": save_plain,
        "snapshot(out=)": lambda: run.snapshot(out=ours),
        "snapshot().save()": lambda: run.snapshot().save(ours),
        "safetensors: load": lambda: run.assign(plain.load_file(theirs)),
        "restore(weights=True)": lambda: run.restore(lion_core.Snapshot.load(ours), weights=True),
        "restore() of a port": lambda: run.restore(lion_core.Snapshot.load(Path(folder, "port"))),
    }
    write_port(run.snapshot(out=ours), Path(folder, "port"))
    size, found = ours.stat().st_size, {way: [] for way in ways}
    for _ in range(ROUNDS):
        for way, work in ways.items():
            if way.startswith("restore"):
                run.clear()
            found[way].append(measured(work))
    slots, made = size * 2 // 3 * (name != "keras"), size * (name == "jax")
    kept = {"safetensors: load": made, "restore(weights=True)": made or slots}
    kept["restore() of a port"] = slots
    return {
        way: {
            "seconds": min(x["seconds"] for x in rounds),
            "tensors": max(0, max(x["bytes"] for x in rounds) - kept.get(way, 0)) / largest,
        }
        for way, rounds in found.items()
    }


def names_of(model: str) -> list[str]:
    return [f"p{at}" for at in range(len(SHAPES[model]))]


def write_port(snap: lion_core.Snapshot, path: Path) -> None:
    """The run with every matrix transposed and every name lost, so that only values match them."""
    from lion_porting.snapshot import Reading, Run

    readings = {
        f"other{at}": Reading(
            RULE, 1, snap.weights[name].T, {s: snap._slot(s)[name].T for s in RULE.slots}
        )
        for at, name in enumerate(reversed(list(snap.weights)))
    }
    Run("numpy", 1, readings).snapshot(RULE).save(path)


def against_safetensors(model: str, names: list[str], command: list[str]) -> int:
    met, alone = True, 1.0
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            found = json.loads(subprocess.check_output([*command, name, folder]))
            size = Path(folder, "snapshot").stat().st_size
        print(f"{name}, {model}: a file of {size / 1e6:.0f} MB")
        for way, result in found.items():
            alone = result["seconds"] if way.startswith("safetensors") else alone
            ratio, tensors = result["seconds"] / alone, result["tensors"]
            print(f"  {way:22} {result['seconds']:5.2f} s {ratio:5.2f} x {tensors:5.2f} tensors")
            if way in ("snapshot(out=)", "restore(weights=True)"):
                met = met and ratio <= MAX_TIME and tensors <= MAX_TENSORS
    print(f"within {MAX_TIME} x the time, and {MAX_TENSORS} of the largest tensor: {met}")
    return 0 if met else 1


def checkpoint(model: str, path: str) -> dict[str, float]:
    import torch

    params = {f"p{at}": torch.from_numpy(w) for at, w in enumerate(random_arrays(model, 0.02))}
    optimizer = torch.optim.AdamW(params.values())
    for param in params.values():
        param.grad = param.detach()
    optimizer.step()
    torch.save({"model": params, "optimizer": optimizer.state_dict()}, path)
    return {"largest": max(param.nbytes for param in params.values())}


def conversion(model: str, path: str) -> dict[str, float]:
    from lion_conformance import convert

    return measured(lambda: convert(path, f"{path}.converted", order="model", clip=None))


def orbax_checkpoint(model: str, path: str) -> dict[str, float]:
    import optax
    import orbax.checkpoint as ocp

    params = {f"p{at}": w for at, w in enumerate(random_arrays(model, 0.02))}
    _, state = optax.adam(0.1).update(params, optax.adam(0.1).init(params))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(f"{path}.orbax", {"params": params, "opt_state": state})
    return {}


def orbax_conversion(model: str, path: str) -> dict[str, float]:
    import tensorstore  # noqa: F401  # Its code is no tensor.

    from lion_conformance import convert

    rule = lion_core.Adam(like="optax")
    return measured(lambda: convert(f"{path}.orbax", f"{path}.converted", rule=rule))


CONVERTING = {"torch.save": checkpoint, "convert": conversion}
CONVERTING |= {"orbax": orbax_checkpoint, "convert orbax": orbax_conversion}


def restore_seconds(count: int, scale: float) -> float:
    """CPU time, the best of three. At a scale of 0 only their names tell the tensors apart."""
    import torch

    import lion_torch

    torch.manual_seed(0)
    params = {f"p{at}": scale * torch.randn(8, 8) for at in range(count)}
    optimizer = lion_torch.from_rule(RULE, params.items(), fused=False)
    snap = lion_torch.snapshot(optimizer, params)
    work = partial(lion_torch.restore, snap, optimizer, params)
    return min(timeit.repeat(work, timer=time.process_time, number=1, repeat=3))


def growth() -> int:
    ratios = []
    for values, scale in {"distinct": 1.0, "zero": 0.0}.items():
        few, many = (restore_seconds(count, scale) for count in (FEW, MANY))
        ratios.append(many / few)
        print(f"{values} tensors: {FEW} in {few:.2f} s, {MANY} in {many:.2f} s, {many / few:.1f} x")
    met = max(ratios) < MAX_GROWTH
    print(
        f"under {MAX_GROWTH} x the time for {MANY // FEW} x the tensors: {'yes' if met else 'NO'}"
    )
    return 0 if met else 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=SHAPES, default="gpt2")
    parser.add_argument("--frameworks", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--convert", action="store_true")
    parser.add_argument("--growth", action="store_true")
    parser.add_argument("--half", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.growth:
        return growth()
    if arguments.half:
        name, path = arguments.half
        work = partial(framework, name) if name in RUNS else CONVERTING[name]
        print(json.dumps(work(arguments.model, path)))
        return 0

    command = [sys.executable, "-m", __spec__.name, "--model", arguments.model, "--half"]
    if not arguments.convert:
        return against_safetensors(arguments.model, arguments.frameworks, command)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "run.safetensors"
        results = {n: json.loads(subprocess.check_output([*command, n, path])) for n in CONVERTING}
        size = path.stat().st_size
    print(f"{arguments.model}: a file of {size / 1e6:.0f} MB")
    for name in ("convert", "convert orbax"):
        seconds, extra = results[name]["seconds"], results[name]["bytes"]
        tensors = extra / results["torch.save"]["largest"]
        print(f"{name}: {seconds:.1f} s, {extra / 1e6:.0f} MB, {tensors:.2f} x the largest tensor")
    return 0


if __name__ == "__main__":
    sys.exit(main())
