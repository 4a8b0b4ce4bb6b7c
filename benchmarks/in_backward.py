"""What `step_in_backward` costs in time: `python -m benchmarks.in_backward`.

It times a backward pass with its AdamW step, in CPU time on one thread. The loss sums the weights,
so the pass does little but make gradients. The row "no optimizer" is that pass alone.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import lion_torch

from .measure import Prepared, Step, compare
from .report import table
from .shapes import SHAPES, Shape

_MODELS: dict[str, list[Shape]] = {
    "291 tensors of 16": [(4, 4)] * 291,
    "GPT-2 of 12M": SHAPES["gpt2-12m"],
}


def _in_backward(params: list[Tensor]) -> Step:
    lion_torch.step_in_backward(optimizer := lion_torch.AdamW(params))
    return optimizer.step


def _stock_recipe(params: list[Tensor]) -> Step:
    """torch's tutorial gives each tensor an optimizer, which a hook steps."""

    def hook(optimizer: torch.optim.Optimizer, param: Tensor) -> None:
        optimizer.step()
        param.grad = None

    for param in params:
        optimizer = torch.optim.AdamW([param], fused=True)
        param.register_post_accumulate_grad_hook(partial(hook, optimizer))
    return lambda: None


_CONTENDERS: dict[str, Callable[[list[Tensor]], Step]] = {
    "no optimizer": lambda params: lambda: None,
    "torch.optim, fused": lambda params: torch.optim.AdamW(params, fused=True).step,
    "torch.optim, fused, one for each tensor in a hook": _stock_recipe,
    "lion_torch": lambda params: lion_torch.AdamW(params).step,
    "lion_torch, step_in_backward": _in_backward,
}


def _prepare(params: list[Tensor], step: Step) -> Step:
    loss = sum((param.sum() for param in params), torch.zeros(()))

    def take() -> None:
        loss.backward()
        step()
        for param in params:
            param.grad = None

    return take


if __name__ == "__main__":
    argparse.ArgumentParser("python -m benchmarks.in_backward", description=__doc__).parse_args()
    torch.set_num_threads(1)
    rows = {name: [name] for name in _CONTENDERS}
    for shapes in _MODELS.values():
        steps = {}
        for name, build in _CONTENDERS.items():
            params = [torch.randn(shape, requires_grad=True) for shape in shapes]
            steps[name] = Prepared(partial(_prepare, params, build(params)))
        for name, x in compare(steps, lambda _: None, clock=time.process_time, seconds=2).items():
            rows[name].append(
                x if isinstance(x, str) else f"{1e3 * statistics.median(x['times']):.1f}"
            )
    print(table(["AdamW", *(f"{name}, ms" for name in _MODELS)], list(rows.values())))
