"""One of two processes that train under FSDP2, and save a distributed checkpoint."""

import sys
from pathlib import Path

import torch
from torch import distributed
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard

import lion_torch
from tests.convert.support import decay_groups, network, train

if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    distributed.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    model = fully_shard(network())
    optimizer = torch.optim.AdamW(decay_groups(model))
    train(model, optimizer)
    weights, state = get_state_dict(model, optimizer)
    checkpoint.save({"model": weights, "optimizer": state}, checkpoint_id=folder / "step")
    lion_torch.snapshot(optimizer, model).save(folder / f"live{rank}.safetensors")
    distributed.destroy_process_group()
