"""`step_in_backward` gives what ordinary steps give, or refuses."""

import copy
import gc
import pickle
import warnings
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

import lion_core
import lion_torch
from lion_core import extend as ex
from lion_engines.torch.private import without_subclasses
from lion_torch import optim, step_in_backward
from tests.support.over_model import Pooled
from tests.support.own_rules import Averaged

from .support import RECIPE, frozen, through_a_file

SCHEDULE = RECIPE["schedule"]
ADAMW = partial(lion_torch.AdamW, lr=0.01, schedule=SCHEDULE)


class Slowing(ex.Rule, name="tests.Slowing"):
    lr: float = 0.1
    slots = {"total": ex.Slot(1.0, shared=True)}

    def update(self, p, g, s):
        s.total = s.total + self.lr * s.step
        return -self.lr * g / s.total


class Net(nn.Module):
    """Its embedding is its head, `twice` is used twice."""

    def __init__(self, run=lambda layer, x: layer(x), sparse=False):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.run = nn.Embedding(40, 16, sparse=sparse), run
        self.first, self.twice, self.expert, self.unused = (nn.Linear(16, 16) for _ in range(4))
        self.norm, self.ties = nn.LayerNorm(16), not sparse

    def forward(self, step):
        x = self.embed(torch.arange(6) * (step + 1) % 5)
        x = self.norm(self.run(self.first, x).tanh())
        x = self.twice(self.twice(x).tanh())
        x = self.expert(x) if step % 3 == 1 else x
        return (x @ self.embed.weight.T if self.ties else x).float().square().mean()


def plain_loop(model, optimizer, step):
    optimizer.zero_grad()
    model(step).backward()
    optimizer.step()


def weights(model):
    with without_subclasses():  # Also in the middle of a step.
        return [x.detach().view(torch.uint8).tolist() for x in model.parameters()]


def outcome(model, optimizer):
    saved = optimizer.state_dict()
    return weights(model), frozen(optimizer)[1], list(saved["state"]), saved["param_groups"]


def check(build=ADAMW, loop=plain_loop, make=Net, steps=4, **options):
    """Both ways agree after every step."""
    models = make(), make()
    optimizers = [build(model.named_parameters()) for model in models]
    start = weights(models[0])
    step_in_backward(optimizers[1], **options)
    for step in range(steps):
        for pair in zip(models, optimizers, strict=True):
            loop(*pair, step)
        assert outcome(models[1], optimizers[1]) == outcome(models[0], optimizers[0])
    assert weights(models[1]) != start
    return models[1], optimizers[1]


def early_loop(model, optimizer, step):
    """Where the hooks are on, no gradient is left by the backward pass."""
    optimizer.zero_grad()
    model(step).backward()
    with warnings.catch_warnings(action="ignore"):
        assert all(x.grad is None for x in model.parameters()) == bool(optimizer._backward)
    optimizer.step()


def started(build=ADAMW, model=None, **options):
    model = model or Net()
    optimizer = build(model.named_parameters())
    return model, optimizer, step_in_backward(optimizer, **options)


BUILDS = {
    "AdamW": partial(ADAMW, no_decay=["bias"]),
    "drop-in": optim.AdamW,
    "drop-in SGD": partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.5),
    "no state, from lr 0": partial(optim.SGD, lr=0.1, schedule=SCHEDULE),
    "Lamb": partial(lion_torch.Lamb, clip=lion_core.Clip(norm=0.1), foreach=True),
    "a shared slot": partial(lion_torch.from_rule, Slowing(schedule=SCHEDULE)),
    "Partition": partial(lion_torch.from_rule, lion_core.Partition.muon(["embed"]), foreach=False),
}


@pytest.mark.parametrize("name", BUILDS)
def test_values_and_state(name):
    check(BUILDS[name], early_loop)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", [x for x in lion_torch.__all__ if x[0].isupper()])
def test_every_rule(name, dtype):
    def build(named):
        own = [x for x in named if name != "Muon" or x[1].ndim == 2]
        return getattr(lion_torch, name)(own, schedule=SCHEDULE)

    if name == "Prodigy":
        with pytest.raises(ValueError, match="sum over the model"):
            started(build)
        return
    check(build, make=lambda: Net().to(dtype))


def test_bfloat16_weights_and_int8_slots():
    check(partial(optim.AdamW, slot_dtype="int8"), early_loop, lambda: Net().bfloat16())


@pytest.mark.parametrize("build", [ADAMW, partial(optim.SGD, lr=0.1)], ids=["dense", "by rows"])
def test_sparse_gradients(build):
    check(build, early_loop, partial(Net, sparse=True))


def test_a_gradient_is_freed_before_the_next_layers_arrives():
    model, optimizer, _ = started()
    before, seen = model.twice.weight.clone(), []
    model.first.weight.register_hook(
        lambda _: seen.append((model.twice.weight.grad, torch.equal(model.twice.weight, before)))
    )
    plain_loop(model, optimizer, 0)
    assert seen == [(None, False)]


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing(reentrant):
    check(loop=early_loop, make=partial(Net, partial(checkpoint, use_reentrant=reentrant)))


def test_a_weight_in_two_checkpoints():
    def twice(reentrant, layer, x):
        run = partial(checkpoint, layer, use_reentrant=reentrant)
        return run(run(x))

    check(loop=early_loop, make=partial(Net, partial(twice, False)))
    model, _, _ = started(model=Net(partial(twice, True)))
    with pytest.raises(RuntimeError, match=r"already stepped.*use_reentrant=False"):
        model(0).backward()


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_that_reads_a_later_layers_weight(reentrant):
    def make(is_passed):
        def run(layer, x):
            weight = model.twice.weight.detach
            if is_passed:
                return checkpoint(lambda x, w: layer(x) @ w, x, weight(), use_reentrant=reentrant)
            return checkpoint(lambda x: layer(x) @ weight(), x, use_reentrant=reentrant)

        return (model := Net(run))

    check(make=partial(make, True))
    model, _optimizer, _ = started(model=make(False))
    with pytest.raises(RuntimeError, match="reads a weight that step_in_backward has already"):
        model(0).backward()


@pytest.mark.parametrize("alias", [torch.Tensor.detach, lambda x: x.data], ids=["detach", "data"])
def test_a_weight_that_the_pass_needs_after_its_gradient(alias):
    check(make=partial(Net, lambda layer, x: layer(x @ alias(layer.weight))))


@pytest.mark.parametrize("offset", [0, 256])
def test_parameters_in_one_storage(offset):
    def make():
        model = Net(lambda layer, x: x * layer.weight)
        flat = torch.randn(512)
        model.first.weight = nn.Parameter(flat[:16])
        model.twice.weight = nn.Parameter(flat[offset : offset + 256].view(16, 16))
        return model

    check(make=make)


def test_schedulers_step_hooks_and_closures():
    calls = []

    def build(named):
        optimizer = optim.AdamW(named)
        optimizer.scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
        optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
        optimizer.register_step_post_hook(lambda *_: calls.append("after"))
        return optimizer

    def loop(model, optimizer, step):
        assert optimizer.step(lambda: (model.zero_grad(), model(step).backward(), 7)[2]) == 7
        optimizer.scheduler.step()

    with warnings.catch_warnings(action="error"):
        check(build, loop)
    assert calls == ["before", "after"] * 8


@pytest.mark.parametrize("passes", [3, 2], ids=["whole", "cut short"])
def test_declared_accumulation(passes):
    def loop(model, optimizer, step):
        for each in range(passes):
            optimizer.param_groups[0]["lr"] = 0.01 * (1 + each)
            model(step + each).backward()
        with warnings.catch_warnings(action="ignore"):
            assert (model.first.weight.grad is None) == bool(optimizer._backward and passes == 3)
        optimizer.step()
        optimizer.zero_grad()

    check(loop=loop, accumulate=3)


@pytest.mark.parametrize("name", ["Partition", pytest.param("Lamb", marks=pytest.mark.slow)])
def test_a_backward_pass_under_autocast(name):
    def loop(model, optimizer, step):
        optimizer.zero_grad()
        with torch.autocast("cpu"):
            model(step).backward()
        optimizer.step()

    check(BUILDS[name], loop, steps=2)


def test_two_passes_that_reach_different_tensors():
    def loop(model, optimizer, step):
        optimizer.zero_grad()
        model(step).backward()
        model.unused(torch.ones(16)).sum().backward()
        optimizer.step()

    check(loop=loop, steps=2)


def test_a_step_on_zeros_at_lr_0_does_not_count():
    def loop(model, optimizer, step):
        optimizer.param_groups[0]["lr"] = 0.01 * step
        optimizer.zero_grad()
        (model(step) * step).backward()
        optimizer.step()

    assert check(loop=loop)[1].param_groups[0]["updates"] == 3


def test_parameters_that_thaw_freeze_and_join():
    def build(named):
        named = dict(named)
        named["first.weight"].requires_grad_(False)
        named["twice.weight"].requires_grad_(False)
        return ADAMW([x for x in named.items() if x[0] != "twice.weight"])

    def loop(model, optimizer, step):
        if step == 1:
            model.requires_grad_(True).norm.requires_grad_(False)
            optimizer.add_param_group({"params": [("late", model.twice.weight)], "lr": 0.1})
        if step == 3:
            optimizer.param_groups[0]["weight_decay"] = 0.0
            optimizer.state[model.first.weight]["step"] += 5
        (plain_loop if step == 1 else early_loop)(model, optimizer, step)

    check(build, loop)


def test_hooks_that_change_gradients():
    def halve(param):
        if param.grad is not None:
            param.grad /= 2

    def loop(model, optimizer, step):
        if not step:
            model.first.weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
            model.twice.weight.register_post_accumulate_grad_hook(halve)
        (early_loop if step else plain_loop)(model, optimizer, step)

    check(partial(optim.SGD, lr=0.1), loop)


@pytest.mark.filterwarnings("ignore:Using backward")
def test_a_gradient_with_a_graph_stays():
    def loop(model, optimizer, step):
        optimizer.zero_grad()
        model(step).backward(create_graph=True)
        model.first.weight.grad.square().sum().backward(create_graph=True)
        optimizer.step()

    check(loop=loop, steps=2)


@pytest.mark.slow
@pytest.mark.parametrize("whole", [False, True], ids=["model", "loop"])
def test_compiled(whole):
    compiled = partial(torch.compile, backend="aot_eager")
    loop = compiled(plain_loop) if whole else lambda m, *rest: early_loop(compiled(m), *rest)
    check(loop=loop)


def test_a_resumed_run_and_copies():
    def loop(model, optimizer, step):
        early_loop(model, optimizer, step)
        optimizer.load_state_dict(through_a_file(optimizer.state_dict()))

    pair = check(loop=loop, make=partial(Net, nn.Module.__call__))
    copies = copy.deepcopy(pair), pickle.loads(pickle.dumps(pair))
    for model, optimizer in (pair, *copies):
        early_loop(model, optimizer, 4)
    assert all(outcome(*each) == outcome(*pair) and not each[1]._backward for each in copies)


def test_the_handle_may_end_in_the_middle_of_a_step():
    (model, optimizer, handle), plain = started(), Net()
    with handle:
        model(0).backward()
    optimizer.step()
    plain_loop(model, optimizer, 1)
    ordinary = ADAMW(plain.named_parameters())
    for step in range(2):
        plain_loop(plain, ordinary, step)
    assert outcome(model, optimizer) == outcome(plain, ordinary)
    assert model.first.weight.grad is not None


@pytest.mark.slow
def test_the_hooks_go_with_their_optimizer():
    model, optimizer, handle = started()
    with pytest.raises(RuntimeError, match="already steps some of these"):
        started(model=model)
    with pytest.raises(RuntimeError, match="already steps some of these"):
        step_in_backward(optimizer)
    early_loop(model, optimizer, 0)
    del optimizer, handle
    early_loop(*started(model=model)[:2], 0)
    weight = weakref.ref(model.first.weight)
    del model
    gc.collect()
    assert weight() is None


def test_audit_and_record_see_the_gradients(tmp_path):
    from lion_porting.diff import compare
    from lion_porting.trace import Trace

    audits = []

    def loop(model, optimizer, step):
        if not step:
            lion_torch.record(optimizer, tmp_path / str(len(audits)), model, stop=2)
            audits.append(lion_torch.audit(optimizer, model, steps=2))
        (plain_loop if step < 3 else early_loop)(model, optimizer, step)

    check(loop=loop)
    assert str(audits[1]) == str(audits[0])
    assert not audits[1].faults
    report = compare(Trace(tmp_path / "0"), Trace(tmp_path / "1"))
    assert (report.steps, report.finding, report.notes) == (range(1, 3), None, [])


# Refused before any change.


class Centred(optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (torch.optim.AdamW, {}, "takes an optimizer of lion_torch.*got torch.optim"),
        (Centred, {}, "bypass Centred's own step"),
        (partial(optim.AdamW, clip=RECIPE["clip"]), {}, "all gradients"),
        (partial(lion_torch.from_rule, Pooled()), {}, "sum over the model"),
        (partial(optim.AdamW, differentiable=True), {}, "differentiable.*cannot take the step"),
        (ADAMW, {"accumulate": 0}, "at least 1"),
        (ADAMW, {"accumulate": 1.5}, "whole number"),
    ],
)
@pytest.mark.filterwarnings("ignore:torch.optim")
def test_refused_at_the_call(build, options, message):
    model = Net()
    with pytest.raises((TypeError, ValueError), match=message):
        started(build, model, **options)
    model(0).backward()
    assert weights(model) == weights(Net())


@pytest.mark.parametrize("name", ["embed.weight", "norm.bias"])
def test_a_fault_in_a_tensor_that_comes_late(name):
    model, optimizer, _ = started()
    optimizer.state[model.get_parameter(name)]["exp_avg"] = torch.zeros(3)
    with pytest.raises(ValueError, match=name):
        model(0).backward()
    assert weights(model) == weights(Net())


def test_a_global_clip_that_is_set_later():
    model, optimizer, _ = started()
    optimizer.param_groups[0]["clip"] = RECIPE["clip"]
    for _ in range(2):
        with pytest.raises(ValueError, match="all gradients"):
            model(0).backward()
    assert weights(model) == weights(Net())


def test_eval_mode():
    def loop(model, optimizer, step):
        optimizer.train()
        early_loop(model, optimizer, step)
        optimizer.eval()

    model, _optimizer = check(partial(lion_torch.from_rule, Averaged()), loop, steps=2)
    before = weights(model)
    with pytest.raises(RuntimeError, match="eval mode"):
        model(0).backward()
    assert weights(model) == before


def test_a_grad_scaler():
    model, optimizer, _ = started()
    with pytest.raises(RuntimeError, match="GradScaler"):
        torch.amp.GradScaler("cpu").scale(model(0)).backward()
    assert weights(model) == weights(Net())
    torch.amp.GradScaler("cpu").scale(Net()(0)).backward()  # That of another model.
    optimizer.zero_grad()
    torch.amp.GradScaler("cpu", enabled=False).scale(model(0)).backward()
    assert weights(model) != weights(Net())


def test_zeroed_gradients():
    model, optimizer, _ = started()
    for owner in (optimizer, model, model.expert):
        with pytest.raises(ValueError, match="without set_to_none=False"):
            owner.zero_grad(set_to_none=False)
    Net().zero_grad(set_to_none=False)


# Refused once the loop shows it.


def set_then_step(key, value):
    return lambda _, optimizer: (optimizer.param_groups[0].update({key: value}), optimizer.step())


MISTAKES = {
    "accumulation": (lambda model, _: model.spare.backward(), "second gradient.*accumulate=N"),
    "clip norm": (lambda model, _: clip_grad_norm_(model.parameters(), 1.0), "cannot be clipped"),
    "clip value": (
        lambda model, _: nn.utils.clip_grad_value_(parameters=model.first.weight, clip_value=1),
        "cannot be clipped",
    ),
    "lr": (set_then_step("lr", 0.5), "the lr or another setting changed"),
    "betas": (set_then_step("betas", (0.5, 0.5)), "the lr or another setting changed"),
    "eps": (set_then_step("eps", 0.5), "the lr or another setting changed"),
    "weight": (lambda m, _: m.first.weight.detach().mul_(2), "weight cannot be used"),
    "weight's data": (lambda m, _: m.first.weight.data.mul_(2), "weight cannot be used"),
    "new data": (lambda m, _: setattr(m.norm.bias, "data", torch.ones(16)), "cannot be set"),
    "forward": (lambda model, _: model(0), "weight cannot be used"),
    "gradient": (lambda m, _: setattr(m.norm.bias, "grad", torch.ones(16)), "cannot be set"),
    "no gradient": (lambda m, _: setattr(m.norm.bias, "grad", None), "cannot be set"),
    "skip by the model": (lambda model, _: model.zero_grad(), "cannot drop this step"),
    "two steps": (lambda _, x: (x.step(), x.step()), "already used the last backward"),
    "load": (lambda _, x: (x.load_state_dict(x.saved), x.step()), "already used the last backward"),
    "clear": (lambda _, x: (x.state.clear(), x.step()), "the state was cleared"),
    "skip": (lambda _, optimizer: optimizer.zero_grad(), "cannot drop this step"),
    "save": (lambda _, optimizer: optimizer.state_dict(), "half of a step"),
    "copy": (lambda _, optimizer: copy.deepcopy(optimizer), "half of a step"),
}


@pytest.mark.parametrize("name", MISTAKES)
@pytest.mark.filterwarnings("ignore:this code reads")
def test_between_backward_and_step(name):
    (model, optimizer, _), (mistake, message) = started(), MISTAKES[name]
    plain_loop(model, optimizer, 0)
    optimizer.saved = through_a_file(optimizer.state_dict())
    model.spare = model.norm.bias.sum()
    model(0).backward()
    after = weights(model)
    with pytest.raises(RuntimeError, match=message):
        mistake(model, optimizer)
    assert weights(model) == after
    optimizer.load_state_dict(optimizer.saved)
    early_loop(model, optimizer, 0)


def test_an_edit_to_a_plain_tensor_is_found_at_the_step():
    weight = torch.ones(3, requires_grad=True)
    step_in_backward(optimizer := ADAMW([("weight", weight)]))
    weight.sum().backward()
    weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="'weight' changed"):
        optimizer.step()


def test_a_loop_that_reads_gradients_is_told():
    (model, optimizer, _), other = started(), Net()
    model(0).backward()
    with pytest.warns(UserWarning, match="already used and freed"):
        assert model.first.weight.grad is None
    with pytest.warns(UserWarning, match="already used and freed"):
        assert clip_grad_norm_(model.parameters(), float("inf")) == 0
    other(0).backward()
    first, second = (clip_grad_norm_(other.parameters(), 0.01) for _ in range(2))
    assert first > 0.011 > second
    optimizer.step()
    assert {type(x) for x in model.parameters()} == {nn.Parameter}
