"""The contenders in PyTorch."""

from collections.abc import Callable
from functools import partial

import lion_pytorch
import lion_pytorch.foreach
import optimi
import pytorch_optimizer
import torch

import lion_torch
from lion_core._compile.passes import Pass
from lion_core._ir.graph import Function, Level
from lion_core._ir.value import symbol
from lion_torch._runners.runner import runner_for
from tests.support import timm_optim

from . import own_rules
from .cases import LIMIT, OURS, SCALED_MODELS, SCALING, Case
from .measure import Step, resident_growth
from .shapes import SHAPES

Factory = Callable[..., torch.optim.Optimizer]


def _timm(module: str, name: str) -> dict[str, Factory]:
    kind = getattr(timm_optim.load(module), name)
    return {"timm": partial(kind, foreach=False), "timm, foreach": partial(kind, foreach=True)}


def _peers(rule: str) -> dict[str, Factory]:
    if rule == "Lion":
        return {
            **_timm("lion", "Lion"),
            "lion-pytorch": lion_pytorch.Lion,
            "lion-pytorch, foreach": lion_pytorch.foreach.Lion,
            "optimi": partial(optimi.Lion, foreach=False),  # With Kahan sums in 16 bits.
            "pytorch_optimizer": pytorch_optimizer.Lion,
        }
    if rule == "Lamb":  # Like ours, without timm's clipping.
        return {k: partial(v, max_grad_norm=None) for k, v in _timm("lamb", "Lamb").items()}
    if rule == "Yogi":
        return {"pytorch_optimizer": pytorch_optimizer.Yogi}
    if rule == "NAdam":  # torch has no fused one.
        return {"torch.optim, foreach": partial(torch.optim.NAdam, foreach=True)}
    return {"torch.optim, fused": partial(getattr(torch.optim, rule), fused=True)}


def _arguments(rule: str) -> dict[str, float]:
    own = {"SGD": {"momentum": 0.9}, "Adagrad": {}}
    return {"lr": 1e-4, **own.get(rule, {"weight_decay": 0.1})}


def _memory_limit(params: list[torch.Tensor]) -> Step:
    """Our kernel's loop around two bare additions: Lion's reads and writes, and nothing else."""
    p, g, m = (symbol(name, "float32", Level.ELEMENT) for name in ("param", "grad", "exp_avg"))
    body = Function.cut({"param": p.raw("add", g).node, "exp_avg": m.raw("add", g).node})
    sweep = Pass(Function.cut({}), body, ())
    mode = "fused" if params[0].is_cpu else "triton"
    runner = runner_for(mode, [param.numel() for param in params], params[0].device)
    operands = {
        "param": params,
        "grad": [param.grad for param in params],
        "exp_avg": [torch.zeros_like(param) for param in params],
    }
    return lambda: runner.run(sweep, runner.locate(operands), {})


def _finished(step: Step, device: str) -> Step:
    return step if device == "cpu" else lambda: (step(), torch.cuda.synchronize())


def _ours(rule: str) -> Factory:
    return partial(getattr(lion_torch, rule), fused=True)


def optimizer_steps(case: Case, device: str) -> dict[str, Step]:
    if case == SCALING:
        alone = {model: case._replace(model=model) for model in SCALED_MODELS}
        return {model: optimizer_steps(each, device)[OURS] for model, each in alone.items()}
    torch.set_num_threads(case.threads)
    torch.manual_seed(0)
    params = []
    for shape in SHAPES[case.model]:
        param = torch.randn(shape, device=device).mul_(0.02).to(getattr(torch, case.dtype))
        param.requires_grad_().grad = torch.randn_like(param).mul_(1e-3)
        params.append(param)

    if rules := own_rules.contenders(case.rule):
        made = {name: lion_torch.from_rule(x, params, fused=True) for name, x in rules.items()}
        return {name: _finished(optimizer.step, device) for name, optimizer in made.items()}
    factories = {OURS: _ours(case.rule), **(_peers(case.rule) if case.suite == "torch" else {})}
    steps = {name: make(params, **_arguments(case.rule)).step for name, make in factories.items()}
    if case == Case("torch"):
        steps[LIMIT] = _memory_limit(params)
        optimizer = factories["timm"](params, **_arguments(case.rule))
        steps["timm, compiled"] = torch.compile(optimizer.step)
    return {name: _finished(step, device) for name, step in steps.items()}


def training_steps(case: Case, device: str) -> dict[str, Step]:
    """Forward, backward and update of GPT-2 small, on one sequence of 128 tokens."""
    import transformers

    torch.set_num_threads(case.threads)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config()).to(device)
    tokens = torch.randint(50257, (1, 128), device=device)

    def train(optimizer: torch.optim.Optimizer) -> None:
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()

    factories = {OURS: _ours("Lion"), **_timm("lion", "Lion"), "lion-pytorch": lion_pytorch.Lion}
    return {
        name: _finished(partial(train, make(model.parameters(), **_arguments("Lion"))), device)
        for name, make in factories.items()
    }


def extra_bytes(step: Step, device: str) -> int | None:
    if device == "cpu":
        return resident_growth(step)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before
