"""What each rank runs for `test_distributed`: `python -m tests.torch.ranks RANK SIZE FOLDER`."""

import copy
import json
import math
import sys
import traceback
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from itertools import product
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.optim.utils import functional_optim_map, register_functional_optim
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

import lion_core
import lion_torch
from lion_engines.torch.step import Work
from lion_porting.diff import compare
from lion_porting.trace import Trace
from lion_torch import optim
from lion_torch._optim import cohort
from tests.support.over_model import POOLED, Pooled, PooledRows
from tests.support.own_rules import OWN_RULES, Averaged, NovoGrad, RowsAndColumns
from tests.support.second_release import AFTER, FOLDER, values

from . import released
from .support import LAMB, RECIPE


def network(layers=1, dtype=torch.float32, width=7):
    """Its shards are uneven, and those of the last layer are empty on all ranks but one."""
    torch.manual_seed(0)
    middle = [torch.nn.Linear(width, width) for _ in range(layers)]
    return torch.nn.Sequential(torch.nn.Linear(4, width), *middle, torch.nn.Linear(width, 1)).to(
        dtype
    )


def mesh(*shape):
    return init_device_mesh("cpu", shape or (dist.get_world_size(),))


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_same(model, single):
    for param, expected in zip(model.parameters(), single.parameters(), strict=True):
        assert torch.equal(whole(param), expected)


def train_beside_one_process(model, optimizer, single, rule):
    """Each rank has its own data. The single process is given the reduced gradients."""
    alone = lion_torch.from_rule(rule, single.named_parameters())
    for step in range(4):
        torch.manual_seed(step * 10 + dist.get_rank())
        optimizer.zero_grad()
        model(torch.randn(5, 4, dtype=single[0].weight.dtype)).square().sum().backward()
        for param, twin in zip(model.parameters(), single.parameters(), strict=True):
            twin.grad = whole(param.grad).clone()
        optimizer.step()
        alone.step()
    assert_same(model, single)


def step_on_seeded_gradients(model, optimizer, steps):
    for step in steps:
        torch.manual_seed(step)
        for param in model.parameters():
            grad = torch.randn(param.shape, dtype=param.dtype)
            if isinstance(param, DTensor):
                grad = distribute_tensor(grad, param.device_mesh, param.placements)
            param.grad = grad
        optimizer.step()
        optimizer.zero_grad()


def ddp(folder):
    model = DistributedDataParallel(network(), gradient_as_bucket_view=True)
    optimizer = lion_torch.from_rule(LAMB, model.named_parameters())
    train_beside_one_process(model, optimizer, network(), LAMB)


def fsdp2(folder):
    cautious = lion_core.Lion(lr=0.01, caution=True)
    for rule, mode in [(LAMB, {"fused": True}), (LAMB, {"foreach": True}), (cautious, {})]:
        model = fully_shard(network(), mesh=mesh())
        optimizer = lion_torch.from_rule(rule, model.named_parameters(), **mode)
        train_beside_one_process(model, optimizer, network(), rule)


def fsdp2_in_backward(folder):
    """Two passes a step, of which FSDP2 reduces both or only the last."""
    rules = LAMB.replace(clip=None), lion_core.Partition.muon(["^2"])
    for rule, reduces_both in zip(rules, (True, False), strict=True):
        models = [network(width=64), network(width=64)]
        for model in models:
            for module in (*model[1:], model):
                fully_shard(module, mesh=mesh())
            optimizer = lion_torch.from_rule(rule, model.named_parameters())
            if is_early := model is models[1]:
                lion_torch.step_in_backward(optimizer, accumulate=1 + reduces_both)
            for each in range(6):
                torch.manual_seed(each * 10 + dist.get_rank())
                model.set_requires_gradient_sync(reduces_both or each % 2 == 1)
                model(torch.randn(5, 4)).square().sum().backward()
                if each % 2:
                    assert each == 1 or all(x.grad is None for x in model.parameters()) == is_early
                    optimizer.step()
                    optimizer.zero_grad()
        for param, twin in zip(*(model.parameters() for model in models), strict=True):
            assert torch.equal(whole(param), whole(twin))


def replicas_cannot_step_in_backward(folder):
    model = DistributedDataParallel(network())
    zero = ZeroRedundancyOptimizer(model.parameters(), lion_torch.AdamW)
    flat = FullyShardedDataParallel(network(), device_id=torch.device("cpu"))
    for optimizer in (*(optim.SGD(x.parameters()) for x in (model, flat)), zero.optim):
        with pytest.raises(RuntimeError, match=r"DistributedDataParallel.*fully_shard"):
            lion_torch.step_in_backward(optimizer)
    with pytest.raises(TypeError, match="ZeroRedundancyOptimizer"):
        lion_torch.step_in_backward(zero)

    for context in (nullcontext, DistributedDataParallel.no_sync):
        optimizer = optim.SGD((model := network()).parameters())
        with mock.patch.object(dist, "is_initialized", bool):  # The group comes after the call.
            lion_torch.step_in_backward(optimizer)
        wrapped = DistributedDataParallel(model)
        with context(wrapped), pytest.raises(RuntimeError, match="only some of the 2 ranks"):
            wrapped(torch.ones(5, 4)).sum().backward()
        assert_same(model, network())


def recorded_shards(folder):
    """Each rank's trace is that of one process."""
    own = folder / f"traces-{dist.get_world_size()}-{dist.get_rank()}"
    for name, model in (("sharded", fully_shard(network(), mesh=mesh())), ("single", network())):
        optimizer = torch.optim.AdamW(model.parameters())
        with lion_torch.record(optimizer, own / name, model):
            for step in range(2):
                optimizer.zero_grad()
                model(torch.arange(20.0).view(5, 4).add(step).sin()).square().sum().backward()
                optimizer.step()
    sharded, single = Trace(own / "sharded"), Trace(own / "single")
    report = compare(sharded, single)
    assert (report.finding, report.notes) == (None, [])
    ours, theirs = (x.step(2).forward().numbers("grad norm") for x in (sharded, single))
    assert ours == [pytest.approx(theirs[0])]


def matrices(folder):
    for rule in (lion_core.Partition.muon(["^2"]), lion_core.Adafactor(momentum=0.5)):
        model = fully_shard(network(), mesh=mesh())
        optimizer = lion_torch.from_rule(rule, model.named_parameters())
        train_beside_one_process(model, optimizer, network(), rule)


def each_matrix_has_one_owner(folder):
    """On any mesh, the ranks together orthogonalise each matrix once, in the same collectives."""
    size, muon = dist.get_world_size(), partial(lion_core.Muon, ns_steps=1)
    shapes = [(7, 12), (12, 7), (1, 5), (6, 4, 3), (3, 8, 6), (7, 12)]
    cases = [
        (muon(infer_axes=True), torch.float32, (size,), [Shard(0)], {}),
        (muon(normuon_beta=0.9), torch.bfloat16, (2, size // 2), [Replicate(), Shard(1)], {}),
        (
            muon(clip=lion_core.Clip(global_norm=1)),
            torch.float32,
            (2, size // 2),
            [Shard(1), Shard(0)],
            {"fused": False},
        ),
        (muon(infer_axes=True), torch.float32, (2, size // 2), [Shard(0), Shard(0)], {}),
    ]
    for rule, dtype, grid, placements, mode in cases[:1] if size == 2 else cases:
        seen, on = [], mesh(*grid)
        for copies in (1, 3):
            single = torch.nn.ParameterList(torch.ones(x, dtype=dtype) for x in shapes * copies)
            model = torch.nn.ParameterList(
                distribute_tensor(x.data.clone(), on, placements) for x in single
            )
            optimizer = lion_torch.from_rule(rule, model.parameters(), **mode)
            optimizer.step = Collectives.around(optimizer.step, collectives := Collectives())
            with mock.patch.object(
                Work, "orthogonalize", autospec=True, side_effect=Work.orthogonalize
            ) as spy:
                step_on_seeded_gradients(model, optimizer, [0, 1])
            step_on_seeded_gradients(
                single, lion_torch.from_rule(rule, single.parameters()), [0, 1]
            )
            assert_same(model, single)
            done = torch.tensor(sum(x.numel() for call in spy.call_args_list for x in call.args[1]))
            dist.all_reduce(total := done.clone())
            assert total == 2 * sum(x.numel() for x in single)
            assert copies == 1 or done <= 1.5 * total / size
            seen.append(collectives.seen)
        assert seen[0] == seen[1]
        assert not any("gather" in name for name in seen[0])


def int8_matrices_have_owners(folder):
    rule, size = lion_core.Muon(ns_steps=1, split=2, slot_dtype="int8"), dist.get_world_size()
    single = torch.nn.ParameterList(torch.ones(4 * size, 64) for _ in range(2))
    model = torch.nn.ParameterList(
        distribute_tensor(x.data.clone(), mesh(), [Shard(0)]) for x in single
    )
    optimizer = lion_torch.from_rule(rule, model.parameters())
    optimizer.step = Collectives.around(optimizer.step, collectives := Collectives())
    step_on_seeded_gradients(model, optimizer, [0, 1])
    step_on_seeded_gradients(single, lion_torch.from_rule(rule, single.parameters()), [0, 1])
    assert_same(model, single)
    assert collectives.seen == ["c10d.alltoall_base_.default"] * 4


def stochastic_rounding(folder):
    """Of weights and slots, in rows and in columns, with the kernel and without."""
    narrow = {"lr": 0.01, "kahan": False}
    cases = [
        (partial(optim.AdamW, lr=0.01), torch.bfloat16),
        (partial(optim.SGD, lr=0.01, momentum=0.9), torch.float16),
        (partial(lion_torch.Lamb, slot_dtype="bfloat16", foreach=True, **narrow), torch.bfloat16),
        (partial(lion_torch.Lion, slot_dtype="float16", capturable=True), torch.float32),
    ]
    for at, (build, dtype) in enumerate(cases):
        model, single, nearest = (network(dtype=dtype) for _ in range(3))
        fully_shard(model, mesh=mesh(), shard_placement_fn=lambda x, at=at: _axis(x, at % 2))
        optimizers = build(model.parameters()), build(single.parameters())
        optimizers += (build(nearest.parameters(), rounding="nearest"),)
        found = []
        for each, optimizer in zip((model, single, nearest), optimizers, strict=True):
            step_on_seeded_gradients(each, optimizer, range(4))
            slots = [x for state in optimizer.state.values() for x in state.values() if x.ndim]
            found.append(
                torch.cat([whole(x).flatten().float() for x in (*each.parameters(), *slots)])
            )
        assert torch.equal(found[0], found[1])
        assert not torch.equal(found[1], found[2])


def _axis(param, axis):
    """FSDP2 shards only its first axis unevenly."""
    return Shard(axis if param.ndim > 1 and param.shape[1] % dist.get_world_size() == 0 else 0)


def tensor_parallel_and_hsdp(folder):
    """The optimizer comes first, and is given the new parameters, as accelerate does it."""
    layers = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    grid = init_device_mesh("cpu", (dist.get_world_size(), 1), mesh_dim_names=("copy", "shard"))
    for wrap in (lambda x: parallelize_module(x, mesh(), layers), partial(fully_shard, mesh=grid)):
        model, single = network(0, width=6), network(0, width=6)
        optimizer = lion_torch.from_rule(LAMB, model.named_parameters())
        optimizer.param_groups[0]["params"] = list(wrap(model).parameters())
        train_beside_one_process(model, optimizer, single, LAMB)


def planned_once(folder):
    """Until a gradient has other placements. Autograd sees each write."""
    model, single = fully_shard(network(), mesh=mesh()), network()
    ours, alone = (lion_torch.from_rule(LAMB, x.named_parameters()) for x in (model, single))
    step_on_seeded_gradients(model, ours, [0])
    stale = model[0].weight.square().sum()
    with mock.patch.object(cohort, "plan", None):
        step_on_seeded_gradients(model, ours, [1, 2])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()
    step_on_seeded_gradients(single, alone, range(3))
    for param, twin in zip(model.parameters(), single.parameters(), strict=True):
        twin.grad = twin.detach() * 2
        param.grad = DTensor.from_local(twin.detach().clone(), mesh(), [Partial()])
    ours.step()
    alone.step()
    assert_same(model, single)


def sharded_small_slots(folder):
    """A wrapper may give every tensor of a state its parameter's sharding, and may load it."""
    for kind, is_loaded in product((optim.Adafactor, lion_torch.Adafactor), (False, True)):
        model, single = fully_shard(network(), mesh=mesh()), network()
        optimizer = kind(model.parameters())
        step_on_seeded_gradients(model, optimizer, [0])
        for param, state in optimizer.state.items():
            small = {name: x for name, x in state.items() if x.ndim and whole(x) is x}
            state |= {n: distribute_tensor(x, mesh(), param.placements) for n, x in small.items()}
        if is_loaded:
            optimizer.load_state_dict(optimizer.state_dict())
        step_on_seeded_gradients(model, optimizer, [1, 2])
        step_on_seeded_gradients(single, kind(single.parameters()), range(3))
        assert_same(model, single)


def shared_shards(folder):
    param = distribute_tensor(torch.ones(4), mesh(), [Shard(0)])
    params = [param.detach().requires_grad_() for _ in range(2)]
    for each in params:
        each.grad = torch.ones_like(param)
    with pytest.raises(ValueError, match="shares its memory with another parameter"):
        lion_torch.Lion(params).step()
    assert param.full_tensor().tolist() == [1] * 4


def unlike_modes(folder):
    """As when a kernel fails its check on one rank alone."""
    model, single = fully_shard(network(), mesh=mesh()), network()
    mode = {"foreach": True} if dist.get_rank() else {"fused": True}
    for each in (model, single):
        optimizer = lion_torch.from_rule(LAMB, each.named_parameters(), **mode)
        step_on_seeded_gradients(each, optimizer, [0, 1])
    assert_same(model, single)


def own_rules(folder):
    """Small slots are whole on every rank, and differ along their axes once they are set."""
    for at, rule in enumerate([*OWN_RULES, lion_core.NAdam()]):
        models = fully_shard(network(), mesh=mesh()), network()
        small = [name for name, slot in rule.slots.items() if slot.axes is not None]
        found = []
        for model in models:
            foreach = (at + dist.get_world_size()) % 2 == 1
            optimizer = lion_torch.from_rule(rule, model.parameters(), foreach=foreach or None)
            step_on_seeded_gradients(model, optimizer, [0])
            torch.manual_seed(0)
            for state in optimizer.state.values():
                state.update(
                    {name: torch.rand_like(state[name]) for name in small if name in state}
                )
            optimizer.load_state_dict(optimizer.state_dict())
            step_on_seeded_gradients(model, optimizer, [1, 2])
            found.append([x[name] for x in optimizer.state.values() for name in small if name in x])
        assert_same(*models)
        assert all(type(slot) is torch.Tensor for slot in found[0])
        torch.testing.assert_close(*found, rtol=0, atol=0)


def totals_over_the_model(folder):
    """Ranks differ in their mode. The int8 slot's blocks span shards, so it is gathered."""
    for rule in (POOLED, PooledRows(), POOLED.replace(slot_dtype="int8")):
        model, single = fully_shard(network(width=23), mesh=mesh()), network(width=23)
        for each in (model, single):
            mode = {"foreach": bool(dist.get_rank()) or None}
            optimizer = lion_torch.from_rule(rule, each.named_parameters(), **mode)
            step_on_seeded_gradients(each, optimizer, range(3))
        assert_same(model, single)
    for single in (network(), torch.nn.Linear(3, 2, bias=False)):  # That leaves a rank idle.
        model, kind = copy.deepcopy(single), type(lion_torch.from_rule(Pooled(), single))
        sharded = ZeroRedundancyOptimizer(model.parameters(), kind, clip=POOLED.clip)
        alone = kind(single.parameters(), clip=POOLED.clip)
        step_on_seeded_gradients(model, sharded, range(3))
        step_on_seeded_gradients(single, alone, range(3))
        assert_same(model, single)
        assert sharded.param_groups[0]["reach"] == alone.param_groups[0]["reach"]


def zero(folder):
    clip = lion_core.Clip(global_norm=0.5)
    arguments = {"lr": 0.01, "weight_decay": 0.1, "schedule": RECIPE["schedule"], "clip": clip}
    one_tensor = torch.nn.Sequential(network()[0])  # Leaves a rank with nothing to update.
    one_tensor[0].bias = None
    for single in (network(), one_tensor):
        model = DistributedDataParallel(copy.deepcopy(single))
        optimizer = ZeroRedundancyOptimizer(model.parameters(), lion_torch.Lamb, **arguments)
        train_beside_one_process(model, optimizer, single, lion_core.Lamb(**arguments))


def zero_among_others(folder):
    """A subclass of it is found, and an optimizer that is made beside it is none of its parts."""

    class Sharded(ZeroRedundancyOptimizer):
        pass

    rule = lion_core.SGD(0.1, clip=lion_core.Clip(global_norm=0.5), like="torch")
    model, single = network(), network()
    sharded = Sharded(model.parameters(), optim.SGD, lr=0.1, clip=rule.clip)
    alone = lion_torch.from_rule(rule, [{"params": list(single.parameters())}])
    step_on_seeded_gradients(model, sharded, [0, 1])
    step_on_seeded_gradients(single, alone, [0, 1])
    assert_same(model, single)


def many_groups(folder):
    """With a norm over them all, and with ranks that differ in their mode."""
    for clip in (None, lion_core.Clip(global_norm=0.5)):
        model, single = fully_shard(network(), mesh=mesh()), network()
        for each in (model, single):
            groups = [{"params": [x], "lr": 1 / n} for n, x in enumerate(each.parameters(), 9)]
            optimizer = lion_torch.AdamW(groups, clip=clip, foreach=bool(dist.get_rank()) or None)
            step_on_seeded_gradients(each, optimizer, [0, 1])
        assert_same(model, single)


def zero_with_overlap(folder):
    """torch puts a functional optimizer in place of the class. Its hooks refuse to run on gloo."""
    build = partial(ZeroRedundancyOptimizer, list(network().parameters()), overlap_with_ddp=True)
    with pytest.raises(ValueError, match="no supported functional optimizer"):
        build(optim.AdamW)
    register_functional_optim(optim.AdamW, functional_optim_map[torch.optim.AdamW])
    assert build(optim.AdamW)._optim_constructor is build(torch.optim.AdamW)._optim_constructor


def placements(folder):
    """Columns, replicas and a two-dimensional mesh, with a gradient that is still partial."""
    size = dist.get_world_size()
    rule = lion_core.Lamb(lr=0.1, clip=lion_core.Clip(global_norm=1))
    start, grad = torch.arange(10.0).reshape(2, 5), torch.arange(10.0).reshape(2, 5) - 4
    single = start.clone().requires_grad_()
    single.grad = grad * size
    lion_torch.from_rule(rule, [single]).step()
    for shape, layout in [
        ((size,), [Shard(1)]),
        ((size,), [Replicate()]),
        ((size, 1), [Replicate(), Shard(0)]),
        ((size, 1), [Shard(0), Shard(1)]),
    ]:
        param = distribute_tensor(start.clone(), mesh(*shape), layout).requires_grad_()
        param.grad = DTensor.from_local(grad, param.device_mesh, [Partial()] * len(shape))
        lion_torch.from_rule(rule, [param], fused=True).step()
        assert torch.equal(param.full_tensor(), single)


def int8_slots(folder):
    """Shards of whole blocks step where they are. Others are gathered."""
    size, clip = dist.get_world_size(), lion_core.Clip(global_norm=1)
    cases = [
        ((5, 256), (size,), [Shard(0)], True),
        ((1, 256), (size,), [Shard(0)], True),
        ((3, 256 * size), (size,), [Shard(1)], True),
        ((31, 27), (size,), [Replicate()], True),
        ((31, 27), (size,), [Shard(0)], False),
        ((4, 256), (size,), [Shard(1)], False),
        ((4, 256), (1, size), [Shard(0), Shard(1)], False),
        ((300,), (size, 1), [Shard(0), Replicate()], False),
    ]
    rules = [lion_core.Adagrad(initial_accumulator_value=0.1), NovoGrad(clip=clip)]
    for at, (shape, ranks, layout, stays) in enumerate(cases):
        rule = rules[at % 2].replace(slot_dtype="int8")
        start = torch.linspace(-1, 1, math.prod(shape)).view(shape)
        found, name = [], next(iter(rule.slots))
        for tensor in (distribute_tensor(start.clone(), mesh(*ranks), layout), start):
            model = torch.nn.ParameterList([tensor])
            optimizer = lion_torch.from_rule(rule, model.parameters(), foreach=size == 3 or None)
            step_on_seeded_gradients(model, optimizer, [0, 1])
            model[0].grad = model[0].detach() * 2
            with Collectives() as mode:
                optimizer.step()
            gathers = any("gather" in op for op in mode.seen)
            found.append([whole(model[0]), whole(optimizer.state[model[0]][name].codes)])
            assert gathers == (isinstance(tensor, DTensor) and not stays), (shape, layout)
        assert found[0][1].dtype == torch.int8
        torch.testing.assert_close(*found, rtol=0, atol=0)


def norm_of_the_whole_tensor(folder):
    param = distribute_tensor(torch.tensor([3.0, 4]), mesh(), [Shard(0)]).requires_grad_()
    param.grad = distribute_tensor(torch.tensor([1.0, -1]), mesh(), [Shard(0)])
    lion_torch.Lamb([param], lr=0.1).step()
    assert param.full_tensor().tolist() == pytest.approx([2.646447, 4.353553], abs=1e-6)


def unlike_shards(folder):
    """The whole shapes agree, but a kernel would run past the end of the gradient's shard."""
    param = distribute_tensor(torch.ones(5), mesh(), [Shard(0)]).requires_grad_()
    shard = torch.ones(2 + dist.get_rank())
    param.grad = DTensor.from_local(shard, mesh(), [Shard(0)], shape=(5,), stride=(1,))
    with pytest.raises(ValueError, match=r"this rank holds \(.,\) of a parameter, but"):
        lion_torch.Lion([param]).step()


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    @staticmethod
    def around(function, mode):
        def watched():
            with mode:
                function()

        return watched

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "c10d" in str(op):
            self.seen.append(str(op))
        return op(*args, **(kwargs or {}))


def collectives(folder):
    seen = []
    for layers in (1, 9):
        model = fully_shard(network(layers), mesh=mesh())
        optimizer = lion_torch.from_rule(LAMB, model.named_parameters())
        model(torch.ones(1, 4)).sum().backward()
        with Collectives() as mode:
            optimizer.step()
        seen.append(mode.seen)
    assert seen[0] == seen[1]
    assert set(seen[0]) == {"c10d.allreduce_.default"}


def adafactor_gathers_nothing(folder):
    """In rows, columns and both, with uneven and empty shards, and with the kernel or without."""
    size, clip = dist.get_world_size(), lion_core.Clip(global_norm=1)
    shapes = [(7, 40), (1, 5), (5, 4, 3)]
    cases = [
        (lion_core.Adafactor(), torch.float32, (size,), [Shard(0)]),
        (lion_core.Adafactor(momentum=0.5, clip=clip), torch.bfloat16, (size,), [Shard(1)]),
        (lion_core.Adafactor(), torch.float32, (1, size), [Shard(1), Shard(0)]),
    ]
    for at, (rule, dtype, ranks, layout) in enumerate(cases):
        torch.manual_seed(at)
        starts, grid, seen = [torch.randn(x, dtype=dtype) for x in shapes], mesh(*ranks), []
        for copies in (1, 2):
            single = torch.nn.ParameterList(x.clone() for x in starts * copies)
            model = torch.nn.ParameterList(
                distribute_tensor(x.clone(), grid, layout) for x in starts * copies
            )
            is_plain = (at + copies + dist.get_rank()) % 3 == 0
            for each in (single, model):
                optimizer = lion_torch.from_rule(rule, each.parameters(), foreach=is_plain or None)
                step_on_seeded_gradients(each, optimizer, [0])
                for param in each:
                    param.grad = param.detach() * 2
                with Collectives() as mode:
                    optimizer.step()
            assert_same(model, single)
            seen.append(mode.seen)
        assert seen[0] == seen[1]
        assert set(seen[0]) == {"c10d.allreduce_.default"}


class Rows(RowsAndColumns):
    def update(self, p, g, s):
        return -self.lr * g * s.rows


def fsdp1(folder):
    for original in (False, True):
        cpu = torch.device("cpu")
        model = FullyShardedDataParallel(network(), device_id=cpu, use_orig_params=original)
        model(torch.ones(1, 4)).sum().backward()
        with pytest.raises(ValueError, match="FullyShardedDataParallel has flattened"):
            lion_torch.Lamb(model.parameters()).step()
        with pytest.raises(ValueError, match="needs each tensor's own name and axes"):
            lion_torch.from_rule(Rows(), model.parameters()).step()
        with pytest.raises(ValueError, match="needs each tensor's own blocks"):
            lion_torch.Lion(model.parameters(), slot_dtype="int8").step()
        with pytest.raises(ValueError, match="this Partition needs each tensor's own name"):
            lion_torch.from_rule(lion_core.Partition.muon(), model.parameters())
        lion_torch.Lion(model.parameters()).step()
        lion_torch.NAdam(model.parameters()).step()


def checkpoint(folder):
    for rule in (LAMB, RowsAndColumns(), Pooled()):
        resume(rule, folder)
    resume(lion_core.Lion(slot_dtype="int8"), folder, width=23)


def full_state_dicts(folder):
    """Gathered on every rank or on the first, with a carry, 8-bit slots and a partition."""
    int8 = lion_core.AdamW(slot_dtype="int8")
    rules = lion_core.AdamW(), int8, lion_core.Partition.muon(), int8
    for at, rule in enumerate(rules):
        single, model = (network(dtype=torch.bfloat16, width=23) for _ in range(2))
        alone = lion_torch.from_rule(rule, single.parameters())
        optimizer = lion_torch.from_rule(rule, fully_shard(model, mesh=mesh()).parameters())
        for pair in ((single, alone), (model, optimizer)):
            step_on_seeded_gradients(*pair, [0, 1])
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=at == 0)
        saved = get_optimizer_state_dict(model, optimizer, options=options)
        if at == 3:  # As version 0.1 saved it.
            slots = alone.state[single[1].weight].items()
            saved["state"]["1.weight"] |= {k: x.codes for k, x in slots if hasattr(x, "codes")}
        optimizer = lion_torch.from_rule(rule, model.parameters())
        saved = {} if at == 0 and dist.get_rank() else saved
        set_optimizer_state_dict(model, optimizer, saved, options=options)
        for pair in ((single, alone), (model, optimizer)):
            step_on_seeded_gradients(*pair, [2, 3])
        assert_same(model, single)


def a_carry_under_fsdp1(folder):
    cpu = torch.device("cpu")
    model = FullyShardedDataParallel(network(dtype=torch.bfloat16), device_id=cpu)
    old, new = (lion_torch.AdamW(model.parameters()) for _ in range(2))
    model(torch.ones(1, 4).bfloat16()).sum().backward()
    old.step()
    saved = FullyShardedDataParallel.optim_state_dict(model, old)
    new.load_state_dict(FullyShardedDataParallel.optim_state_dict_to_load(model, new, saved))
    torch.testing.assert_close(*([*x.state.values()] for x in (new, old)), rtol=0, atol=0)


def edits_of_sharded_int8_slots(folder):
    models = fully_shard(network(width=23), mesh=mesh()), network(width=23)
    for model in models:
        optimizer = lion_torch.AdamW(model.parameters(), slot_dtype="int8")
        step_on_seeded_gradients(model, optimizer, [0])
        state = optimizer.state[model[1].weight]
        state["exp_avg"].mul_(model[1].weight > 0)
        state["exp_avg_sq"] = state["exp_avg_sq"] * 0.5
        step_on_seeded_gradients(model, optimizer, [1])
        if model is models[0]:
            with pytest.raises(RuntimeError, match="view of an int8 slot"):
                state["exp_avg"][0] = 0
    assert_same(*models)


def zero_with_a_partition(folder):
    """It resumes from its own state, and from what one process of version 0.1 saved."""

    def build(model):
        return ZeroRedundancyOptimizer(model.parameters(), partial(lion_torch.from_rule, rule))

    rule = lion_core.Partition.muon(clip=lion_core.Clip(global_norm=0.5))
    model, single = network(), network()
    optimizer, alone = build(model[:2]), lion_torch.from_rule(rule, single[:2].parameters())
    for each, its in ((optimizer, model), (alone, single)):
        each.add_param_group({"params": list(its[2].parameters()), "lr": 0.5})
        step_on_seeded_gradients(its, each, [0, 1])
    optimizer.consolidate_state_dict()
    dist.broadcast_object_list(box := [None if dist.get_rank() else optimizer.state_dict()])
    (saved,), optimizer = box, build(model[:2])
    optimizer.add_param_group({"params": list(model[2].parameters())})
    optimizer.load_state_dict(saved)
    for pair in ((model, optimizer), (single, alone)):
        step_on_seeded_gradients(*pair, [2, 3])
    assert_same(model, single)

    rule, old = released.MUON, torch.load(FOLDER / "torch" / "partition-lambda.pt")
    (model := released.network("float32")).load_state_dict(old["model"])
    optimizer = ZeroRedundancyOptimizer(
        [model["kernel"], model["bias"]], partial(lion_torch.from_rule, rule)
    )
    scheduler = released.SCHEDULERS["lambda"](optimizer)
    optimizer.load_state_dict(old["optimizer"])
    scheduler.load_state_dict(old["scheduler"])
    found = released.go_on(model, optimizer, scheduler, AFTER)
    assert np.array_equal(found, values("torch")["partition-lambda"])


def resume(rule, folder, width=7):
    """Two ranks save after three steps, and three ranks go on."""
    model = fully_shard(network(dtype=torch.bfloat16, width=width), mesh=mesh())
    optimizer = lion_torch.from_rule(rule, model.named_parameters())
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    if dist.get_world_size() == 2:
        step_on_seeded_gradients(model, optimizer, range(3))
        state["model"], state["optimizer"] = get_state_dict(model, optimizer)
        dcp.save(state, checkpoint_id=folder / rule._name)
        single = network(dtype=torch.bfloat16, width=width)
        alone = lion_torch.from_rule(rule, single.named_parameters())
        step_on_seeded_gradients(single, alone, range(3))
        snaps = lion_torch.snapshot(optimizer, model), lion_torch.snapshot(alone, single)
        assert np.array_equal(*(snap._slot("carry")["0.weight"] for snap in snaps))
        return
    dcp.load(state, checkpoint_id=folder / rule._name)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    step_on_seeded_gradients(model, optimizer, range(3, 6))
    single = network(dtype=torch.bfloat16, width=width)
    step_on_seeded_gradients(
        single, lion_torch.from_rule(rule, single.named_parameters()), range(6)
    )
    assert_same(model, single)


def eval_mode(folder):
    """Each rank has the weights of one process, and a checkpoint in eval mode resumes."""
    rule = Averaged(rescale=True)

    def start(how):
        model = network()
        if how == "fsdp2":
            return fully_shard(model, mesh=mesh()), lion_torch.from_rule(rule, model.parameters())
        if how == "alone":
            return model, lion_torch.from_rule(rule, model.parameters())
        kind = type(lion_torch.from_rule(rule, model.parameters()))
        return model, ZeroRedundancyOptimizer(model.parameters(), kind, rescale=True)

    def run(model, optimizer):
        optimizer.train()
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.ones(2, 4)).square().sum().backward()
            optimizer.step()
        optimizer.eval()
        with torch.no_grad():
            return model(torch.ones(2, 4))

    for how in ("fsdp2", "zero"):
        (model, optimizer), (single, alone) = start(how), start("alone")
        for _ in range(2):
            assert torch.equal(run(model, optimizer), run(single, alone))
        resumed, second = start(how)
        if how == "fsdp2":
            model.reshard()
            saved, template = (
                dict(zip(("model_state_dict", "optim_state_dict"), get_state_dict(*x), strict=True))
                for x in [(model, optimizer), (resumed, second)]
            )
            dcp.save(saved, checkpoint_id=folder / "eval")
            dcp.load(template, checkpoint_id=folder / "eval")
            set_state_dict(resumed, second, **template)
        else:
            for rank in range(dist.get_world_size()):
                optimizer.consolidate_state_dict(rank)
                if rank == dist.get_rank():
                    second.load_state_dict(copy.deepcopy(optimizer.state_dict()))
            resumed.load_state_dict(model.state_dict())
        assert torch.equal(run(resumed, second), run(single, alone)), how
        for each in (second, alone):
            each.train()
        assert_same(resumed, single)


SCENARIOS = {
    2: [
        ddp,
        fsdp2,
        recorded_shards,
        matrices,
        own_rules,
        totals_over_the_model,
        zero,
        zero_among_others,
        many_groups,
        placements,
        int8_slots,
        norm_of_the_whole_tensor,
        unlike_shards,
        unlike_modes,
        shared_shards,
        sharded_small_slots,
        planned_once,
        stochastic_rounding,
        tensor_parallel_and_hsdp,
        zero_with_overlap,
        collectives,
        adafactor_gathers_nothing,
        each_matrix_has_one_owner,
        int8_matrices_have_owners,
        fsdp1,
        full_state_dicts,
        a_carry_under_fsdp1,
        edits_of_sharded_int8_slots,
        zero_with_a_partition,
        eval_mode,
        fsdp2_in_backward,
        replicas_cannot_step_in_backward,
        checkpoint,
    ],
    3: [fsdp2, recorded_shards, matrices, own_rules, totals_over_the_model, int8_slots, checkpoint],
    4: [each_matrix_has_one_owner],
}
# FSDP2's forward pass records an event, which the CPU's stream of an older torch cannot.
UNAVAILABLE = (
    []
    if hasattr(torch.cpu.Stream, "record_event")
    else [fsdp2, fsdp2_in_backward, matrices, collectives, tensor_parallel_and_hsdp, eval_mode]
)


def main(scenarios):
    rank, size, folder = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])
    store = dist.FileStore(str(folder / f"store-{size}"), size)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=120)
    )
    outcomes = {}
    for scenario in scenarios[size]:
        if scenario in UNAVAILABLE:
            continue
        try:
            scenario(folder)
            outcomes[scenario.__name__] = "passed"
        except BaseException:
            outcomes[scenario.__name__] = traceback.format_exc()
            break  # The ranks are out of step.
    (folder / f"{size}-{rank}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(SCENARIOS)
