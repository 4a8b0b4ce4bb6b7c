"""Optimizer state that version 0.1 saved opens whole, and its run goes on exactly.

Each fixture holds `RULE` after two steps. Never write one again.
"""

from pathlib import Path

import jax
import keras
import ml_dtypes
import numpy as np
import optax
import orbax.checkpoint
import tensorflow as tf
import torch

import lion_core
import lion_jax
import lion_tf
import lion_torch
from tests.support.identical import assert_identical
from tests.torch.support import to_numpy, to_torch

FIXTURES = Path(__file__).parents[1] / "fixtures"
RULE = lion_core.Lamb(
    lr=0.01,
    weight_decay=0.1,
    schedule=lion_core.Schedule("cosine", 9),
    clip=lion_core.Clip(global_norm=1.0),
    no_decay=["bias"],
)
START = {
    "kernel": np.array([[1, -2], [0.5, 3]], ml_dtypes.bfloat16),
    "bias": np.array([0.25, -1], ml_dtypes.bfloat16),
}


def gradients(step):
    return {name: (x * x - step).astype(x.dtype) for name, x in START.items()}


def reference(steps):
    params, state = START, RULE.init(START)
    for step in range(steps):
        params, state = RULE.step(params, gradients(step), state)
    return params, state


def assert_after_three_steps(params, slot_of):
    expected, state = reference(3)
    for name in START:
        assert_identical(params[name], expected[name])
        for slot, nest in state.slots.items():
            assert_identical(slot_of(slot, name), nest[name])


def test_rule_json():
    assert lion_core.Rule.from_json((FIXTURES / "rule-v1.json").read_text()) == RULE


def test_torch_state_dict():
    params = {name: to_torch(x).requires_grad_() for name, x in reference(2)[0].items()}
    optimizer = lion_torch.Lamb(params.items(), foreach=False)
    optimizer.load_state_dict(torch.load(FIXTURES / "torch-state-v1.pt", weights_only=True))
    for name, grad in gradients(2).items():
        params[name].grad = to_torch(grad)
    optimizer.step()
    assert_after_three_steps(
        {name: to_numpy(param) for name, param in params.items()},
        lambda slot, name: to_numpy(optimizer.state[params[name]][slot]),
    )


def keras_model():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, dtype="bfloat16")])
    model.compile(lion_tf.from_rule(RULE), "mse")
    model.optimizer.build(model.trainable_variables)
    return model


def assert_keras_goes_on(model):
    variables = dict(zip(START, model.trainable_variables, strict=True))
    model.optimizer.apply([tf.constant(g) for g in gradients(2).values()], variables.values())
    assert_after_three_steps(
        {name: variable.numpy() for name, variable in variables.items()},
        lambda slot, name: model.optimizer._slots_of(variables[name])[slot].numpy(),
    )


def test_keras_file():
    assert_keras_goes_on(keras.saving.load_model(FIXTURES / "model-v1.keras"))


def test_tensorflow_checkpoint():
    model = keras_model()
    tf.train.Checkpoint(model).read(str(FIXTURES / "tensorflow-v1" / "state")).assert_consumed()
    assert_keras_goes_on(model)


def test_orbax_checkpoint():
    optimizer = lion_jax.from_rule(RULE)
    params = jax.tree.map(jax.numpy.asarray, reference(2)[0])
    checkpointer = orbax.checkpoint.StandardCheckpointer()
    state = checkpointer.restore(FIXTURES / "orbax-v1", optimizer.init(params))
    updates, state = optimizer.update(gradients(2), state, params)
    params = optax.apply_updates(params, updates)
    assert_after_three_steps(params, lambda slot, name: state.slots[slot][name])


def test_a_stock_state_dict_and_its_snapshot_give_the_schedule_one_count():
    params = {name: torch.ones(2, requires_grad=True) for name in ("early", "late")}
    groups = [{"params": [param]} for param in params.values()]
    stock = torch.optim.Adam([dict(group) for group in groups])
    for param in [params["early"], params["early"], params["late"]]:
        param.grad = torch.ones(2)
        stock.step()
    ours = lion_torch.Adam(groups)
    ours.load_state_dict(stock.state_dict())
    assert [group["updates"] for group in ours.param_groups] == [3, 3]
    assert lion_torch.snapshot(stock, params).count == 3
