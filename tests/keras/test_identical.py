"""The values of the NumPy reference, from `fit`. `lion-suite check` runs the vectors."""

from functools import partial

import keras
import numpy as np
import pytest

import lion_tf
from lion_core import AdamW, Clip, Lamb, Schedule, Snapshot
from lion_tf import optimizers
from tests.support.own_rules import OWN_RULES
from tests.support.rules import BUILT_IN

from .runs import assert_all_identical, fitted, model_with, normal, stepped, values, variable

RECIPE = {"schedule": Schedule("cosine", 9, warmup_steps=2, start=0.1), "weight_decay": 0.1}


def reference(rule, gradients):
    """It has a matrix's outputs first, and Keras last."""
    turned = np.transpose if rule._name == "Muon" else np.asarray
    weight = turned(normal(0))
    state = rule.init(weight)
    for grad in gradients:
        weight, state = rule.step(weight, turned(grad), state)
    return [turned(rule.eval_params(state, weight))]


def gradients(steps):
    return [normal([step, 0]) for step in range(steps)]


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "rule", [*(kind(0.01) for kind in BUILT_IN.values()), *OWN_RULES], ids=lambda x: x._name
)
def test_each_rule_in_fit(rule):
    found = fitted(model_with(lion_tf.from_rule(rule)), range(4))
    assert_all_identical(found, reference(rule, gradients(4)))


@pytest.mark.parametrize(
    "options",
    [
        {"steps_per_execution": 2},
        pytest.param({"run_eagerly": True}, marks=pytest.mark.slow),
        pytest.param({"jit_compile": False}, marks=pytest.mark.slow),
        pytest.param({"jit_compile": True}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_whole_recipe_in_fit_goes_on_after_saving(options, tmp_path):
    model = model_with(optimizers.AdamW(0.125, global_clipnorm=1.0, **RECIPE), **options)
    fitted(model, range(2))
    model.save(tmp_path / "run.keras")
    found = fitted(keras.saving.load_model(tmp_path / "run.keras"), range(2, 4))
    rule = AdamW(0.125, like="keras", clip=Clip(global_norm=1.0), **RECIPE)
    assert_all_identical(found, reference(rule, gradients(4)))


@pytest.mark.sampled(1)
@pytest.mark.parametrize("build", [optimizers.Lamb, partial(lion_tf.Lamb, like="keras")])
def test_accumulation_and_the_moving_average_in_fit(build):
    model = model_with(build(0.125, gradient_accumulation_steps=3, use_ema=True, ema_momentum=0.9))
    stream, momentum, means, average = gradients(7), np.float32(0.9), [], normal(0)
    for step in range(7):
        if step % 3 == 2:
            means.append((stream[step - 2] + stream[step - 1] + stream[step]) / np.float32(3))
        (weight,) = reference(Lamb(0.125, like="keras"), means)
        kept = momentum * (step >= 3)  # The first update starts the average.
        average = kept * average + (1 - kept) * weight
    assert_all_identical(fitted(model, range(7)), [average])


@pytest.mark.parametrize("build", [optimizers.SGD, partial(lion_tf.SGD, like="keras")])
def test_callbacks_set_the_lr_and_a_snapshot_takes_the_run_elsewhere(build, tmp_path):
    model, x = model_with(build(1.0, 0.5)), normal([0, 0])[None]
    quarter = keras.callbacks.LearningRateScheduler(lambda epoch, lr: 0.25)
    model.fit(x, x, verbose=0, callbacks=[quarter])
    lion_tf.snapshot(model.optimizer, model).save(tmp_path / "run.safetensors")
    other = model_with(build(0.25, 0.5))
    lion_tf.restore(
        Snapshot.load(tmp_path / "run.safetensors"), other.optimizer, other, weights=True
    )
    expected = stepped(build(0.25, 0.5), [variable()], range(2))
    assert_all_identical(stepped(other.optimizer, other.trainable_variables, [1]), expected)


@pytest.mark.parametrize("library", [optimizers, lion_tf])
def test_a_bad_gradient_is_named_before_anything_changes(library):
    optimizer, variables = library.SGD(0.1, 0.5), [variable(), variable(1, name="bias")]
    before = stepped(optimizer, variables, [0]) + values(optimizer.variables)
    with pytest.raises(ValueError, match="'bias'"):
        optimizer.apply([keras.ops.ones((5, 7)), keras.ops.ones(7)], variables)
    assert_all_identical(values(variables + optimizer.variables), before)
