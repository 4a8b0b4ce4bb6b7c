"""One of two processes that train with a real library, and save after 3 and after 6 updates.

`python -m tests.convert.ranks FOLDER RANK JOB` leaves a folder for each of the job's runs. Each
update sees the whole batch, so that one process can go on from a checkpoint.
DeepSpeed compiles its own Adam at the first use.
"""

import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import distributed, nn
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard

from tests.convert.support import decay_groups, loss_of, network, train

ADAMW = {"lr": 0.01, "weight_decay": 0.1}
DECAY = {"warmup_num_steps": 2, "total_num_steps": 9, "warmup_max_lr": 0.01}
#: The stage, and the rest of DeepSpeed's configuration.
ZERO = {
    "zero-1": (1, {}),
    "zero-2": (2, {"gradient_clipping": 0.5}),
    "zero-3": (3, {"gradient_clipping": 0.5}),
    "zero-1-bfloat16": (1, {"bf16": {"enabled": True}}),
    "zero-3-bfloat16": (3, {"bf16": {"enabled": True}}),
    "zero-2-float16": (2, {"fp16": {"enabled": True, "initial_scale_power": 8}}),
    "zero-2-configured": (
        2,
        {
            "optimizer": {"type": "AdamW", "params": ADAMW},
            "scheduler": {"type": "WarmupDecayLR", "params": DECAY},
        },
    ),
}
DISTRIBUTED = ["sharded", "sharded-apart", "sharded-safetensors", "replicas", "replicas-apart"]
FSDP = {
    "fsdp-full": "FULL_STATE_DICT",
    "fsdp-sharded": "SHARDED_STATE_DICT",
    "fsdp-sharded-lora": "SHARDED_STATE_DICT",
}
TRAINERS_ZERO = {"trainer-zero-2": 2, "trainer-zero-2-lora": 2, "trainer-zero-3": 3}
TRAINER = {"save_steps": 3, "logging_steps": 1}


def plain(name):
    """A bias before a norm has no gradient but its rounding errors, which Adam would follow."""
    model = network()
    if name.startswith("replicas"):
        return nn.Sequential(nn.Embedding(7, 7), *(nn.Linear(7, 7, bias=False) for _ in range(4)))
    model.wide.bias = None
    model.bn = nn.Identity() if "16" in name else model.bn
    return model


def keep(name, weights):
    if distributed.get_rank() == 0:
        save_file({n: x.detach().clone() for n, x in weights.items()}, f"{name}/goal.safetensors")


def checkpoints():
    for name in DISTRIBUTED:
        is_sharded = name.startswith("sharded")
        model = fully_shard(plain(name)) if is_sharded else plain(name)
        optimizer = torch.optim.AdamW(decay_groups(model) if is_sharded else model.parameters())
        train(model, optimizer)
        both = model.state_dict(), optimizer.state_dict()
        weights, state = get_state_dict(model, optimizer) if is_sharded else both
        weights.pop("head.weight", None)  # safetensors refuses a tied one.
        form = SerializationFormat("safetensors" if "safetensors" in name else "torch_save")
        writer = dcp.FileSystemWriter(f"{name}/checkpoint-3", serialization_format=form)
        apart = name.endswith("apart")
        dcp.save(
            {"model": weights, "optim": state}, storage_writer=writer, use_collectives=not apart
        )
        train(model, optimizer)
        keep(name, {n: x.full_tensor() if is_sharded else x for n, x in model.named_parameters()})


def imported_deepspeed():
    import deepspeed

    deepspeed.ops.__compatible_ops__.pop("deepspeed_shm_comm", None)  # So that it uses gloo's.
    return deepspeed


def zero():
    deepspeed = imported_deepspeed()
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # torch's plain kernels do it.
    for name, (stage, rest) in ZERO.items():
        model, optimizer, scheduler = plain(name), None, None
        if "optimizer" not in rest:
            optimizer = torch.optim.AdamW(decay_groups(model), 0.01)
            scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9)
        options = {"stage": stage, "sub_group_size": 30, "round_robin_gradients": name == "zero-2"}
        config = {"train_micro_batch_size_per_gpu": 7, "zero_optimization": options, **rest}
        engine, *_ = deepspeed.initialize(
            None, model, optimizer, decay_groups(model), lr_scheduler=scheduler, config=config
        )
        for step in (3, 6):
            for _ in range(3):
                engine.backward(loss_of(engine))
                engine.step()
            engine.save_checkpoint(f"{name}/checkpoint-{step}")
        trained = {n: p for n, p in model.named_parameters() if p.requires_grad}
        master = deepspeed.utils.safe_get_full_fp32_param  # It is wrong after a round robin.
        keep(name, {n: p if name == "zero-2" else master(p) for n, p in trained.items()})


def llama(name):
    import peft

    from tests.convert import hugging_face

    model = hugging_face.model("llama", num_hidden_layers=1, tie_word_embeddings="zero" in name)
    adapter = peft.LoraConfig(r=2, target_modules=["q_proj", "o_proj"])
    return peft.get_peft_model(model, adapter) if name.endswith("lora") else model


def trainers_under_fsdp():
    """accelerate offers FSDP only on accelerators, though it runs on a CPU."""
    from accelerate import DistributedType, state

    from tests.convert import hugging_face

    made = state.AcceleratorState.__init__

    def with_fsdp(self, *args, fsdp_plugin=None, **options):
        made(self, *args, **options)
        if fsdp_plugin:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            state.PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    state.AcceleratorState.__init__ = with_fsdp
    for name, kind in FSDP.items():
        options = {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": kind}}
        options["per_device_train_batch_size"] = 2
        trainer = hugging_face.trained(llama(name), name, 6, **TRAINER, **options)
        assert trainer.is_fsdp_enabled
        keep(name, {n: x.full_tensor() for n, x in trainer.model.named_parameters()})


def trainers_under_deepspeed():
    from tests.convert import hugging_face

    deepspeed = imported_deepspeed()
    auto = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_clipping"], "auto")
    for name, stage in TRAINERS_ZERO.items():
        config = {**auto, "zero_optimization": {"stage": stage}}
        options = {"deepspeed": config, "use_cpu": False, "per_device_train_batch_size": 4}
        trainer = hugging_face.trained(llama(name), name, 6, **TRAINER, **options)
        assert trainer.is_deepspeed_enabled
        trained = {n: p for n, p in trainer.model.named_parameters() if p.requires_grad}
        keep(name, {n: deepspeed.utils.safe_get_full_fp32_param(p) for n, p in trained.items()})


if __name__ == "__main__":
    folder, rank, job = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
    os.chdir(folder)
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2"}
    os.environ |= {"LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "DS_ACCELERATOR": "cpu"}
    store = distributed.FileStore(f"{job}.store", 2)
    distributed.init_process_group("gloo", None, timedelta(seconds=300), 2, rank, store)
    globals()[job]()
    distributed.destroy_process_group()
