"""The contenders in PyTorch."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import lion_torch
from lion_core._compile.layout import Layout, Shard
from lion_core._compile.scheduler import Options, schedule
from lion_core._ir.graph import Level
from lion_core._ir.value import symbol
from lion_engines.torch.runners.choice import runner_for
from tests.support import timm_optim

from . import own_rules
from .cases import LIMIT, OURS, OWN_CASES, SCALED_MODELS, SCALING, Case
from .measure import Step
from .shapes import SHAPES

#: From parameters and hyperparameters to a step.
Factory = Callable[..., Step]

_TOKENS = 128


def _peer(path: str, **options: Any) -> Factory:
    """One that cannot be imported or built fails at its first step, and is reported as not run."""
    module, _, name = path.rpartition(".")

    def build(params: list[torch.Tensor], **arguments: float) -> Step:
        try:
            in_timm = module.removeprefix("timm.optim.")
            found = (
                timm_optim.load(in_timm) if in_timm != module else importlib.import_module(module)
            )
            return getattr(found, name)(params, **arguments, **options).step
        except Exception as error:
            return partial(_raise, error)

    return build


def _raise(error: Exception) -> None:
    raise error


def _timm(path: str, **options: Any) -> dict[str, Factory]:
    build = partial(_peer, f"timm.optim.{path}", **options)
    return {"timm": build(foreach=False), "timm, foreach": build(foreach=True)}


def _peers(case: Case, device: str) -> dict[str, Factory]:
    """optimi keeps Kahan sums in 16 bits."""
    if case.suite == "torch-cached" or case in OWN_CASES:
        return {}
    if case.slots:
        return {"torchao": _peer("torchao.optim.AdamW8bit")} if case.rule == "AdamW" else {}
    if case.rule == "Lion" and device == "cuda":
        return {
            "lion-pytorch, Triton": _peer("lion_pytorch.Lion", use_triton=True),
            "lion-pytorch, foreach": _peer("lion_pytorch.foreach.Lion"),
            "optimi, Triton": _peer("optimi.Lion", triton=True),
        }
    if case.rule == "Lion":
        return {
            **_timm("lion.Lion"),
            "lion-pytorch": _peer("lion_pytorch.Lion"),
            "lion-pytorch, foreach": _peer("lion_pytorch.foreach.Lion"),
            "optimi": _peer("optimi.Lion", foreach=False),
            "pytorch_optimizer": _peer("pytorch_optimizer.Lion"),
        }
    if case.rule == "Lamb":  # Like ours, without timm's clipping.
        return _timm("lamb.Lamb", max_grad_norm=None)
    if case.rule == "Yogi":
        return {"pytorch_optimizer": _peer("pytorch_optimizer.Yogi")}
    if case.rule == "Muon":
        return {"torch.optim": _peer("torch.optim.Muon")}
    if case.rule == "Adafactor":
        build = partial(_peer, "torch.optim.Adafactor")
        return {"torch.optim": build(), "torch.optim, foreach": build(foreach=True)}
    return {"torch.optim, fused": _peer(f"torch.optim.{case.rule}", fused=True)}


def _arguments(case: Case) -> dict[str, float]:
    own = {"SGD": {"momentum": 0.9}, "Adagrad": {}}
    return {"lr": 1e-4, **own.get(case.rule, {"weight_decay": 0.1})}


def _memory_limit(params: list[torch.Tensor]) -> Step:
    """Our kernel's loop around two bare additions: Lion's reads and writes, and nothing else."""
    p, g, m = (symbol(name, "float32", Level.ELEMENT) for name in ("param", "grad", "exp_avg"))
    graph = ("param", p.raw("add", g).node), ("exp_avg", m.raw("add", g).node)
    layout = Layout(schedule((graph,), Options()), [Shard.whole((x.numel(),)) for x in params])
    runner = runner_for("fused", layout, params[0].device)
    operands = {
        "param": params,
        "grad": [param.grad for param in params],
        "exp_avg": [torch.zeros_like(param) for param in params],
    }
    return lambda: list(runner.run(operands, {}))


def _parameters(case: Case, device: str) -> list[torch.Tensor]:
    torch.manual_seed(0)
    params = []
    for shape in SHAPES[case.model]:
        param = torch.randn(shape, device=device).mul_(0.02).to(getattr(torch, case.dtype))
        params.append(param.requires_grad_())
        param.grad = torch.randn_like(param).mul_(1e-3)
    return params


def optimizer_steps(case: Case, device: str) -> dict[str, Step]:
    """Ours runs in the mode that it chooses by default."""
    if case == SCALING:
        alone = {model: Case("torch-cached", model=model) for model in SCALED_MODELS}
        return {model: optimizer_steps(each, device)[OURS] for model, each in alone.items()}
    params, arguments = _parameters(case, device), _arguments(case)
    if rules := own_rules.contenders(case):
        steps = {name: lion_torch.from_rule(rule, params).step for name, rule in rules.items()}
    else:
        steps = {OURS: getattr(lion_torch, case.rule)(params, **arguments).step}
    if not rules and case.rule in ("AdamW", "SGD"):
        steps[f"{OURS}, optim"] = getattr(lion_torch.optim, case.rule)(params, **arguments).step
    steps |= {name: make(params, **arguments) for name, make in _peers(case, device).items()}
    if case == Case("torch") and device == "cpu":
        steps[LIMIT] = _memory_limit(params)
        steps["timm, compiled"] = torch.compile(_timm("lion.Lion")["timm"](params, **arguments))
    return steps


def training_steps(case: Case, device: str) -> dict[str, Step]:
    """Forward, backward and update of GPT-2 small, on one sequence."""
    import transformers

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config()).to(device)
    tokens = torch.randint(50257, (1, _TOKENS), device=device)

    def train(step: Step) -> None:
        model.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        step()

    params, arguments = list(model.parameters()), _arguments(case)
    return {
        OURS: partial(train, lion_torch.Lion(params, **arguments).step),
        "timm": partial(train, _timm("lion.Lion")["timm"](params, **arguments)),
    }


def cuda_growth(step: Step) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before
