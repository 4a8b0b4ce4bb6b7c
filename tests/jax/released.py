"""Writes `tests/fixtures/v2/jax`: states saved by orbax, `flax.serialization` and pickle."""

import pickle
import shutil
import tempfile
from functools import partial
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
from flax import serialization

import lion_jax
from lion_jax import optax
from tests.support.second_release import AFTER, BEFORE, FOLDER, RUNS, flat, tensors

from .helpers import train

HERE = FOLDER / "jax"


def own(rule, **changes):
    return lion_jax.from_rule(rule.replace(**changes))


#: By name, what makes the transformation from our settings, and the dtype of its weights.
CALLS = {name: (partial(own, rule), dtype) for name, (rule, dtype) in RUNS.items()} | {
    "optax-adamw": (partial(optax.adamw, 0.01), "float32"),
    "optax-adamw-bfloat16": (partial(optax.adamw, 0.01), "bfloat16"),
    "optax-adamw-float16": (partial(optax.adamw, 0.01), "float16"),
    "optax-adamw-int8": (partial(optax.adamw, 0.01, slot_dtype="int8"), "float32"),
    "optax-adamw-carry": (partial(optax.adamw, 0.001, kahan=True), "bfloat16"),
    "optax-sgd-bfloat16": (partial(optax.sgd, 0.01), "bfloat16"),
    "optax-momentum-bfloat16": (partial(optax.sgd, 0.01, 0.9), "bfloat16"),
    "optax-momentum-int8": (partial(optax.sgd, 0.01, 0.9, slot_dtype="int8"), "float32"),
    "optax-adafactor-bfloat16": (partial(optax.adafactor, 0.01, 16), "bfloat16"),
    "optax-muon-bfloat16": (partial(optax.contrib.muon, 0.01), "bfloat16"),
}


def go_on(optimizer, params, state, steps):
    stream = [tensors(step, params["bias"].dtype.name) for step in steps]
    return train(optimizer, params, stream, jax.jit, state)


if __name__ == "__main__":
    HERE.mkdir(parents=True)
    found = {}
    with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
        for name, (call, dtype) in CALLS.items():
            run = go_on(call(), tensors(-1, dtype), None, BEFORE)
            (HERE / f"{name}.pkl").write_bytes(pickle.dumps(jax.device_get(run)))
            (HERE / f"{name}.msgpack").write_bytes(serialization.to_bytes(run))
            checkpointer.save(Path(folder, name), run)
            found[name] = flat(go_on(call(), *run, AFTER)[0])
        checkpointer.wait_until_finished()
        for marker in Path(folder).glob("*/commit_success.txt"):
            marker.write_text("")  # It names the temporary folder.
        shutil.make_archive(str(HERE / "orbax"), "xztar", folder, owner="root", group="root")
    np.savez_compressed(HERE / "values.npz", **found)
