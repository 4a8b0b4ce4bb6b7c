"""`lion_torch.audit` in one process: healthy runs, planted faults, and what it cannot judge."""

import copy
import gc
import re
import weakref
from functools import partial

import pytest
import torch
from torch import nn, optim

import lion_core
import lion_torch
from tests.support.timm_optim import resolve_name

from .audited import EVERY, assert_faults, audited, loss_of, matrices, network, slow, train

ADAMW = partial(optim.AdamW, lr=1e-2, weight_decay=0.1)
MUON = partial(optim.Muon, lr=0.02, weight_decay=0.0)
BOTH = {"0.weight", "2.weight"}


def assert_passed(audit):
    assert audit.passed, str(audit)


HEALTHY = [
    optim.AdamW,
    partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.01, foreach=True),
    partial(lion_torch.Lion, lr=1e-3, weight_decay=0.1, clip=lion_core.Clip(global_norm=0.1)),
    partial(optim.Adafactor, weight_decay=0.1),
    slow(partial(ADAMW, fused=True, amsgrad=True, maximize=True)),
    slow(partial(optim.Adam, weight_decay=0.01)),
    slow(partial(optim.SGD, lr=0.1)),
    slow(partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.5)),
    slow(partial(optim.RMSprop, momentum=0.9, centered=True)),
    *map(slow, (optim.NAdam, optim.Adamax, optim.Adagrad, optim.Adadelta)),
    slow(partial(optim.RAdam, lr=0.1)),
    slow(partial(lion_torch.Lamb, lr=0.01, weight_decay=0.1)),
    slow(partial(lion_torch.optim.AdamW, slot_dtype="int8")),
    slow(partial(lion_torch.AdamW, slot_dtype="bfloat16", weight_decay=5.0)),
    slow(partial(lion_torch.AdamW, schedule=lion_core.Schedule("cosine", 20, warmup_steps=3))),
]


@pytest.mark.parametrize("resume", [0, slow(3)])
@pytest.mark.parametrize("build", HEALTHY)
def test_a_healthy_optimizer_passes(build, resume):
    model = network()
    assert_passed(audited(build(model.parameters()), model, resume=resume))


@pytest.mark.parametrize("batch", [slow(96), 4, slow(1), slow(16)])
@pytest.mark.parametrize("kind", [optim.Muon, slow(lion_torch.Muon)])
def test_muon_passes_at_any_rank_of_the_gradient(kind, batch):
    model = matrices()
    audit = audited(kind(model.parameters(), lr=0.02), model, batch=batch)
    assert not audit.faults, str(audit)
    assert batch == 1 or all("decay" in cause for _, cause in audit.unjudged), str(audit)


@pytest.mark.parametrize("fused", [slow(False), True])
def test_a_resumed_loop_with_everything_passes(fused):
    """A warm-up, cycled betas, accumulation, autocast, clipping, and a scale that overflows."""
    model = network()
    optimizer = ADAMW(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu")
    scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=20)
    for step in range(8):
        if step == 2:
            audit = lion_torch.audit(optimizer, model)
        for _ in range(2):
            with torch.autocast("cpu", torch.bfloat16):
                loss = loss_of(model) * (torch.inf if step == 4 else 1)
            scaler.scale(loss).backward()
        if not fused:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        optimizer.zero_grad()
    assert_passed(audit)


def test_a_closure_and_a_hook_that_clips_pass():
    model = network()
    optimizer = optim.SGD(model.parameters(), 1.0)
    clip = partial(nn.utils.clip_grad_norm_, list(model.parameters()), 0.1)
    optimizer.register_step_pre_hook(lambda *_: clip() and None)
    assert_passed(audited(optimizer, model))
    audit = lion_torch.audit(optimizer := ADAMW(model.parameters()), model)
    for _ in range(5):
        optimizer.step(lambda: (optimizer.zero_grad(), loss_of(model).backward()))
    assert_passed(audit)


@pytest.mark.parametrize("resume", [0, slow(3)])
@pytest.mark.parametrize(
    "path",
    [
        slow("torchao.optim.AdamW8bit"),
        *map(slow, ("torchao.optim.Adam8bit", "torchao.optim.AdamW4bit")),
        *(slow(f"bitsandbytes.optim.{x}") for x in ("AdamW8bit", "Adam8bit", "Lion8bit", "AdamW")),
        *map(slow, ("lion_pytorch.Lion", "timm.optim.Lamb")),
    ],
)
def test_other_libraries_pass(path, resume):
    if path.startswith("bitsandbytes"):
        pytest.importorskip("bitsandbytes")
    model, kind = network(), resolve_name(path)
    with torch.compiler.set_stance("force_eager"):
        optimizer = kind(model.parameters(), lr=1e-3, weight_decay=0.1)
        assert_passed(audited(optimizer, model, resume=resume))


@pytest.mark.slow
def test_torchs_adafactor_has_a_larger_eps_in_16_bits():
    model = network(torch.bfloat16)
    audit = audited(optim.Adafactor(model.parameters(), 0.1), model)
    assert all("lost to rounding" in fault.cause for fault in audit.faults), str(audit)


@pytest.mark.slow
@pytest.mark.parametrize("side", [2, 4, 8])
def test_muon_on_a_thin_matrix_of_rank_one_is_no_fault(side):
    for seed in range(8):
        torch.manual_seed(seed)
        weight = nn.Parameter(torch.zeros(side + 1, side))
        audit = lion_torch.audit(optimizer := optim.Muon([weight]), {"weight": weight})
        left = torch.randn(side + 1, 1)
        for _ in range(5):
            weight.grad = left * torch.randn(side)
            optimizer.step()
        assert not audit.faults, str(audit)


def secretly(kind=optim.AdamW, **factors):
    """A subclass that steps with other settings than its groups show."""

    class Secret(kind):
        def step(self):
            shown = [dict(group) for group in self.param_groups]
            for group in self.param_groups:
                group |= {k: x(group[k]) if callable(x) else x for k, x in factors.items()}
            super().step()
            for group, before in zip(self.param_groups, shown, strict=True):
                group |= before

    return Secret


@pytest.mark.parametrize("resume", [0, slow(3)])
@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"lr": lambda lr: 1.05 * lr}, "lr is 1.05 times"),
        slow({"lr": lambda lr: 0.95 * lr}, "lr is 0.95 times"),
        slow({"lr": lambda lr: 30 * lr}, "lr is 30 times"),
        slow({"lr": 0.0}, "never moves"),
        ({"weight_decay": 0.105}, "decay is 1.05 times"),
        slow({"weight_decay": 0.095}, "decay is 0.95 times"),
        ({"weight_decay": 0.2}, "applied twice in the optimizer"),
        slow({"weight_decay": 0.0}, "not applied"),
        slow({"decoupled_weight_decay": False}, "decay='l2' in place of 'decoupled'"),
        slow({"betas": (0.8, 0.9)}, "another formula"),
        slow({"maximize": True}, "lr is -1 times"),
    ],
)
def test_secret_settings_are_named(settings, words, resume):
    model = network()
    optimizer = secretly(**settings)(model.parameters(), 1e-3, weight_decay=0.1)
    audit = audited(optimizer, model, resume=resume)
    if "maximize" in settings:  # Its momentum has the other sign, which a resumed run shows.
        words = words if not resume else "maximize=True"
    assert_faults(audit, EVERY, words)


@pytest.mark.slow
def test_the_fitter_names_another_rule():
    model = network()
    audit = audited(optim.SGD(model.parameters(), 0.01, 0.9), model, lion_core.AdamW(0.01))
    assert_faults(audit, EVERY, "they fit SGD(lr=0.01, momentum=0.9")


@pytest.mark.slow
def test_an_optimizer_that_forgets_its_state_follows_another_formula():
    model = network()
    optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9)
    assert_faults(audited(optimizer, model, after=optimizer.state.clear), EVERY, "another formula")


def shrinking(params, share):
    return lambda: [param.data.mul_(1 - share) for param in params]


@pytest.mark.parametrize("when", ["before", slow("after")])
def test_decay_in_the_loop(when):
    model = network()
    loop = {when: shrinking([model[1].weight], 1e-3)}
    audit = audited(ADAMW(model.parameters()), model, **loop)
    assert_faults(audit, ["1.weight"], "twice: by the optimizer, and in the loop")

    loop = {when: shrinking(list(model.parameters()), 1e-3)}
    expect = lion_core.AdamW(0.01, weight_decay=0.1)
    assert_passed(audited(optim.Adam(model.parameters(), 0.01), model, expect, **loop))


def test_an_expected_lr_follows_the_scheduler_and_an_expected_mask_is_checked():
    model = network()
    optimizer = ADAMW(model.parameters())
    scheduler = optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 10)
    expect = lion_core.AdamW(0.01, weight_decay=0.1, no_decay=["2.weight"])
    audit = audited(optimizer, model, expect, after=scheduler.step)
    assert_faults(audit, ["2.weight"], "decay of 0.1, and declares none")


def test_a_tensor_in_no_group():
    model = network()
    optimizer = ADAMW(model.parameters())
    model[4].weight = nn.Parameter(model[4].weight.detach().clone())
    model[1].bias.requires_grad_(False)
    assert_faults(audited(optimizer, model), ["4.weight"], "none of the optimizer's groups")

    audit = audited(optimizer, model, after=ADAMW([model[4].weight]).step)
    assert not audit.faults
    assert [x.tensor for x in audit.unjudged] == ["4.weight"]


class ByShard(optim.Muon):
    count, axis = 2, 0

    def step(self):
        for param in self.param_groups[0]["params"]:
            shards = param.detach().chunk(self.count, self.axis)
            for shard, grad in zip(shards, param.grad.chunk(self.count, self.axis), strict=True):
                shard.grad = grad
            buffer = self.state[param].setdefault("momentum_buffer", torch.zeros_like(param))
            inner = MUON(shards)
            for shard, own in zip(shards, buffer.chunk(self.count, self.axis), strict=True):
                inner.state[shard]["momentum_buffer"] = own
            inner.step()


@pytest.mark.parametrize(("count", "axis", "batch"), [(2, 0, 96), slow(4, 1, 96), slow(2, 0, 8)])
def test_muon_by_shard(count, axis, batch):
    model = matrices()
    optimizer = ByShard(model.parameters(), 0.02, weight_decay=0.0)
    optimizer.count, optimizer.axis = count, axis
    audit = audited(optimizer, model, batch=batch)
    assert_faults(audit, BOTH, f"shard by shard, in {count} along axis {axis}")


@pytest.mark.parametrize("width", [64, slow(4096)])
def test_muon_that_does_not_orthogonalise(width):
    model = matrices(width)
    audit = audited(secretly(optim.Muon, ns_steps=0)(model.parameters(), 0.02), model)
    assert_faults(audit, BOTH, "not orthogonalised")
    audit = audited(optim.SGD(model.parameters(), 0.02, 0.95), model, lion_core.Muon(0.02))
    assert_faults(audit, BOTH, "not orthogonalised")


@pytest.mark.parametrize("width", [64, slow(4096)])
def test_muon_off_by_a_constant(width):
    model = matrices(width)
    optimizer = secretly(optim.Muon, lr=0.021)(model.parameters(), 0.02, weight_decay=0.0)
    assert_faults(audited(optimizer, model), BOTH, "lr is about 1.0")


@pytest.mark.parametrize("kind", [slow(optim.AdamW), secretly()])
def test_steps_that_bfloat16_loses(kind):
    model = network(torch.bfloat16)
    audit = audited(kind(model.parameters(), 1e-3), model)
    assert_faults(audit, ["0.weight", "2.weight"], "lost to rounding")
    assert re.search(r"weight.* [89]\d%  *FAULT", str(audit)), str(audit)


@pytest.mark.slow
def test_a_decay_that_bfloat16_loses():
    model = matrices().to(torch.bfloat16)
    optimizer = optim.AdamW(model.parameters(), 0.05, weight_decay=0.03)
    audit = audited(optimizer, model)
    assert not audit.passed
    assert all("decay is lost to rounding" in x.cause for x in audit.faults), str(audit)
    assert {x.tensor for x in audit.faults + audit.unjudged if "decay" in x.cause} == BOTH


@pytest.mark.parametrize("lr", [1e-3, slow(1e-5), slow(3e-2)])
@pytest.mark.parametrize("how", [{"kahan": True}, {"kahan": False}])
def test_a_carry_or_stochastic_rounding_loses_none(how, lr):
    model = network(torch.bfloat16)
    audit = audited(lion_torch.AdamW(model.parameters(), lr, **how), model)
    assert not audit.faults, str(audit)
    assert not how["kahan"] or all("decay" in cause for _, cause in audit.unjudged), str(audit)


def test_one_value_that_is_not_finite():
    model = network()
    optimizer = ADAMW(model.parameters())
    audit = audited(optimizer, model, before=lambda: model[0].weight.grad[7, 9:10].fill_(1e30))
    assert_faults(audit, ["0.weight"], "not finite")


def test_what_cannot_be_judged_is_said_and_is_no_pass():
    model = network()
    audit = lion_torch.audit(optimizer := optim.Rprop(model.parameters()), model)
    assert not audit.passed
    assert "no step of the optimizer was seen" in str(audit)
    train(optimizer, model)
    assert {x.tensor for x in audit.unjudged if "pass expect=" in x.cause} == EVERY

    resumed = audited(optimizer, model, lion_core.AdamW())
    tiny = audited(optim.AdamW(model.parameters(), 1e-10), model)
    clamped = audited(ADAMW(model.parameters()), model, after=model[4].bias.data.abs_)
    for each, words in [(resumed, "cannot be read"), (tiny, "too small"), (clamped, "between")]:
        assert not each.faults, str(each)
        assert not each.passed
        assert any(words in x.cause for x in each.unjudged), str(each)


def test_it_changes_no_value_and_takes_itself_off():
    models = [model := network(), copy.deepcopy(model)]
    optimizers = [ADAMW(x.parameters()) for x in models]
    audit = lion_torch.audit(optimizers[0], model, steps=2)
    for optimizer, own in zip(optimizers, models, strict=True):
        torch.manual_seed(1)
        train(optimizer, own, 3)
    assert all(map(torch.equal, *(x.parameters() for x in models)))
    assert "step" not in vars(optimizers[0])
    alive = weakref.ref(model[1].weight)
    del model, models, optimizers
    gc.collect()
    assert alive() is None
    assert_passed(audit)


@pytest.mark.slow
def test_accelerate_with_a_loss_scaler():
    from accelerate import Accelerator
    from accelerate.optimizer import AcceleratedOptimizer

    Accelerator(cpu=True)
    model, scaler = network(), torch.amp.GradScaler("cpu")
    optimizer = AcceleratedOptimizer(ADAMW(model.parameters()), scaler=scaler)
    audit = lion_torch.audit(optimizer, model)
    for step in range(7):
        scaler.scale(loss_of(model) * (torch.inf if step == 2 else 1)).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_passed(audit)


@pytest.mark.parametrize("is_faulty", [True, slow(False)])
def test_the_trainer_callback(is_faulty, tmp_path, capsys):
    from transformers import Trainer, TrainingArguments

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = network()

        def forward(self, x, labels):
            return {"loss": nn.functional.cross_entropy(self.body(x), labels)}

    model, callback = Model(), lion_torch.AuditCallback()
    optimizer = ADAMW(model.body[1:].parameters()) if is_faulty else None
    arguments = TrainingArguments(
        tmp_path,
        max_steps=7,
        learning_rate=1e-3,
        weight_decay=0.1,
        warmup_steps=3,
        gradient_accumulation_steps=2,
        save_strategy="no",
        use_cpu=True,
    )
    data = [{"x": n, "labels": n % 32} for n in range(200)]
    Trainer(
        model, arguments, train_dataset=data, callbacks=[callback], optimizers=(optimizer, None)
    ).train()
    assert capsys.readouterr().out.count(str(callback.audit)) == 1
    if is_faulty:
        assert_faults(callback.audit, ["body.0.weight"], "none of the optimizer's groups")
    else:
        assert_passed(callback.audit)


def test_bad_input_and_odd_names():
    model = network()
    optimizer = ADAMW(model.parameters())
    for arguments, error, words in [
        ((model, optimizer), TypeError, "must be a torch optimizer"),
        ((optimizer, 3), TypeError, "model must be"),
        ((optimizer, {}), ValueError, "nothing to audit"),
        ((optimizer, model, "adamw"), TypeError, "must be a rule"),
        ((optimizer, model, None, 1), ValueError, "at least 2"),
    ]:
        with pytest.raises(error, match=words):
            lion_torch.audit(*arguments)
    assert "step" not in vars(optimizer)
    audit = lion_torch.audit(optimizer, iter([("\x1b[2J", model[1].weight)]))
    train(optimizer, model)
    assert "\\x1b[2J" in str(audit)
