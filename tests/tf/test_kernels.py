"""The fused kernels in TensorFlow's graphs, and graphs that leave the process that has them."""

import re

import numpy as np
import pytest
import tensorflow as tf

import lion_tf
from lion_core import Adafactor, Adam, Lamb
from lion_engines.tensorflow import custom_calls

from .runs import assert_follows, assert_same, drive, normal, reference, stream, variables_for

PARAMS = {"kernel": normal(0), "other": normal(1, shape=(5, 2)), "bias": normal(2, shape=(7,))}
GRADS = stream(PARAMS, 1)[0]


def compiled(step, *arguments):
    function = tf.function(step, jit_compile=True, autograph=False)
    return function.experimental_get_compiler_ir(*arguments)(stage="optimized_hlo")


def trainer(rule):
    module = tf.Module()
    module.weights = {name: tf.Variable(x, name=name) for name, x in PARAMS.items()}
    module.optimizer, variables = lion_tf.from_rule(rule), list(module.weights.values())
    module.optimizer.build(variables)

    @tf.function(input_signature=[], autograph=False)
    def step():
        module.optimizer.apply([tf.constant(GRADS[name]) for name in PARAMS], variables)
        return dict(module.weights)

    module.step = step
    return module


@pytest.mark.parametrize(
    "optimizer",
    [lambda: lion_tf.optimizers.SGD(momentum=0.9), lambda: lion_tf.from_rule(Lamb())],
    ids=["SGD", "Lamb"],
)
def test_all_tensors_share_one_call_that_overwrites_them(optimizer):
    optimizer, variables = optimizer(), list(variables_for(PARAMS).values())
    optimizer.build(variables)
    hlo = compiled(lambda grads: optimizer.apply(grads), list(map(tf.constant, PARAMS.values())))
    assert hlo.count(" custom-call(") == 2  # One is for the step's scalars.
    assert not re.search(r"f32\[\d+,\d+\]\S* (copy|fusion)\(", hlo)


@pytest.mark.parametrize("rule", [Adam(0.1), pytest.param(Adafactor(0.1), marks=pytest.mark.slow)])
def test_a_saved_graph_takes_the_same_steps_without_them(rule, tmp_path):
    module = trainer(rule)
    module.step()
    tf.saved_model.save(module, tmp_path, {"step": module.step.get_concrete_function()})
    loaded = tf.saved_model.load(tmp_path)
    assert "custom-call(" in compiled(module.step)
    for step in (loaded.step, loaded.signatures["step"]):
        assert "custom-call(" not in compiled(step)
    for count, step in [(2, module.step), (2, loaded.step), (3, loaded.signatures["step"])]:
        found = {name: x.numpy() for name, x in step().items()}
        assert_same((found, {}), (reference(rule, PARAMS, [GRADS] * count)[0], {}))


def test_without_them_the_values_are_the_same(monkeypatch):
    monkeypatch.setattr(custom_calls, "_is_usable", lambda: False)
    assert_follows(Adam(0.1), PARAMS, stream(PARAMS, 2), "graph")
    assert "custom-call(" not in compiled(trainer(Adam(0.1)).step)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_function_with_a_step_runs_in_a_branch_of_a_loop(jit_compile):
    module = trainer(Adam(0.1))

    def turn(at):
        tf.cond(at > 0, lambda: module.step()["bias"], lambda: tf.zeros(7))
        return [at + 1]

    loop = tf.function(
        lambda n: tf.while_loop(lambda at: at < n, turn, [0]), jit_compile=jit_compile
    )
    loop(tf.constant(3))
    found = {name: x.numpy() for name, x in module.weights.items()}
    assert_same((found, {}), (reference(Adam(0.1), PARAMS, [GRADS] * 2)[0], {}))
    if jit_compile:
        assert "custom-call(" in loop.experimental_get_compiler_ir(tf.constant(3))("optimized_hlo")


def test_a_value_that_was_read_before_a_step_stays():
    variables = variables_for(PARAMS)
    before = {name: x.value.read_value() for name, x in variables.items()}
    rule = Adam(0.1)
    assert_same(
        drive(lion_tf.from_rule(rule), variables, [before]), reference(rule, PARAMS, [PARAMS])
    )
    assert all(np.array_equal(before[name], PARAMS[name]) for name in PARAMS)
