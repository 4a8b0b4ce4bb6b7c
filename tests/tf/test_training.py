"""`fit`, and what Keras puts around an optimizer's step."""

import runpy
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import lion_tf
from lion_core import Lamb, Lion, Schedule
from tests.support.identical import assert_identical

from .runs import (
    SHAPE,
    assert_same,
    drive,
    held,
    normal,
    reference,
    small_model,
    stream,
    train,
    variables_for,
)

LION = Lion(lr=0.01, weight_decay=0.1)
PARAMS = {"w": normal(0)}


class Probe(keras.layers.Layer):
    """A layer whose gradient is its one input, so that `fit` can be held to the reference."""

    def build(self, _):
        self.w = self.add_weight(SHAPE, keras.initializers.Constant(PARAMS["w"]), name="w")

    def call(self, x):
        return keras.ops.sum(x * self.w, axis=(1, 2))


def fit(optimizer, gradients, prepare=lambda model: None, **options):
    probe = Probe()
    model = keras.Sequential([keras.Input(SHAPE), probe])
    model.compile(optimizer, lambda _, output: output, **options)
    prepare(model)
    x = np.stack([grads["w"] for grads in gradients])
    model.fit(x, np.zeros(len(x)), batch_size=1, shuffle=False, verbose=0)
    return held(optimizer, {"w": probe.w})


@pytest.mark.parametrize(
    "options", [{}, {"jit_compile": True, "steps_per_execution": 2}, {"run_eagerly": True}], ids=str
)
def test_fit(options):
    gradients = stream(PARAMS, 4)
    actual = fit(lion_tf.from_rule(LION), gradients, **options)
    assert_same(actual, reference(LION, PARAMS, gradients))


def test_a_keras_schedule_is_multiplied_by_ours():
    theirs = keras.optimizers.schedules.PiecewiseConstantDecay([1], [0.5, 0.125])
    ours, gradients = Schedule(warmup_steps=3, start=0.1), stream(PARAMS, 4)
    actual = fit(lion_tf.Lion(theirs, schedule=ours), gradients)
    expected = reference(Lion(schedule=ours), PARAMS, gradients, [0.5, 0.5, 0.125, 0.125])
    assert_same(actual, expected)


def test_reduce_lr_on_plateau_reaches_the_compiled_step():
    model = small_model(lion_tf.Lion(0.25))
    start = model.get_weights()[1]
    halve = keras.callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=1, min_delta=1e9)
    trail = []
    watch = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: trail.append(model.get_weights()[1])
    )
    train(model, 4, callbacks=[halve, watch])
    sizes = abs(np.diff([start, *trail], axis=0)).max(axis=1)
    np.testing.assert_allclose(sizes, [0.25, 0.25, 0.125, 0.0625], rtol=1e-5)


@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
def test_accumulation_counts_updates(mode):
    rule, micro = Lion(schedule=Schedule(warmup_steps=3, start=0.1)), stream(PARAMS, 6)
    means = [{"w": (a["w"] + b["w"]) / 2} for a, b in zip(micro[::2], micro[1::2], strict=True)]
    optimizer = lion_tf.from_rule(rule, gradient_accumulation_steps=2)
    actual = drive(optimizer, variables_for(PARAMS), micro, mode)
    assert_same(actual, reference(rule, PARAMS, means))


def test_loss_scale_optimizer_unscales_and_skips_overflows():
    inner, variables = lion_tf.from_rule(LION), variables_for(PARAMS)
    optimizer = keras.optimizers.LossScaleOptimizer(inner, initial_scale=8.0)
    step = tf.function(lambda grad: optimizer.apply([grad], [variables["w"]]), autograph=False)
    first, second = gradients = stream(PARAMS, 2)
    for grad in (first["w"] * 8, first["w"] * np.inf, second["w"] * 4):
        step(tf.constant(grad))
    assert_same(held(inner, variables), reference(LION, PARAMS, gradients))
    assert int(inner.iterations) == 2


def test_fixed_loss_scale_with_sparse_gradients():
    gradients = stream(PARAMS, 2)
    scaled = [{"w": tf.IndexedSlices(tf.constant(g["w"] * 8), tf.range(5))} for g in gradients]
    actual = drive(lion_tf.from_rule(LION, loss_scale_factor=8.0), variables_for(PARAMS), scaled)
    assert_same(actual, reference(LION, PARAMS, gradients))


@pytest.mark.sampled(1)
@pytest.mark.parametrize("policy", ["mixed_float16", "bfloat16"])
def test_16_bit_policies_train(policy):
    model = small_model(lion_tf.Lion(0.05, weight_decay=0.1), policy)
    losses = train(model, 30).history["loss"]
    wrapped = isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
    assert wrapped == (policy == "mixed_float16")
    assert losses[-1] < losses[0] / 3


def test_ema_replaces_the_weights_at_the_end_of_fit():
    gradients = stream(PARAMS, 2)
    first, second = (reference(LION, PARAMS, gradients[:n])[0]["w"] for n in (1, 2))
    params, _ = fit(lion_tf.from_rule(LION, use_ema=True, ema_momentum=0.5), gradients)
    assert_identical(params["w"], (first + second) / 2)


def test_constraint_follows_the_step():
    variables, gradients = variables_for(PARAMS), stream(PARAMS, 1)
    variables["w"].constraint = keras.constraints.NonNeg()
    params, _ = drive(lion_tf.from_rule(LION), variables, gradients, "graph")
    assert_identical(params["w"], np.maximum(reference(LION, PARAMS, gradients)[0]["w"], 0))


def test_raw_variables_with_a_gradient_tape():
    variable, optimizer = tf.Variable(PARAMS["w"]), lion_tf.from_rule(LION)

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.gather(variable, [0, 2, 0]) ** 2)
        grad = tape.gradient(loss, variable)
        optimizer.apply_gradients([(grad, variable)])
        return tf.convert_to_tensor(grad)

    gradients = [{"w": step().numpy()} for _ in range(3)]
    assert_same(held(optimizer, {"w": variable}), reference(LION, PARAMS, gradients))


def test_a_variable_that_its_gradient_overwrites_has_no_slots():
    variables = variables_for({"w": normal(0), "scale": normal(1)})
    variables["scale"].overwrite_with_gradient = True
    params, slots = drive(lion_tf.from_rule(LION), variables, [dict.fromkeys(variables, normal(2))])
    assert_identical(params["scale"], normal(2))
    assert list(slots["exp_avg"]) == ["w"]


def test_exclude_from_weight_decay_keeps_the_trust_ratio():
    params = {name: normal(0) for name in ("kernel", "bias", "listed")}
    rule, variables = Lamb(lr=0.1, weight_decay=0.1), variables_for(params)
    optimizer = lion_tf.from_rule(rule)
    optimizer.exclude_from_weight_decay([variables["listed"]], ["bias"])
    gradients = stream(params, 2)
    actual, _ = drive(optimizer, variables, gradients)
    decayed, undecayed = (reference(r, params, gradients)[0] for r in (rule, Lamb(lr=0.1)))
    for name, expected in {"kernel": decayed, "bias": undecayed, "listed": undecayed}.items():
        assert_identical(actual[name], expected[name], name)


def test_the_digits_example(capsys, monkeypatch):
    examples = Path(__file__).parents[2] / "examples"
    monkeypatch.syspath_prepend(examples)
    runpy.run_path(str(examples / "digits_keras.py"), run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1].rstrip("%")) >= 95
