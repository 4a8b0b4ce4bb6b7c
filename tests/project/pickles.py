"""Runs that are pickled after two steps, and how each goes on.

`python -m tests.project.pickles FOLDER` writes each run's pickle into a new folder, beside the
values that the same code reaches two steps later.
"""

import pickle
import sys
from functools import partial
from pathlib import Path

import jax
import keras
import ml_dtypes
import numpy as np
import optax
import tensorflow as tf
import torch

import lion_core
import lion_jax
import lion_tf
import lion_torch
from lion_core import Clip, NoDecay, Schedule

_DECAY = {"lr": 0.0625, "weight_decay": 0.125}
RULES = {
    "Lion": lion_core.Lion(
        **_DECAY,
        schedule=Schedule("linear", 8, warmup_steps=3, start=0.5),
        no_decay=NoDecay(max_rank=1),
        slot_dtype="bfloat16",
        caution=True,
    ),
    "Lamb": lion_core.Lamb(
        **_DECAY, schedule=Schedule("cosine", 9), no_decay=["bias"], like="timm"
    ),
    "Adam": lion_core.Adam(**_DECAY, amsgrad=True, clip=Clip(value=1.5), like="keras"),
    "AdamW": lion_core.AdamW(
        **_DECAY,
        schedule=Schedule("piecewise", boundaries=(3,), factors=(0.25,)),
        clip=Clip(global_norm=2.0),
        no_decay=NoDecay(["bias"], max_rank=0),
        slot_dtype={"exp_avg": "bfloat16"},
    ),
    "SGD": lion_core.SGD(**_DECAY, momentum=0.75, nesterov=True, clip=Clip(norm=1.0)),
    "RMSprop": lion_core.RMSprop(**_DECAY, momentum=0.5, centered=True, slot_dtype="float16"),
    "Adagrad": lion_core.Adagrad(**_DECAY, lr_decay=0.25, maximize=True, kahan=False),
    "Yogi": lion_core.Yogi(**_DECAY, schedule=Schedule(warmup_steps=6), like="optax"),
}
START = {"kernel": np.float32([[1, -2], [0.5, 3]]), "bias": np.float32([0.25, -1])}
HALF = {name: x.astype(ml_dtypes.bfloat16) for name, x in START.items()}


def gradients(step, like):
    return {name: (x * x - 2 * step).astype(like[name].dtype) for name, x in START.items()}


# Each class makes the objects that are pickled, and steps them. Only public names are used.


class Core:
    def start(self, rule):
        return rule, rule.init(HALF), HALF

    def step(self, run, step):
        rule, state, params = run
        params, state = rule.step(params, gradients(step, HALF), state)
        return (rule, state, params), params


class Torch:
    def start(self, rule):
        params = {name: torch.tensor(x).bfloat16().requires_grad_() for name, x in START.items()}
        return lion_torch.from_rule(rule, params.items(), fused=False), params

    def step(self, run, step):
        optimizer, params = run
        for name, grad in gradients(step, START).items():
            params[name].grad = torch.tensor(grad).bfloat16()
        optimizer.step()
        optimizer.zero_grad()
        return run, {name: param.detach().float().numpy() for name, param in params.items()}


class ScheduledTorch(Torch):
    """Two groups, the default kernel, and a scheduler that wraps the optimizer's `step`."""

    def start(self, rule):
        params = {name: torch.tensor(x).bfloat16().requires_grad_() for name, x in START.items()}
        groups = [{"params": [item], "lr": 0.5**at} for at, item in enumerate(params.items(), 3)]
        optimizer = lion_torch.from_rule(rule, groups)
        return optimizer, params, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def step(self, run, step):
        _, weights = super().step(run[:2], step)
        run[2].step()
        return run, weights


class KerasModel:
    def start(self, rule):
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
        model.set_weights(list(START.values()))
        model.compile(lion_tf.from_rule(rule), "mse")
        return model

    def step(self, run, step):
        return run, _keras_step(run.optimizer, run.trainable_variables, step)


class KerasOptimizer:
    """Without its model. Keras then brings back only the settings, so it takes no step before."""

    def start(self, rule):
        return lion_tf.from_rule(rule), START

    def step(self, run, step):
        optimizer, weights, *variables = run
        if step < 2:
            return run, weights
        variables = variables or [keras.Variable(x, name=name) for name, x in weights.items()]
        return (optimizer, weights, *variables), _keras_step(optimizer, variables, step)


def _keras_step(optimizer, variables, step):
    optimizer.apply([tf.constant(g) for g in gradients(step, START).values()], variables)
    return {name: variable.numpy() for name, variable in zip(START, variables, strict=True)}


class Functional:
    def start(self, rule):
        optimizer, weights = lion_tf.functional(rule), tf.nest.map_structure(tf.constant, START)
        return optimizer, optimizer.initialize(weights), weights

    def step(self, run, step):
        optimizer, state, weights = run
        grads = tf.nest.map_structure(tf.constant, gradients(step, START))
        state, weights = optimizer.next(state, weights, grads)
        return (optimizer, state, weights), weights


class Jax:
    def start(self, rule):
        optimizer, params = lion_jax.from_rule(rule), jax.tree.map(jax.numpy.asarray, START)
        return optimizer, optimizer.init(params), params

    def step(self, run, step):
        optimizer, state, params = run
        updates, state = optimizer.update(gradients(step, START), state, params)
        params = optax.apply_updates(params, updates)
        return (optimizer, state, params), params


class Snapshot(Torch):
    """With its `weights`, which are an object of ours too."""

    def start(self, rule):
        snap = lion_torch.snapshot(*go_on(Torch(), super().start(rule), range(2))[0])
        return snap, snap.weights

    def step(self, run, step):
        if step < 2:
            return run, run[1]
        if step == 2:
            (snap, weights), run = run, super().start(run[0].rule)
            for name, param in run[1].items():
                param.detach().copy_(torch.tensor(np.float32(weights[name])))
            lion_torch.restore(snap, *run)
        return super().step(run, step)


#: By the file's name: the kind of run and its rule. A ".pt" file is written by `torch.save`.
RUNS = {
    **{f"core-{name}.pkl": (Core(), name) for name in RULES},
    **{f"torch-{name}.pkl": (Torch(), name) for name in RULES},
    **{f"keras-{name}.pkl": (KerasOptimizer(), name) for name in RULES},
    "torch-scheduled.pt": (ScheduledTorch(), "Adam"),
    "torch-saved.pt": (Torch(), "Lamb"),
    "keras-model.pkl": (KerasModel(), "AdamW"),
    "functional.pkl": (Functional(), "AdamW"),
    "jax.pkl": (Jax(), "AdamW"),
    "snapshot.pkl": (Snapshot(), "AdamW"),
}


def load(path):
    read = partial(torch.load, weights_only=False) if path.suffix == ".pt" else pickle.load
    with path.open("rb") as file:
        return read(file)


def go_on(kind, run, steps=range(2, 4)):
    """The run after these steps, and its weights in one list."""
    for step in steps:
        run, weights = kind.step(run, step)
    return run, [x for name in START for x in np.float64(weights[name]).ravel().tolist()]


def write(folder):
    folder.mkdir()
    values = {}
    for name, (kind, rule) in RUNS.items():
        run, _ = go_on(kind, kind.start(RULES[rule]), range(2))
        with (folder / name).open("wb") as file:
            (torch.save if name.endswith(".pt") else pickle.dump)(run, file)
        values[name] = go_on(kind, run)[1]
    lines = [f"{name} {' '.join(map(repr, found))}\n" for name, found in values.items()]
    (folder / "values.txt").write_text("".join(lines))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
