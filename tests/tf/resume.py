"""The second half of an interrupted run. `python -m tests.tf.resume FOLDER` runs it."""

import json
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import lion_tf
from lion_core import Schedule

from .runs import small_model, train

STEPS = 3


def new_model():
    """One with all that a resume could lose: a schedule, a carry, narrow slots, an exclusion."""
    optimizer = lion_tf.Lion(
        0.02,
        weight_decay=0.5,
        schedule=Schedule("linear", 8),
        slot_dtype="bfloat16",
        gradient_accumulation_steps=2,
    )
    model = small_model(optimizer, "bfloat16")
    optimizer.exclude_from_weight_decay(var_list=[model.layers[0].bias])
    return model


def everything(model):
    variables = [*model.trainable_variables, *model.optimizer.variables]
    return [[v.dtype, np.asarray(v.numpy(), np.float64).tolist()] for v in variables]


def main(folder):
    models = {"keras": keras.saving.load_model(folder / "model.keras"), "checkpoint": new_model()}
    with pytest.raises(ValueError, match="unknown rule") as too_early:
        keras.saving.load_model(folder / "own.keras")
    import tests.support.own_rules  # noqa: F401

    models["own"] = keras.saving.load_model(folder / "own.keras")
    status = tf.train.Checkpoint(models["checkpoint"]).read(str(folder / "checkpoint"))
    for model in models.values():
        train(model, STEPS)
    status.assert_consumed()
    results = {name: everything(model) for name, model in models.items()}
    results["too early"] = str(too_early.value)
    (folder / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
