"""Train a small network on handwritten digits with Lion, in PyTorch on the fused kernel."""

import digits
import torch

import lion_torch
from lion_core import Schedule

EPOCHS, BATCH = 30, 64


def main() -> None:
    train_x, train_y, test_x, test_y = map(torch.from_numpy, digits.load())
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))
    optimizer = lion_torch.Lion(
        model.named_parameters(),
        lr=3e-3,
        weight_decay=0.1,
        no_decay=["bias"],
        schedule=Schedule("cosine", EPOCHS * len(train_x.split(BATCH)), warmup_steps=20),
    )
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(train_x)).split(BATCH):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(train_x[batch]), train_y[batch]).backward()
            optimizer.step()
    print(f"held-out accuracy: {(model(test_x).argmax(1) == test_y).float().mean():.1%}")


if __name__ == "__main__":
    main()
