"""A run in eval mode. A snapshot holds the training weights, as a run in JAX does."""

import numpy as np

from lion_core import State
from lion_core._frontend import converted
from lion_core._util.lazy import Stored

from .run import Reading

RESTORE_IN_TRAIN_MODE = (
    "the optimizer is in eval mode, and a snapshot holds the training weights: "
    "call optimizer.train() first"
)


def in_train_mode(reading: Reading, kept: Stored | None) -> Reading:
    """With the weights that `train()` would give, from the training weights if they were `kept`."""
    rule, weight = reading.rule._alone().replace(no_decay=None), reading.weight
    if not (rule._evaluates and reading.step):
        return reading

    def read() -> np.ndarray:
        swap, now = rule._swap("invert_evaluate" if kept is None else "restore"), np.asarray(weight)
        slots = {
            name: converted(np.asarray(reading.slots.get(name, start)), start.dtype.name)
            for name, start in swap.init(now).slots.items()
        }
        before = now if kept is None else np.asarray(kept)
        return swap.step(now, before, State(reading.step, rule._id, slots))[0]

    return reading._replace(weight=Stored(weight.shape, weight.dtype, read))
