"""The host's time for a step of many tiny tensors and DTensors: `python -m benchmarks.host_time`.

On a GPU that time is spent before the kernels can start. It exits with 1 if one of ours takes
longer for DTensors than stock's fastest class.
"""

import argparse
import statistics
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import lion_torch
from lion_torch import optim

from .measure import compare

_TENSORS = 291  # As in Llama 3 8B.
_CONTENDERS: dict[str, tuple[Any, dict[str, bool]]] = {
    "torch.optim, fused": (torch.optim, {"fused": True}),
    "torch.optim, foreach": (torch.optim, {"foreach": True}),
    "lion_torch.optim": (optim, {}),
    "lion_torch": (lion_torch, {}),
    "lion_torch, capturable": (lion_torch, {"capturable": True}),
}


def _parameters(mesh: Any) -> list[torch.Tensor]:
    def tensor() -> torch.Tensor:
        return DTensor.from_local(torch.ones(4, 4), mesh, [Shard(0)]) if mesh else torch.ones(4, 4)

    params = [tensor().requires_grad_() for _ in range(_TENSORS)]
    for param in params:
        param.grad = tensor()
    return params


def main() -> int:
    argparse.ArgumentParser(prog="python -m benchmarks.host_time", description=__doc__).parse_args()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    meshes = {"plain": None, "sharded": init_device_mesh("cpu", (2,))}
    steps = {
        f"{name} {kind}": module.AdamW(_parameters(mesh), **how).step
        for name, (module, how) in _CONTENDERS.items()
        for kind, mesh in meshes.items()
    }
    ms = {}
    for label, measured in compare(steps, lambda _: None).items():
        if isinstance(measured, str):
            sys.exit(measured)
        ms[label] = 1e3 * statistics.median(measured["times"])
    print(f"AdamW on {_TENSORS} tensors of 16 elements; median ms a step\n")
    print("| Class | Plain tensors | DTensors |\n|---|---|---|")
    for name in _CONTENDERS:
        print(f"| {name} | {ms[f'{name} plain']:.2f} | {ms[f'{name} sharded']:.2f} |")
    sharded = [ms[f"{name} sharded"] for name in _CONTENDERS]
    return int(max(sharded[2:]) > min(sharded[:2]))


if __name__ == "__main__":
    sys.exit(main())
