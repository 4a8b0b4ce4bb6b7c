"""Writes `tests/fixtures/v2/keras` on TensorFlow: saved models, checkpoints, functional states."""

import pickle
from functools import partial

import keras
import numpy as np

import lion_tf
from lion_core import SGD, AdamW, Muon, Part, Partition, RMSprop
from lion_tf import optimizers
from tests.support.second_release import AFTER, BEFORE, FOLDER, RUNS, flat, tensors

from .runs import apply

PARTS = [Part(SGD(0.3), max_rank=1), RMSprop(0.007)]
AVERAGES = {"use_ema": True, "ema_overwrite_frequency": 1, "gradient_accumulation_steps": 3}


def scaled(build):
    return lambda **x: keras.optimizers.LossScaleOptimizer(build(**x), 4.0, 1)


def of_rule(rule, **keras_options):
    return lambda **settings: lion_tf.from_rule(rule.replace(**settings), **keras_options)


def scheduled(**settings):
    falling = keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.5)
    optimizer = of_rule(Partition(PARTS))(**settings)
    return type(optimizer).from_config(optimizer.get_config() | {"learning_rate": falling})


#: By name, what makes the optimizer from further settings, and the dtype of its weights.
MODELS = {
    **{name: (of_rule(rule), dtype) for name, (rule, dtype) in RUNS.items()},
    "partition-set": (of_rule(Partition(PARTS)), "float32"),
    "partition-scaled": (scaled(of_rule(Partition(PARTS))), "float32"),
    "partition-scheduled": (scheduled, "float32"),
    "muon": (
        of_rule(
            Partition(
                [Part(Muon(0.02, precision="float32"), min_rank=2), AdamW()], slot_dtype="int8"
            )
        ),
        "bfloat16",
    ),
    "averages": (of_rule(SGD(0.1, 0.5), **AVERAGES), "bfloat16"),
    **{f"drop-in-{x}": (optimizers.AdamW, x) for x in ("float32", "bfloat16", "float16")},
    "drop-in-int8": (scaled(partial(optimizers.SGD, 0.1, 0.5, slot_dtype="int8")), "float32"),
    "drop-in-carry": (partial(optimizers.Adam, kahan=True), "bfloat16"),
    "drop-in-muon": (optimizers.Muon, "float32"),
    "drop-in-adafactor": (partial(optimizers.Adafactor, 0.1), "bfloat16"),
    "drop-in-nadam": (partial(optimizers.Nadam, 0.1), "float16"),
    "drop-in-averages": (partial(optimizers.SGD, 0.1, **AVERAGES), "bfloat16"),
}
#: The factor that a callback has set.
FACTORS = {"partition-set": 0.3}
#: A pickle and a `.weights.h5` hold what a `.keras` file does, so only these have them.
IN_EVERY_FORMAT = ["partition", "int8", "bfloat16", "drop-in-float16"]
FUNCTIONAL = ["partition", "partition-halved", "int8", "bfloat16"]


def start(name, **settings):
    build, dtype = MODELS[name]
    layer = keras.layers.Dense(16, dtype=dtype, name="layer")
    model = keras.Sequential([keras.Input((16,)), layer], name="model")
    model.set_weights(list(tensors(-1, dtype).values()))
    model.compile(build(**settings), "mse", auto_scale_loss=False)
    return model


def go_on(model, steps):
    variables = model.trainable_variables
    for step in steps:
        apply(model.optimizer, tensors(step, variables[0].dtype).values(), variables)
    return flat({variable.name: variable.numpy() for variable in variables})


def go_on_without_variables(optimizer, state, weights, steps):
    for step in steps:
        state, weights = optimizer.next(state, weights, tensors(step, weights["bias"].dtype.name))
    return optimizer, state, weights


if __name__ == "__main__":
    import tensorflow as tf

    folder, found = FOLDER / "keras", {}
    folder.mkdir(parents=True)
    for name in MODELS:
        model = start(name)
        if name in FACTORS:
            model.optimizer.learning_rate = FACTORS[name]
        go_on(model, BEFORE)
        model.save(folder / f"{name}.keras")
        tf.train.Checkpoint(model).write(folder / name)
        if name in IN_EVERY_FORMAT:
            model.save_weights(folder / f"{name}.weights.h5")
            (folder / f"{name}.pkl").write_bytes(pickle.dumps(model))
        found[name] = go_on(model, AFTER)
    for name in FUNCTIONAL:
        optimizer, weights = lion_tf.functional(RUNS[name][0]), tensors(-1, RUNS[name][1])
        run = go_on_without_variables(optimizer, optimizer.initialize(weights), weights, BEFORE)
        (folder / f"functional-{name}.pkl").write_bytes(pickle.dumps(run))
        state = tf.nest.map_structure(tf.Variable, run[1])
        tf.train.Checkpoint(state=state).write(folder / f"functional-{name}")
        found[f"functional-{name}"] = flat(go_on_without_variables(*run, AFTER)[2])
    np.savez_compressed(folder / "values.npz", **found)
