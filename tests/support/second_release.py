"""The runs behind `tests/fixtures/v2`, which commit d55045d saved after two steps.

Each folder there is written by a `released.py` among the tests, run with that commit's code.
Its `values.npz` holds the weights that the same code reached two steps later. Never rewrite one.
"""

from pathlib import Path

import ml_dtypes
import numpy as np

from lion_core import SGD, Adafactor, AdamW, Clip, Lion, Muon, Part, Partition, Schedule

from .own_rules import NovoGrad

FOLDER = Path(__file__).parents[1] / "fixtures" / "v2"
BEFORE, AFTER = range(2), range(2, 4)

#: By name, a rule and the dtype of its weights.
RUNS = {
    "partition": (
        Partition(
            [Part(Muon(0.02, precision="float32"), min_rank=2), AdamW(0.003, weight_decay=0.1)],
            schedule=Schedule("cosine", 9),
            clip=Clip(global_norm=2.0),
        ),
        "float32",
    ),
    "partition-halved": (Partition([Part(SGD(0.3), max_rank=1), Lion(0.01)], lr=0.5), "float32"),
    "int8": (AdamW(0.01, slot_dtype="int8"), "float32"),
    "adafactor": (Adafactor(0.01, momentum=0.5), "float32"),
    "own-rule": (NovoGrad(), "float32"),
    "carry": (AdamW(0.001), "bfloat16"),
    "bfloat16": (AdamW(0.01, kahan=False, slot_dtype="bfloat16"), "bfloat16"),
    "float16-slots": (AdamW(0.01, slot_dtype="float16"), "float32"),
}


def tensors(seed, dtype="float32"):
    """The first weights for the seed -1, and else the gradients of that step."""
    random, dtype = np.random.default_rng(seed + 1), getattr(ml_dtypes, dtype, dtype)
    shapes = {"kernel": (16, 16), "bias": (16,)}
    return {name: random.normal(size=shape).astype(dtype) for name, shape in shapes.items()}


def flat(weights):
    return np.concatenate(
        [np.asarray(weights[name], "float32").ravel() for name in sorted(weights)]
    )


def values(folder):
    with np.load(FOLDER / folder / "values.npz") as file:
        return dict(file)
