"""Train in pure bfloat16, beside float32 and beside a stock Lion. Prints each final loss.

A step of 1e-4 is below half the spacing of bfloat16 numbers from 1/32 up, so a stock Lion rounds it
away. Ours carries the rounding error to the next step. Needs `pip install lion-pytorch`.
"""

from collections.abc import Callable

import digits
import lion_pytorch
import torch
from torch.nn.functional import cross_entropy

import lion_torch


def final_loss(lion: Callable[..., torch.optim.Optimizer], dtype: torch.dtype) -> float:
    images, labels = map(torch.from_numpy, digits.load()[:2])
    images = images.to(dtype)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
    optimizer = lion(model.to(dtype).parameters(), lr=1e-4)
    for batch in torch.randint(len(images), (1500, 64)):
        optimizer.zero_grad()
        cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
    return cross_entropy(model(images).float(), labels).item()


if __name__ == "__main__":
    print(f"lion-suite, float32: {final_loss(lion_torch.Lion, torch.float32):.3f}")
    print(f"lion-suite, bfloat16: {final_loss(lion_torch.Lion, torch.bfloat16):.3f}")
    print(f"lion-pytorch, bfloat16: {final_loss(lion_pytorch.Lion, torch.bfloat16):.3f}")
