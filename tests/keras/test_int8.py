"""8-bit slots on each of Keras's backends, which no loader and no script takes for numbers."""

import operator
from contextlib import nullcontext
from functools import partial

import keras
import numpy as np
import pytest

import lion_tf
from lion_core import SGD
from lion_tf import optimizers

from .runs import assert_all_identical, normal, stepped, values

SHAPE = (31, 27)
IS_TENSORFLOW = keras.backend.backend() == "tensorflow"


def model_with(optimizer):
    layer = keras.layers.Dense(SHAPE[1], use_bias=False, name="layer")
    model = keras.Sequential([keras.Input(SHAPE[:1]), layer], name="model")
    model.set_weights([normal(0, shape=SHAPE)])
    model.compile(optimizer, "mse")
    return model


@pytest.mark.parametrize("build", [optimizers.SGD, partial(lion_tf.SGD, like="keras")])
def test_a_saved_run_goes_on_with_the_references_bytes(build, tmp_path):
    """Keras's SGD keeps its momentum negated, but codes have our sign."""
    model = model_with(build(0.125, 0.9, slot_dtype="int8"))
    stepped(model.optimizer, model.trainable_variables, range(2))
    model.save(tmp_path / "run.keras")
    model = keras.saving.load_model(tmp_path / "run.keras")
    found = stepped(model.optimizer, model.trainable_variables, range(2, 4))
    found += values(model.optimizer._slots_of(model.weights[0]).values())

    rule, weight = SGD(0.125, 0.9, like="keras", slot_dtype="int8"), normal(0, shape=SHAPE)
    state = rule.init(weight)
    for step in range(4):
        weight, state = rule.step(weight, normal([step, 0], shape=SHAPE), state)
    assert_all_identical(found, [weight, *state.slots.values()])


def trained(build, **options):
    model = model_with(build(0.125, 0.9, **options))
    model.optimizer.build(model.trainable_variables)
    stepped(model.optimizer, model.trainable_variables, range(2))
    return model


def by_file(source, target, folder):
    source.save_weights(folder / "run.weights.h5")
    target.load_weights(folder / "run.weights.h5")


def by_arrays(source, target, _):
    target.optimizer.set_weights(values(source.optimizer.variables))


def assert_as_float32(slot, expected):
    np.testing.assert_allclose(slot.numpy(), expected, atol=abs(expected).max() / 10)


@pytest.mark.sampled
@pytest.mark.parametrize("move", [by_file, by_arrays])
@pytest.mark.parametrize("library", [optimizers, keras.optimizers])
def test_a_drop_ins_state_is_converted_in_both_directions(library, move, tmp_path):
    coded, plain = trained(optimizers.SGD, slot_dtype="int8"), trained(library.SGD)
    momentum = plain.optimizer.momentums[0].numpy()
    for source, target in ((coded, plain), (plain, coded)):
        target.optimizer.momentums[0].assign(keras.ops.zeros(SHAPE))
        move(source, target, tmp_path)
        assert_as_float32(target.optimizer.momentums[0], momentum)


def by_variables(source, target):
    target.optimizer.set_weights(source.optimizer.variables)


def by_state_tree(source, target):
    target.set_state_tree({"optimizer_variables": source.get_state_tree()["optimizer_variables"]})


@pytest.mark.parametrize("move", [by_variables, by_state_tree])
def test_stock_converts_or_refuses_the_variables_themselves(move):
    coded, twin = (trained(optimizers.SGD, slot_dtype="int8", name="sgd") for _ in range(2))
    stock = trained(keras.optimizers.SGD, name="sgd")
    momentum = stock.optimizer.momentums[0].numpy()
    twin.optimizer.momentums[0].assign(np.zeros(SHAPE))
    move(coded, twin)
    assert_all_identical(values(twin.optimizer.variables), values(coded.optimizer.variables))
    with nullcontext() if IS_TENSORFLOW else pytest.raises(ValueError, match="shape"):
        move(coded, stock)
    assert_as_float32(stock.optimizer.momentums[0], momentum)


@pytest.mark.parametrize("move", [by_file, by_arrays])
def test_our_own_classes_refuse_another_slot_dtype(move, tmp_path):
    coded, plain = trained(lion_tf.SGD, slot_dtype="int8"), trained(lion_tf.SGD)
    for source, target in ((coded, plain), (plain, coded)):
        with pytest.raises(ValueError, match="other slots, shapes or dtypes"):
            move(source, target, tmp_path)


MASK = normal(5, shape=SHAPE) > 0


@pytest.mark.parametrize("build", [optimizers.SGD, lion_tf.SGD])
def test_a_script_edits_the_numbers(build):
    def edited(**options):
        model = trained(build, **options)
        numbers = (slot := model.optimizer.variables[-1]).numpy() * 0.5 * MASK
        numbers[0] = 0
        slot.assign(numbers)
        return stepped(model.optimizer, model.trainable_variables, [2])[0]

    np.testing.assert_allclose(edited(slot_dtype="int8"), edited(), atol=0.06)


@pytest.mark.parametrize("build", [optimizers.SGD, lion_tf.SGD])
def test_a_script_cannot_compute_with_the_codes(build):
    optimizer = trained(build, slot_dtype="int8").optimizer
    slot = optimizer.variables[-1]
    before, mask = slot.numpy(), keras.ops.array(MASK.reshape(slot.shape))
    zeros = keras.ops.zeros(slot.shape, "int8")
    codes = slot.value.read_value() if IS_TENSORFLOW else slot.value
    for edit in (
        lambda: slot.assign(slot * 0.5),
        lambda: slot.assign((slot.numpy() * 0.5).astype(slot.dtype)),
        lambda: slot.assign_sub(keras.ops.ones(slot.shape)),
        lambda: slot.assign(keras.ops.where(mask, codes, zeros)),
        lambda: optimizer.assign(slot, slot * keras.ops.cast(mask, "float32")),
    ):
        with pytest.raises(TypeError, match="holds int8 codes"):
            edit()
    with pytest.raises((TypeError, RuntimeError)):
        slot.value[0].assign(zeros[0]) if IS_TENSORFLOW else operator.setitem(slot.value, 0, 0)
    assert_all_identical([slot.numpy()], [before])
    slot.assign(keras.ops.zeros_like(slot.value))
    assert not slot.numpy().any()


@pytest.mark.sampled(1)
@pytest.mark.parametrize("build", [optimizers.SGD, lion_tf.SGD])
def test_fit_in_a_loss_scale_optimizer_resumes_exactly(build, tmp_path):
    inner = build(0.125, 0.9, slot_dtype="int8", gradient_accumulation_steps=2)
    model = model_with(keras.optimizers.LossScaleOptimizer(inner, 4.0))
    x, y = normal(1, shape=(4, SHAPE[0])), normal(2, shape=(4, SHAPE[1]))
    model.fit(x, y, 1, epochs=2, shuffle=False, verbose=0)
    model.save(tmp_path / "run.keras")
    both = model, keras.saving.load_model(tmp_path / "run.keras")
    assert_all_identical(*(stepped(x.optimizer, x.trainable_variables, [0, 1]) for x in both))


def test_numbers_that_a_loader_has_cast_are_not_taken_for_codes():
    optimizer = trained(lion_tf.SGD, slot_dtype="int8").optimizer
    with pytest.raises(TypeError, match="its numbers are floats"):
        optimizer.set_weights([v.numpy().astype(v.dtype) for v in optimizer.variables])
