"""DeepSpeed on two CPU ranks, for `test_distributed`. It is run as `ranks` is."""

import os
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import lion_core
import lion_torch
from lion_core import extend as ex
from lion_torch import optim
from tests.support.own_rules import Averaged

from .ranks import main, network
from .support import NEED_WHOLE_TENSORS, RECIPE

STAGES = (1, 2, 3)
SCHEDULE = RECIPE["schedule"]
ELEMENTWISE = [
    partial(lion_torch.Lion, schedule=SCHEDULE, slot_dtype="bfloat16"),
    partial(lion_torch.NAdam, schedule=SCHEDULE, clip=lion_core.Clip(value=0.5)),
    partial(optim.AdamW, schedule=SCHEDULE),
    partial(optim.SGD, momentum=0.9, dampening=0.5, schedule=SCHEDULE, slot_dtype="bfloat16"),
]


def engine_of(model, optimizer, stage, untested=True, **config):
    """ZeRO-3 steps a group in several sub-groups."""
    import deepspeed

    deepspeed.ops.__compatible_ops__.clear()  # Or it compiles collectives in place of gloo's.
    os.environ["LOCAL_RANK"] = str(dist.get_rank())
    config |= {
        "train_micro_batch_size_per_gpu": 5,
        "gradient_clipping": 0,
        "zero_optimization": {"stage": stage, "sub_group_size": 10},
        "zero_allow_untested_optimizer": untested,
    }
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def grouped(build, params):
    matrices, vectors = ([x for x in params if x.ndim == rank] for rank in (2, 1))
    return build([{"params": matrices, "weight_decay": 0.1}, {"params": vectors}], lr=0.01)


def loss(model, step, rank):
    torch.manual_seed(step * 10 + rank)
    dtype = next(model.parameters()).dtype
    return model(torch.randn(5, 4).to(dtype)).square().sum()


def train(engine, steps):
    for step in steps:
        engine.backward(loss(engine, step, dist.get_rank()))
        engine.step()


def trained_alone(build, steps, dtype):
    """With float32 master weights, and the mean of the ranks' gradients."""
    model = network(dtype=dtype)
    params = list(model.parameters())
    masters = [param.detach().float().clone() for param in params]
    optimizer = grouped(build, masters)
    for step in range(steps):
        grads = [torch.autograd.grad(loss(model, step, rank), params) for rank in range(2)]
        for master, first, second in zip(masters, *grads, strict=True):
            master.grad = (first / 2 + second / 2).float()
        optimizer.step()
        with torch.no_grad():
            torch._foreach_copy_(params, masters)
    return masters


def assert_as_one_process(engine, build, steps, dtype=torch.float32):
    from deepspeed.utils import safe_get_full_fp32_param

    found = list(map(safe_get_full_fp32_param, engine.module.parameters()))
    torch.testing.assert_close(found, trained_alone(build, steps, dtype), rtol=0, atol=0)
    assert [group["updates"] for group in engine.basic_optimizer.param_groups] == [steps] * 2
    assert {int(state["step"]) for state in engine.basic_optimizer.state.values()} == {steps}


def new_engine(build, stage, dtype=torch.float32):
    model = network(dtype=dtype)
    optimizer = grouped(build, list(model.parameters()))
    return engine_of(model, optimizer, stage, bf16={"enabled": dtype == torch.bfloat16})


def elementwise_rules_resume_as_one_process(folder):
    for stage in STAGES:
        for at, build in enumerate(ELEMENTWISE):
            train(engine := new_engine(build, stage), range(3))
            assert len(engine.basic_optimizer.state) > (2 if stage == 3 else 1)
            engine.save_checkpoint(saved := str(folder / f"deepspeed-{stage}-{at}"))
            (engine := new_engine(build, stage)).load_checkpoint(saved)
            train(engine, range(3, 6))
            assert_as_one_process(engine, build, 6)


def a_partition_of_elementwise_rules(folder):
    parts = [lion_core.Part(lion_core.Lion(), min_rank=2), lion_core.AdamW()]
    rule = lion_core.Partition(parts, schedule=SCHEDULE)

    def build(groups, lr):
        return lion_torch.from_rule(rule, [x for group in groups for x in group["params"]])

    for stage in STAGES:
        train(engine := new_engine(build, stage), range(4))
        assert_as_one_process(engine, build, 4)


def shared_slots_advance_once_a_step(folder):
    class Elapsed(ex.Rule):
        slots = {"elapsed": ex.Slot(shared=True)}

        def update(self, p, g, s):
            s.elapsed = s.elapsed + self.lr
            return -s.elapsed * ex.sign(g)

    def build(groups, lr):
        return lion_torch.from_rule(Elapsed(lr), groups)

    for stage in STAGES:
        train(engine := new_engine(build, stage), range(4))
        assert_as_one_process(engine, build, 4)


def bfloat16_with_master_weights(folder):
    for stage in STAGES:
        train(engine := new_engine(ELEMENTWISE[0], stage, torch.bfloat16), range(4))
        assert_as_one_process(engine, ELEMENTWISE[0], 4, torch.bfloat16)


def other_rules_are_refused(folder):
    from deepspeed.utils import safe_get_full_fp32_param

    for stage in STAGES:
        for build, need in NEED_WHOLE_TENSORS.values():
            model = network()
            engine = engine_of(model, build(list(model.named_parameters())), stage)
            with pytest.raises(ValueError, match=f"flat tensors or pieces, but .* needs .*{need}"):
                train(engine, [0])
            for layer, before in zip(model, network(), strict=True):
                assert torch.equal(safe_get_full_fp32_param(layer.weight), before.weight)


def master_copies_without_zero_take_any_rule(folder):
    build = partial(lion_torch.Lamb, no_decay=lion_core.NoDecay(max_rank=1))
    train(engine := new_engine(build, 0, torch.bfloat16), range(2))
    assert not torch.equal(engine.module[0].weight, network(dtype=torch.bfloat16)[0].weight)


def eval_mode_reaches_the_model_and_resumes(folder):
    build = type(lion_torch.from_rule(Averaged(), [torch.ones(1)]))

    def outputs(model):
        with torch.no_grad():
            return model(torch.ones(1, 4))

    single = network()
    optimizer = grouped(build, list(single.parameters()))
    expected = []
    for step in range(4):
        optimizer.train()
        optimizer.zero_grad()
        grads = [torch.autograd.grad(loss(single, step, x), single.parameters()) for x in range(2)]
        for param, first, second in zip(single.parameters(), *grads, strict=True):
            param.grad = first / 2 + second / 2
        optimizer.step()
        optimizer.eval()
        expected.append(outputs(single))
    for stage in STAGES:
        train(engine := new_engine(build, stage), range(2))
        engine.basic_optimizer.eval()
        assert torch.equal(outputs(engine), expected[1])
        engine.save_checkpoint(saved := str(folder / f"eval-{stage}"))
        (resumed := new_engine(build, stage)).load_checkpoint(saved)
        for each in (engine, resumed):
            each.basic_optimizer.train()
            train(each, range(2, 4))
            each.basic_optimizer.eval()
            assert torch.equal(outputs(each), expected[3]), stage


def a_subclass_takes_one_line(folder):
    model = network()
    with pytest.raises(AssertionError, match="zero_allow_untested_optimizer"):
        engine_of(model, optim.AdamW(model.parameters()), 2, untested=False)


def no_stage_steps_in_backward(folder):
    for stage in (0, *STAGES):
        optimizer = lion_torch.Lion((model := network()).parameters())
        with mock.patch.object(dist, "is_initialized", bool):  # DeepSpeed may start the group.
            lion_torch.step_in_backward(optimizer)
        with pytest.raises(RuntimeError, match=r"step_in_backward.*DeepSpeed"):
            train(engine_of(model, optimizer, stage), [0])
        assert not optimizer.state


SCENARIOS = {
    2: [
        elementwise_rules_resume_as_one_process,
        a_partition_of_elementwise_rules,
        shared_slots_advance_once_a_step,
        bfloat16_with_master_weights,
        other_rules_are_refused,
        master_copies_without_zero_take_any_rule,
        eval_mode_reaches_the_model_and_resumes,
        a_subclass_takes_one_line,
        no_stage_steps_in_backward,
    ]
}

if __name__ == "__main__":
    main(SCENARIOS)
