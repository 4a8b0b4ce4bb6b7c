"""Time and extra memory of a snapshot's way from torch to JAX: `python -m benchmarks.snapshots`.

AdamW on GPT-2 small's shapes, with every matrix transposed and every name lost on the way. Each
half runs in a process of its own. Extra memory is the peak resident size above the size before, so
it needs Linux, and it counts the pages of the file that are mapped.

With `--convert` it measures `convert` on a `torch.save` and an orbax checkpoint of that run.
With `--growth` it times a restore in torch of 300 and of 3,000 tensors of one shape instead.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import lion_core

from .measure import resident_growth
from .shapes import SHAPES, random_arrays

RULE = lion_core.AdamW()
MAX_SECONDS, MAX_FILE_SIZES = 60, 2
FEW, MANY, MAX_GROWTH = 300, 3000, 15


def measured(work: Callable[[], object]) -> dict[str, float]:
    start = time.perf_counter()
    grown = resident_growth(work)
    return {"seconds": time.perf_counter() - start, "bytes": grown}


def save(model: str, path: str) -> dict[str, float]:
    import torch

    import lion_torch

    params = {f"p{at}": torch.from_numpy(w) for at, w in enumerate(random_arrays(model, 0.02))}
    optimizer = lion_torch.from_rule(RULE._with(lr=0.0), params.items(), fused=False)
    for param in params.values():
        param.grad = param.detach()
    optimizer.step()  # At lr 0 it fills the slots, and the other process can make the same weights.
    optimizer.param_groups[0]["lr"] = RULE.lr
    return measured(lambda: lion_torch.snapshot(optimizer, params).save(path))


def restore(model: str, path: str) -> dict[str, float]:
    import jax

    import lion_jax

    params = [jax.numpy.array(np.ascontiguousarray(w.T)) for w in random_arrays(model, 0.02)]
    state = jax.block_until_ready(lion_jax.from_rule(RULE).init(params))
    return measured(
        lambda: jax.block_until_ready(
            lion_jax.restore(lion_core.Snapshot.load(path), state, params, RULE)
        )
    )


HALVES = {"snapshot and save": save, "load and restore": restore}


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

    return measured(lambda: convert(path, f"{path}.converted", clip=None))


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
    parser.add_argument("--convert", action="store_true")
    parser.add_argument("--growth", action="store_true")
    parser.add_argument("--half", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.growth:
        return growth()
    if arguments.half:
        name, path = arguments.half
        print(json.dumps((HALVES | CONVERTING)[name](arguments.model, path)))
        return 0

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "run.safetensors"
        command = [sys.executable, "-m", __spec__.name, "--model", arguments.model, "--half"]
        halves = CONVERTING if arguments.convert else HALVES
        results = {n: json.loads(subprocess.check_output([*command, n, path])) for n in halves}
        size = path.stat().st_size
    print(f"{arguments.model}: a file of {size / 1e6:.0f} MB")
    if arguments.convert:
        for name in ("convert", "convert orbax"):
            seconds, extra = results[name]["seconds"], results[name]["bytes"]
            tensors = extra / results["torch.save"]["largest"]
            print(
                f"{name}: {seconds:.1f} s, {extra / 1e6:.0f} MB, {tensors:.2f} x the largest tensor"
            )
        return 0
    for name, result in results.items():
        print(f"{name}: {result['seconds']:.1f} s, {result['bytes'] / size:.2f} x the file's size")
    seconds = sum(result["seconds"] for result in results.values())
    extra = max(result["bytes"] for result in results.values())
    met = seconds < MAX_SECONDS and extra < MAX_FILE_SIZES * size
    print(
        f"under {MAX_SECONDS} s in all, and {MAX_FILE_SIZES} x the file: {'yes' if met else 'NO'}"
    )
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
