"""A step on a large embedding with a sparse gradient: `python -m benchmarks.sparse`.

It exits with 1 if one of ours takes more than three times as long as torch.optim's.
"""

import statistics
import sys
from itertools import cycle, product

import torch

import lion_torch
from lion_torch import optim

from .measure import Step, compare

_ROWS, _WIDTH, _BATCHES, _TARGET = 1_000_000, 64, 50, 3.0
_LOOKUPS = (16, 256, 4096)


def _gradients(lookups: int, skewed: bool) -> list[torch.Tensor]:
    """As `nn.Embedding(sparse=True)` leaves them. Skewed ids follow Zipf's law, so many repeat."""
    random = torch.Generator().manual_seed(0)
    spread = torch.rand(_BATCHES, 1, lookups, generator=random, dtype=torch.float64)
    batches = (_ROWS**spread - 1 if skewed else _ROWS * spread).long()
    values = torch.randn(lookups, _WIDTH, generator=random)
    shape = (_ROWS, _WIDTH)
    return [torch.sparse_coo_tensor(ids, values, shape, check_invariants=True) for ids in batches]


def _stepping(optimizer: torch.optim.Optimizer, gradients: list[torch.Tensor]) -> Step:
    (table,), coming = optimizer.param_groups[0]["params"], cycle(gradients)

    def step() -> None:
        table.grad = next(coming)
        optimizer.step()

    return step


def main() -> int:
    torch.sparse.check_sparse_tensor_invariants.disable()  # Or torch's Adagrad warns that it is.
    print(f"A table of {_ROWS:,} x {_WIDTH}, {torch.get_num_threads()} threads; median ms a step\n")
    print("| Rule | Lookups | Ids | torch.optim | lion_torch.optim | lion_torch | Worst ratio |")
    print("|---|---|---|---|---|---|---|")
    worst, modules = 0.0, (torch.optim, optim, lion_torch)
    for name in ("SGD", "Adagrad"):
        built = {x.__name__: getattr(x, name)([torch.ones(_ROWS, _WIDTH)]) for x in modules}
        for lookups, ids in product(_LOOKUPS, ("uniform", "Zipf")):
            gradients = _gradients(lookups, ids == "Zipf")
            steps = {label: _stepping(optimizer, gradients) for label, optimizer in built.items()}
            measured = compare(steps, lambda _: None).values()
            stock, *ours = (1e3 * statistics.median(each["times"]) for each in measured)
            worst = max(worst, ratio := max(ours) / stock)
            times = " | ".join(f"{ms:.3f}" for ms in (stock, *ours))
            print(f"| {name} | {lookups} | {ids} | {times} | {ratio:.1f} |")
    return int(worst > _TARGET)


if __name__ == "__main__":
    sys.exit(main())
