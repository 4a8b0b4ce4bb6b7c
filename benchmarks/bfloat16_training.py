"""How a small GPT trains in pure bfloat16: `python -m benchmarks.bfloat16_training`.

The runs differ only in the model's dtype, and in the module that AdamW is imported from.
"""

import argparse
import statistics
from types import ModuleType

import torch

import lion_torch
from lion_core._util.progress import progress

from .report import table
from .small_gpt import train

_RUNS = [
    (torch.optim, torch.float32),
    (torch.optim, torch.bfloat16),
    (lion_torch.optim, torch.bfloat16),
]


def _bytes_a_parameter(optimizer: torch.optim.Optimizer) -> float:
    """Of the weights and the state."""
    held = sum(p.nbytes + sum(x.nbytes for x in own.values()) for p, own in optimizer.state.items())
    return held / sum(param.numel() for param in optimizer.state)


def _row(optim: ModuleType, dtype: torch.dtype, options: argparse.Namespace) -> list[str]:
    def build(model: torch.nn.Module) -> torch.optim.Optimizer:
        return optim.AdamW(model.parameters(), options.lr, weight_decay=0.1)

    seeds = progress(range(options.seeds), "training")
    losses, optimizers = zip(*(train(build, x, options.steps, dtype) for x in seeds), strict=True)
    return [
        optim.__name__,
        str(dtype).removeprefix("torch."),
        f"{_bytes_a_parameter(optimizers[0]):.1f}",
        ", ".join(f"{loss:.3f}" for loss in losses),
        f"{statistics.mean(losses):.3f}",
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.bfloat16_training", description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--lr", type=float, default=3e-4)
    options = parser.parse_args()
    columns = ["AdamW from", "Weights", "Bytes a parameter", "Loss by seed", "Mean"]
    print(table(columns, [_row(*run, options) for run in _RUNS]))
