"""Two ranks for `test_devices`: `python -m tests.porting.sharded_ranks FOLDER`."""

import importlib
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import lion_torch
from lion_core import Snapshot


def main(rank, folder):
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=120)
    )
    mesh, snap = init_device_mesh("cpu", (2,)), Snapshot.load(folder / "before")

    def sharded(array):
        return distribute_tensor(torch.tensor(array), mesh, [Shard(0)])

    params = {name: torch.nn.Parameter(sharded(0 * w)) for name, w in snap.weights.items()}
    optimizer = lion_torch.from_rule(snap.rule, params.items(), fused=False)
    lion_torch.restore(snap, optimizer, params, weights=True)
    for name, param in params.items():
        assert optimizer.state[param]["exp_avg"].to_local().shape == param.to_local().shape
        assert type(optimizer.state[param]["mu_product"]) is torch.Tensor
        param.grad = sharded(snap.weights[name])
    optimizer.step()
    lion_torch.snapshot(optimizer, params).save(folder / f"after-{rank}")
    dist.destroy_process_group()


if __name__ == "__main__":
    # Forked, so that torch is imported once. Its optimizers import dynamo on first use.
    importlib.import_module("torch._dynamo")
    torch.multiprocessing.start_processes(main, (Path(sys.argv[1]),), 2, start_method="fork")
