"""The peak memory of training GPT-2 small with AdamW: `python -m benchmarks.peak_memory`.

Each row is a process of its own, on Linux. It builds the model and takes three steps, twice:

- on a loss that sums the weights, whose backward pass makes nothing but each gradient. That is the
  peak of the weights, the state and the gradients;
- on the model's own loss for 4 tokens, which adds torch's temporaries.

Both are the rise of the process's resident memory over what it holds after training a tiny model.
"""

import argparse
import math
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import NamedTuple

import torch

import lion_torch

from .measure import peak_resident, resident_growth
from .report import table
from .shapes import gpt2
from .small_gpt import Gpt

_GPT2 = 768, 12, 50257, 1024
_SIZES = list(map(math.prod, gpt2()))


class Run(NamedTuple):
    dtype: torch.dtype = torch.bfloat16
    in_backward: bool = True
    carries: bool = False


RUNS = {
    "torch.optim, float32, fused": Run(torch.float32, in_backward=False),
    "bfloat16, int8 slots": Run(in_backward=False),
    "and step_in_backward": Run(),
    "and the carry": Run(carries=True),
}


def _train(run: Run, is_sum: bool, *shape: int) -> None:
    with torch.device("meta"):
        model = Gpt(*shape).to(run.dtype)
    model.to_empty(device="cpu")
    model.head[1].weight = model.tokens.weight
    for param in model.parameters():
        torch.nn.init.uniform_(param, -0.03, 0.03)
    optimizer: torch.optim.Optimizer
    if run.dtype == torch.float32:
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    else:
        optimizer = lion_torch.AdamW(model.parameters(), slot_dtype="int8", kahan=run.carries)
    if run.in_backward:
        lion_torch.step_in_backward(optimizer)
    for tokens in torch.arange(15).view(3, 1, 5):
        sums = (param.sum() for param in model.parameters())
        (sum(sums, torch.zeros(())) if is_sum else model(tokens)).backward()
        optimizer.step()
        optimizer.zero_grad()


def _row(name: str) -> list[str]:
    run, cells = RUNS[name], [name]
    for is_sum in (True, False):
        _train(run, is_sum)
        grown = resident_growth(partial(_train, run, is_sum, *_GPT2))
        assert grown, "this needs Linux"
        cells.append(f"{grown / 1e6:.0f}")
        if is_sum:
            cells.append(f"{(grown - max(_SIZES) * run.dtype.itemsize) / sum(_SIZES):.2f}")
    return [*cells, f"{peak_resident() / 1e6:.0f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.peak_memory", description=__doc__)
    parser.add_argument("word", nargs="?", default="", help="only the rows whose name has this")
    names = [name for name in RUNS if parser.parse_args().word in name]
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        rows = list(pool.map(_row, names))
    columns = ["AdamW", "Weights, state and gradients, MB"]
    columns += ["Bytes a parameter, beside the largest gradient", "With the model's loss, MB"]
    print(table([*columns, "The whole process, MB"], rows))
