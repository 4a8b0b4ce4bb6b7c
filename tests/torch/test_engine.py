"""The engine's entry for callers that keep the slots and the count, as Keras does."""

import numpy as np
import pytest
import torch

import lion_core
from lion_core._frontend import resolve
from lion_engines.torch import Stepper


@pytest.mark.parametrize(
    "rule",
    [
        lion_core.AdamW(0.1, no_decay=["b"], clip=lion_core.Clip(global_norm=1.0)),
        lion_core.Lion(0.1, slot_dtype="int8"),
        lion_core.Partition([lion_core.Part(lion_core.SGD(0.1), "b"), lion_core.Adam(0.2)]),
    ],
)
def test_it_takes_the_references_steps_with_a_live_lr_and_count(rule):
    random = np.random.default_rng(0)
    params = {"w": random.normal(size=(8, 40)).astype("float32"), "b": np.ones(5, "float32")}
    state = rule.init(params)
    weights = [torch.tensor(x) for x in params.values()]
    slots = [
        {name: torch.tensor(x[key]) for name, x in state.slots.items() if x[key] is not None}
        for key in params
    ]
    rules, stepper = resolve(rule, list(params), [x.shape for x in params.values()]), Stepper()
    for count, lr in enumerate([0.5, 0.25, 0.125]):
        grads = {key: random.normal(size=x.shape).astype("float32") for key, x in params.items()}
        params, state = rule.step(params, grads, state, lr)
        hypers = rule._hypers | {"lr": torch.tensor(lr)}
        given = list(map(torch.tensor, grads.values()))
        stepper.step(rules, weights, given, slots, hypers, torch.tensor(count))
    for weight, expected in zip(weights, params.values(), strict=True):
        np.testing.assert_array_equal(weight, expected)
