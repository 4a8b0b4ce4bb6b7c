"""What training code does to an optimizer between steps, and the gradients that it builds."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import lion_tf
from lion_core import SGD, Adam, Clip, Schedule
from tests.support.identical import assert_identical

from .runs import MODES, assert_same, normal, reference, run, small_model, stream, traced, train
from .test_saving import state_of

PARAMS = {"w": normal(0)}
OVERSHOOT = -1e-12


def by_assign(optimizer):
    for variable in optimizer.variables:
        variable.assign(tf.zeros_like(variable))


def by_tensorflow_variables(optimizer):
    for variable in optimizer.variables:
        variable.value.assign(tf.zeros_like(variable))


def by_set_weights(optimizer):
    optimizer.set_weights([np.zeros(variable.shape) for variable in optimizer.variables])


@pytest.mark.sampled(1)
@pytest.mark.parametrize("zero", [by_assign, by_tensorflow_variables, by_set_weights])
def test_a_zeroed_optimizer_is_a_fresh_one_and_can_be_saved(zero, tmp_path):
    model, fresh = small_model(lion_tf.Adam(0.125)), small_model(lion_tf.Adam(0.125))
    train(model, 2)
    zero(model.optimizer)
    model.optimizer.learning_rate = 0.125  # As in Keras, it is one of the variables.
    model.set_weights(fresh.get_weights())
    train(model, 1)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    train(loaded, 1)
    train(fresh, 2)
    assert_identical(loaded.get_weights()[0], fresh.get_weights()[0])
    assert state_of(loaded.optimizer) == state_of(fresh.optimizer)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
@pytest.mark.parametrize("lr", [None, 0.25, 0.0])
def test_a_zeroed_functional_state_is_a_fresh_one(lr, mode):
    rule = Adam(0.125, clip=Clip(norm=3), schedule=Schedule(warmup_steps=3, start=0.5))
    optimizer, (first, *gradients) = lion_tf.functional(rule), stream(PARAMS, 3)
    used, _ = optimizer.next(optimizer.initialize(PARAMS), PARAMS, first)
    state, weights = tf.nest.map_structure(tf.zeros_like, used), PARAMS
    if lr is not None:  # Set by the loop after the reset.
        state.hyperparams["lr"] = lr and tf.constant(lr, tf.float64)
    step = traced(optimizer.next, mode)
    for grads in gradients:
        state, weights = step(state, weights, grads)
    assert_same((weights, state.slots), reference(rule, PARAMS, gradients, [lr, lr]))
    assert (int(state.count), int(state.rule_id)) == (2, rule._id)


@pytest.mark.parametrize("mode", MODES)
def test_an_lr_that_was_rounded_below_zero_takes_its_step(mode):
    params, gradients = {"w": np.float32([0, 0])}, [{"w": np.float32([1, -2])}]
    actual, _ = run(SGD(), params, gradients, mode, [OVERSHOOT])
    assert_identical(actual["w"], np.float32([1e-12, -2e-12]))


def test_a_model_whose_lr_ended_below_zero_opens(tmp_path):
    model = small_model(lion_tf.Lion(0.5))
    model.optimizer.learning_rate.assign(OVERSHOOT)
    train(model, 1)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert state_of(loaded.optimizer) == state_of(model.optimizer)
    assert float(loaded.optimizer.learning_rate) == OVERSHOOT


@pytest.mark.filterwarnings("error:the restored run")
@pytest.mark.parametrize("library", [lion_tf, keras.optimizers], ids=["ours", "stock"])
def test_snapshot_restore_and_record_at_the_end_of_such_a_schedule(library, tmp_path):
    schedule = keras.optimizers.schedules.PiecewiseConstantDecay([0], [0.5, OVERSHOOT])
    optimizer, resumed = library.Lion(schedule), library.Lion(schedule)
    variables = [tf.Variable([1.0])]
    with lion_tf.record(optimizer, tmp_path):
        for _ in range(2):
            optimizer.apply([tf.ones(1)], variables)
    assert len(list(tmp_path.glob("*step*"))) == 2
    snap = lion_tf.snapshot(optimizer, variables)
    assert snap.rule.lr == 0
    lion_tf.restore(snap, resumed, variables)
    assert state_of(resumed) == state_of(optimizer)


#: The dense form of each is [1, 0, 3].
SPARSE = {
    "lists": lambda: tf.IndexedSlices([1.0, 3.0], [0, 2], dense_shape=[3]),
    "tuples": lambda: tf.IndexedSlices((1.0, 3.0), (0, 2), dense_shape=(3,)),
    "a tensor and tuples": lambda: tf.IndexedSlices(tf.constant([1.0, 3.0]), (0, 2), (3,)),
    "whole numbers, a repeat and no shape": lambda: tf.IndexedSlices([1, 1, 2], [2, 0, 2]),
    "numpy": lambda: tf.IndexedSlices(np.float32([1, 3]), np.int64([0, 2]), np.int64([3])),
    "a TensorShape": lambda: tf.IndexedSlices([1.0, 3.0], [0, 2], tf.TensorShape([3])),
    "a SparseTensor": lambda: tf.SparseTensor([[2], [0], [2]], [1.0, 1.0, 2.0], (3,)),
}


@pytest.mark.parametrize("form", SPARSE)
@pytest.mark.parametrize(
    ("options", "mode", "expected"),
    [
        ({}, "eager", [0.5, 1, -0.5]),
        ({"clipvalue": 2}, "xla", [0.5, 1, 0]),
        ({"gradient_accumulation_steps": 2, "loss_scale_factor": 2.0}, "graph", [0.75, 1, 0.25]),
    ],
    ids=["plain", "clipped", "accumulated and scaled"],
)
def test_sparse_gradients_as_people_build_them(form, options, mode, expected):
    variable, optimizer = tf.Variable([1.0, 1.0, 1.0]), lion_tf.SGD(0.5, **options)
    step = traced(lambda: optimizer.apply([SPARSE[form]()], [variable]), mode)
    for _ in range(options.get("gradient_accumulation_steps", 1)):
        step()
    assert variable.numpy().tolist() == expected


@pytest.mark.parametrize("form", SPARSE)
def test_the_functional_form_takes_them_too(form):
    actual, _ = run(SGD(0.5), {"w": np.ones(3, "float32")}, [{"w": SPARSE[form]()}], "functional")
    assert actual["w"].tolist() == [0.5, 1, -0.5]


def test_they_pass_through_a_loss_scale_optimizer():
    variable = tf.Variable([1.0, 1.0, 1.0])
    optimizer = keras.optimizers.LossScaleOptimizer(lion_tf.SGD(0.5), initial_scale=2.0)
    optimizer.apply([SPARSE["a tensor and tuples"]()], [variable])
    assert variable.numpy().tolist() == [0.75, 1, 0.25]


def test_python_numbers_in_rows_keep_their_digits_for_float64():
    variable = tf.Variable(np.zeros(2))
    lion_tf.SGD(1.0).apply([tf.IndexedSlices([0.1], [1])], [variable])
    assert variable.numpy().tolist() == [0, -0.1]


def test_a_stock_optimizer_is_recorded_on_rows_without_a_shape(tmp_path):
    variable, optimizer = tf.Variable([1.0, 1.0, 1.0]), keras.optimizers.SGD(0.5)
    with lion_tf.record(optimizer, tmp_path):
        optimizer.apply([tf.IndexedSlices(tf.constant([1.0, 3.0]), [0, 2])], [variable])
    assert variable.numpy().tolist() == [0.5, 1, -0.5]
    assert len(list(tmp_path.glob("*step*"))) == 1


@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
def test_a_variable_that_is_listed_twice_gets_both_updates_as_in_keras(mode):
    def stepped(optimizer):
        variable = tf.Variable([1.0, 1.0])
        traced(lambda: optimizer.apply([tf.ones(2), 2 * tf.ones(2)], [variable] * 2), mode)()
        return variable.numpy().tolist()

    stock = stepped(keras.optimizers.SGD(0.5, 0.5))
    assert stepped(lion_tf.SGD(0.5, 0.5, like="keras")) == stock == [-0.75, -0.75]


def test_record_refuses_a_variable_that_is_listed_twice(tmp_path):
    variable, optimizer = tf.Variable([1.0, 1.0], name="tied"), lion_tf.SGD(0.5)
    with lion_tf.record(optimizer, tmp_path), pytest.raises(ValueError, match="is listed twice"):
        optimizer.apply([tf.ones(2)] * 2, [variable] * 2)
    assert variable.numpy().tolist() == [1, 1]


@pytest.mark.parametrize("library", [lion_tf, keras.optimizers], ids=["ours", "stock"])
def test_a_snapshot_keeps_an_lr_that_is_far_below_zero(library):
    optimizer = library.SGD()
    optimizer.learning_rate = -0.1
    lr = lion_tf.snapshot(optimizer, [tf.Variable([1.0])]).rule.lr
    assert np.float32(lr) == np.float32(-0.1)
