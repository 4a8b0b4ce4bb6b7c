"""A step on a large embedding with a sparse gradient: `python -m benchmarks.sparse [keras]`.

It exits with 1 if one of ours takes more than three times as long as the stock optimizer's.
"""

import argparse
import statistics
import sys
from collections.abc import Callable
from functools import partial
from itertools import cycle, product
from typing import Any

import numpy as np

from .measure import Step, compare

_ROWS, _WIDTH, _BATCHES, _TARGET = 1_000_000, 64, 50, 3.0
_LOOKUPS = (16, 256, 4096)

#: Stock's first. Each takes the ids of every batch, and the values that they share.
Contenders = dict[str, Callable[[np.ndarray, np.ndarray], Step]]


def _batches(lookups: int, skewed: bool) -> tuple[np.ndarray, np.ndarray]:
    """Skewed ids follow Zipf's law, so many repeat."""
    random = np.random.default_rng(0)
    spread = random.random((_BATCHES, lookups))
    ids = (_ROWS**spread - 1 if skewed else _ROWS * spread).astype(np.int64)
    return ids, random.standard_normal((lookups, _WIDTH), np.float32)


def _torch(name: str) -> Contenders:
    import torch

    import lion_torch
    from lion_torch import optim

    def stepping(optimizer: Any, ids: np.ndarray, values: np.ndarray) -> Step:
        (table,) = optimizer.param_groups[0]["params"]
        coming = cycle([torch.sparse_coo_tensor(x[None], values, table.shape) for x in ids])

        def step() -> None:
            table.grad = next(coming)
            optimizer.step()

        return step

    torch.sparse.check_sparse_tensor_invariants.disable()  # Or torch warns that it is.
    return {
        x.__name__: partial(stepping, getattr(x, name)([torch.ones(_ROWS, _WIDTH)]))
        for x in (torch.optim, optim, lion_torch)
    }


def _keras(name: str) -> Contenders:
    """In a `tf.function`, as `fit` runs it."""
    import keras
    import tensorflow as tf

    import lion_tf

    def stepping(optimizer: Any, table: Any, ids: np.ndarray, values: np.ndarray) -> Step:
        optimizer.build([table])

        @tf.function
        def step(ids: Any, values: Any) -> None:
            optimizer.apply([tf.IndexedSlices(values, ids, tf.constant([_ROWS, _WIDTH]))], [table])

        coming, rows = cycle([tf.constant(x) for x in ids]), tf.constant(values)
        return lambda: step(next(coming), rows)

    return {
        x.__name__: partial(stepping, getattr(x, name)(), keras.Variable(tf.ones((_ROWS, _WIDTH))))
        for x in (keras.optimizers, lion_tf.optimizers, lion_tf)
    }


def main() -> int:
    frameworks = {"torch": _torch, "keras": _keras}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sparse", description=__doc__)
    parser.add_argument("framework", nargs="?", choices=frameworks, default="torch")
    contenders, worst = frameworks[parser.parse_args().framework], 0.0
    print(f"A table of {_ROWS:,} x {_WIDTH}; median ms a step\n")
    print("| Rule | Lookups | Ids | Stock | Drop-in | Our own class | Worst ratio |")
    print("|---|---|---|---|---|---|---|")
    for name in ("SGD", "Adagrad"):
        built = contenders(name)
        for lookups, ids in product(_LOOKUPS, ("uniform", "Zipf")):
            batches = _batches(lookups, ids == "Zipf")
            steps = {label: stepping(*batches) for label, stepping in built.items()}
            measured = compare(steps, lambda _: None).values()
            if failed := [each for each in measured if isinstance(each, str)]:
                sys.exit(failed[0])
            stock, *ours = (1e3 * statistics.median(each["times"]) for each in measured)
            worst = max(worst, ratio := max(ours) / stock)
            times = " | ".join(f"{ms:.3f}" for ms in (stock, *ours))
            print(f"| {name} | {lookups} | {ids} | {times} | {ratio:.1f} |", flush=True)
    return int(worst > _TARGET)


if __name__ == "__main__":
    sys.exit(main())
