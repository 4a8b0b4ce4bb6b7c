"""Two ranks for `test_audit_ranks`: `python -m tests.porting.audited_ranks FOLDER SCENARIO...`."""

import importlib
import os
import sys
from datetime import timedelta
from functools import partial
from pathlib import Path

import prodigyopt
import torch
import torch.distributed as dist
from torch import optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import lion_core
import lion_torch

from .audited import EVERY, assert_faults, audited, loss_of, matrices, network

ADAMW = partial(optim.AdamW, lr=1e-2, weight_decay=0.1)


def own_batches(model):
    torch.manual_seed(1 + dist.get_rank())
    return model


def ddp():
    model = own_batches(DistributedDataParallel(network()))
    audit = audited(ADAMW(model.parameters()), model)
    assert audit.passed, str(audit)
    with model.no_sync():
        audit = audited(ADAMW(model.parameters()), model)
    assert_faults(audit, [f"module.{name}" for name in EVERY], "drifted apart")

    model = own_batches(network())  # Nothing averages its gradients. Constants show no replicas.
    assert_faults(audited(ADAMW(model.parameters()), model), EVERY - {"2.weight"}, "drifted apart")


def sharded(model):
    return own_batches(fully_shard(model, mesh=init_device_mesh("cpu", (2,))))


class LocalMuon(optim.Muon):
    def step(self):
        for param in self.param_groups[0]["params"]:
            shard = param.detach().to_local()
            shard.grad, inner = param.grad.to_local(), optim.Muon([shard], 0.02)
            buffer = self.state[param].setdefault("momentum_buffer", torch.zeros_like(param))
            inner.state[shard]["momentum_buffer"] = buffer.detach().to_local()
            inner.step()


def fsdp2():
    model = sharded(network(width=63))
    audit = audited(ADAMW(model.parameters()), model, resume=1)
    assert audit.passed, str(audit)
    on_one_rank = lambda: dist.get_rank() and model[1].weight.detach().to_local().mul_(0.999)  # noqa: E731
    audit = audited(ADAMW(model.parameters()), model, after=on_one_rank)
    assert_faults(audit, ["1.weight"], "in the loop")

    model = sharded(matrices())
    audit = audited(LocalMuon(model.parameters(), 0.02), model)
    assert_faults(audit, ["0.weight", "2.weight"], "shard by shard, in 2 along axis 0")


def fsdp2_with_whole_tensors():
    clipped = partial(lion_torch.Lamb, lr=0.01, clip=lion_core.Clip(global_norm=0.1))
    for build in (partial(optim.Muon, lr=0.02), partial(lion_torch.Muon, lr=0.02), clipped):
        model = sharded(matrices())
        audit = audited(build(model.parameters(), weight_decay=0.5), model)
        assert audit.passed, str(audit)


def on_one_batch(model):
    """So that `d` grows from the start."""
    return {"after": partial(own_batches, own_batches(model))}


class LocalProdigy(prodigyopt.Prodigy):
    """Each rank steps its shards as if they were the whole model."""

    def step(self):
        (group,) = self.param_groups
        shards = [param.detach().to_local() for param in group["params"]]
        inner = prodigyopt.Prodigy(shards)
        for param, shard in zip(group["params"], shards, strict=True):
            shard.grad = param.grad.to_local()
            if not (state := self.state[param]):
                state |= {x: torch.zeros_like(param) for x in ("exp_avg", "exp_avg_sq", "s")}
                state |= {"p0": param.detach().clone(), "step": 0}
            own = inner.state[shard] = {x: state[x].to_local() for x in state.keys() - {"step"}}
            own |= {"s": own["s"].view(-1), "p0": own["p0"].view(-1), "step": 0}
            state["step"] += 1
        inner.param_groups[0] |= group | {"params": shards}
        inner.step()
        group |= inner.param_groups[0] | {"params": group["params"]}


def prodigy():
    model = sharded(matrices())
    audit = audited(lion_torch.Prodigy(model.parameters(), d0=1e-4), model, **on_one_batch(model))
    assert audit.passed, str(audit)
    audit = audited(LocalProdigy(model.parameters()), model, **on_one_batch(model))
    assert_faults(audit, ["0.weight", "2.weight"], "where sums over the whole model give")

    model = network()
    for param in model.parameters():
        param._fsdp_flattened = True  # As FSDP1 marks its pieces.
    optimizer = prodigyopt.Prodigy(model.parameters())
    optimizer.step = lambda: optimizer.param_groups[0].update(d=1.0 + dist.get_rank())
    assert_faults(audited(optimizer, model), EVERY, "ranks disagree on its shared 'd'")


def zero():
    import deepspeed

    deepspeed.ops.__compatible_ops__.clear()  # Or it compiles collectives in place of gloo's.
    os.environ["LOCAL_RANK"] = str(dist.get_rank())
    for stage, is_half, is_faulty in [(1, 0, 0), (2, 1, 0), (3, 0, 0), (3, 1, 1), (2, 0, 1)]:
        model = network(torch.bfloat16 if is_half else torch.float32, 63)
        trained = [p for p in model.parameters() if not (is_faulty and p is model[1].bias)]
        groups = [{"params": [p for p in trained if p.ndim == rank]} for rank in (1, 2)]
        config = {
            "train_micro_batch_size_per_gpu": 96,
            "gradient_accumulation_steps": 2,
            "gradient_clipping": 0.1,
            "zero_optimization": {"stage": stage, "sub_group_size": 5000},
            "bf16": {"enabled": bool(is_half)},
        }
        engine = deepspeed.initialize(model=model, optimizer=ADAMW(groups), config=config)[0]
        own_batches(engine)
        for step in range(12):
            if step == 2:
                audit = lion_torch.audit(engine.optimizer, engine)
            engine.backward(loss_of(engine))
            engine.step()
        if is_faulty:
            assert_faults(audit, ["module.1.bias"], "none of the optimizer's groups")
        else:
            assert audit.passed, f"stage {stage}: {audit}"
            assert "7 tensors" in str(audit)


def main(rank, folder, scenarios):
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=300)
    )
    for name in scenarios:
        globals()[name]()
    dist.destroy_process_group()


if __name__ == "__main__":
    # Forked, so that torch is imported once. Its optimizers import dynamo on first use.
    importlib.import_module("torch._dynamo")
    arguments = Path(sys.argv[1]), sys.argv[2:]
    torch.multiprocessing.start_processes(main, arguments, 2, start_method="fork")
