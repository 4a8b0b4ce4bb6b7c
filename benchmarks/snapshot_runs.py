"""A run with filled slots in each framework, for a snapshot and for safetensors alone."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import lion_core

RULE = lion_core.AdamW()
Arrays = dict[str, np.ndarray]


class Run(NamedTuple):
    snapshot: Callable[..., lion_core.Snapshot]
    restore: Callable[..., object]
    arrays: Callable[[], Arrays]
    assign: Callable[[Arrays], object]
    #: Drops the state that a fresh optimizer lacks.
    clear: Callable[[], object] = list


def in_torch(weights: Arrays) -> Run:
    import torch

    import lion_torch

    params = {name: torch.from_numpy(x) for name, x in weights.items()}
    optimizer = torch.optim.AdamW(params.values())
    for param in params.values():
        optimizer.state[param] = {"step": torch.tensor(1.0)} | dict.fromkeys(RULE.slots, param**2)

    def tensors() -> dict[str, Any]:
        slots = {s + n: optimizer.state[x][s] for n, x in params.items() for s in RULE.slots}
        return params | slots

    return Run(
        partial(lion_torch.snapshot, optimizer, params),
        partial(lion_torch.restore, optimizer=optimizer, model=params),
        lambda: {name: x.numpy() for name, x in tensors().items()},
        lambda new: [x.copy_(torch.from_numpy(new[name])) for name, x in tensors().items()],
        optimizer.state.clear,
    )


def in_jax(weights: Arrays) -> Run:
    import jax

    import lion_jax

    params = jax.tree.map(jax.numpy.array, weights)
    slots = {slot: jax.tree.map(jax.numpy.square, params) for slot in RULE.slots}
    state = jax.block_until_ready(lion_jax.from_rule(RULE).init(params)._replace(slots=slots))
    return Run(
        partial(lion_jax.snapshot, state, params, RULE),
        lambda snap, **more: jax.block_until_ready(
            lion_jax.restore(snap, state, params, RULE, **more)
        ),
        lambda: {str(at): np.asarray(x) for at, x in enumerate(jax.tree.leaves((params, slots)))},
        lambda new: jax.block_until_ready(jax.tree.map(jax.numpy.asarray, new)),
    )


def in_keras(weights: Arrays) -> Run:
    import keras

    import lion_tf

    model = [keras.Variable(x, name=name) for name, x in weights.items()]
    optimizer = lion_tf.from_rule(RULE)
    optimizer.build(model)
    variables = [*model, *(x for x in optimizer.variables if x.shape and x.dtype == "float32")]
    for slot in variables[len(model) :]:
        slot.assign(keras.ops.ones(slot.shape))
    return Run(
        partial(lion_tf.snapshot, optimizer, model),
        partial(lion_tf.restore, optimizer=optimizer, model=model),
        lambda: {str(at): x.numpy() for at, x in enumerate(variables)},
        lambda new: [x.assign(new[str(at)]) for at, x in enumerate(variables)],
    )


RUNS = {"torch": in_torch, "jax": in_jax, "keras": in_keras}
