"""Muon beside torch's own: `python -m benchmarks.muon accuracy training speed mesh`.

"accuracy" downloads distilgpt2 for its gradients.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext
from pydoc_data.topics import topics
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

import lion_torch
from lion_core import AdamW, Muon, Partition
from lion_core._backend import owners

from .report import table
from .small_gpt import train

_BARE: Any = {"lr": 1.0, "weight_decay": 0.0, "momentum": 0.0}
_LR, _STEPS, _SEEDS, _WINDOW = 0.01, 300, 3, 50
#: The matrices of Llama 3 8B's 32 layers.
_LLAMA = [(4096, 4096), (1024, 4096)] * 64 + [(14336, 4096)] * 96


def _parameters(grads: list[Tensor]) -> list[Tensor]:
    params = [torch.zeros_like(grad, requires_grad=True) for grad in grads]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad.clone()
    return params


def _unrounded() -> Any:
    """torch's formula, in the dtype of its gradients."""
    return mock.patch.object(Tensor, "bfloat16", Tensor.clone)


class _RoundedOnce(TorchFunctionMode):
    """bfloat16 products as float32's, rounded: a processor without bfloat16 would take minutes."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in (torch.addmm, Tensor.matmul) or args[0].dtype != torch.bfloat16:
            return function(*args, **kwargs or {})
        return function(*(x.float() for x in args), **kwargs or {}).bfloat16()


def _real_gradients() -> list[Tensor]:
    import transformers

    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    tokens = transformers.AutoTokenizer.from_pretrained(name)(topics["specialnames"][:20000])
    rows = torch.tensor(tokens.input_ids[:1024]).view(4, 256)
    model(rows, labels=rows).loss.backward()
    return [x.grad for x in model.transformer.h[3].parameters() if x.ndim == 2]


def accuracy() -> str:
    """The distance from five steps in float64, over their norm."""

    def step(kind: Any, grad: Tensor, **settings: Any) -> Tensor:
        kind(params := _parameters([grad]), **_BARE, **settings).step()
        return params[0].detach().double()

    torch.manual_seed(0)
    cases = {
        "distilgpt2's gradients, one layer": _real_gradients(),
        "Noise, 256 x 768 and 256 x 14336": [torch.randn(256, n) for n in (768, 14336)],
        "Rank 8": [torch.randn(256, 8) @ torch.randn(8, 768)],
    }
    ours, rows = lion_torch.Muon, []
    for name, grads in cases.items():
        found = []
        for grad in grads:
            with _unrounded():
                exact = step(torch.optim.Muon, grad.double())
            with _RoundedOnce():
                steps = [step(torch.optim.Muon, grad)]
            steps += [step(ours, grad, precision=x) for x in ("bfloat16", "float32")]
            found.append([float((x - exact).norm() / exact.norm()) for x in steps])
        rows.append([name, *(f"{min(x):.2%} to {max(x):.2%}" for x in zip(*found, strict=True))])
    return table(["Matrices", "torch", "Ours", 'precision="float32"'], rows)


def training() -> str:
    """The small GPT's training loss, as a mean over seeds and 50 steps, and its held-out loss."""

    def ours(model: nn.Module) -> Any:
        muon = Muon(_LR, adjust_lr_fn="match_rms_adamw")
        return lion_torch.from_rule(Partition.muon(muon=muon, others=AdamW(_LR)), model)

    def stock(model: nn.Module) -> Any:
        hidden, rest = (group["params"] for group in ours(model).param_groups)
        both = (
            torch.optim.Muon(hidden, _LR, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(rest, _LR),
        )
        return SimpleNamespace(zero_grad=model.zero_grad, step=lambda: [x.step() for x in both])

    def row(build: Callable[[nn.Module], Any]) -> list[str]:
        losses: list[float] = []

        def watched(model: nn.Module) -> Any:
            model.register_forward_hook(lambda *call: losses.append(call[-1].item()))
            return build(model)

        held_out = [train(watched, seed, _STEPS)[0] for seed in range(_SEEDS)]
        curve = np.reshape(losses, (_SEEDS, -1))[:, :_STEPS].mean(0).reshape(-1, _WINDOW).mean(1)
        return [*(f"{x:.3f}" for x in curve), ", ".join(f"{x:.3f}" for x in held_out)]

    ends = [f"To {at}" for at in range(_WINDOW, _STEPS + 1, _WINDOW)]
    return table(
        ["Muon", *ends, "Held out, by seed"], [["torch", *row(stock)], ["Ours", *row(ours)]]
    )


def speed() -> str:
    """Stock's processor time over ours on one thread, as it is and with float32 products."""
    torch.set_num_threads(1)
    cases = {
        "576 x 1536": [(576, 1536)],
        "576 x 576": [(576, 576)],
        "24 of 128 x 128": [(128, 128)] * 24,
        "72 of 16 x 16": [(16, 16)] * 72,
    }
    rows = []
    for name, shapes in cases.items():
        grads = [torch.randn(shape) for shape in shapes]
        kinds = lion_torch.optim.Muon, torch.optim.Muon, torch.optim.Muon
        optimizers, times = [kind(_parameters(grads)) for kind in kinds], []
        for at in [0, 1, 2] * 4:
            with _unrounded() if at == 2 else nullcontext():
                start = time.process_time()
                optimizers[at].step()
                times.append(time.process_time() - start)
        own, *others = (statistics.median(times[3 + at :: 3]) for at in range(3))
        rows.append([name, f"{own * 1e3:.1f}", *(f"{x / own:.1f}x" for x in others)])
    return table(["Matrices", "Ours, ms", "torch", "torch in float32"], rows)


def mesh() -> str:
    """For Llama 3 8B under FSDP2: the busiest rank's share of the work, and what it sends."""
    sizes = np.array([math.prod(shape) for shape in _LLAMA])
    costs, rows = sizes * [min(shape) for shape in _LLAMA], []
    for ranks in (8, 64):
        chosen = owners(costs.tolist(), ranks)
        work, held = (np.bincount(chosen, x, ranks) for x in (costs, sizes))
        sent = 4 * ((sizes.sum() - held) / ranks + held * (ranks - 1) / ranks)
        most = (
            np.bincount(chosen).max(),
            f"{work.max() / costs.sum():.2%}",
            f"{sent.max() / 1e9:.2f}",
        )
        rows.append([str(ranks), *map(str, most), "2"])
    return table(["Ranks", "Matrices, of 224", "Work", "GB sent", "Collectives"], rows)


if __name__ == "__main__":
    parts = {x.__name__: x for x in (accuracy, training, speed, mesh)}
    parser = argparse.ArgumentParser("python -m benchmarks.muon", description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    print(*(parts[name]() for name in parser.parse_args().parts), sep="\n\n")
