"""Exact resume, and the refusal of state that does not fit."""

import json
import re
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import lion_tf
from tests.support.own_rules import NovoGrad

from . import resume
from .runs import normal, small_model, train


def test_resume_in_a_new_process(tmp_path):
    model = resume.new_model()
    model.optimizer.learning_rate = 0.01
    train(model, resume.STEPS)  # This stops in the middle of an accumulation.
    model.save(tmp_path / "model.keras")
    tf.train.Checkpoint(model).write(tmp_path / "checkpoint")
    train(model, resume.STEPS)
    own = built(lion_tf.from_rule(NovoGrad(betas=(0.5, 0.75))), 1)
    own.save(tmp_path / "own.keras")
    train(own, resume.STEPS)

    command = [sys.executable, "-m", resume.__name__, tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    results = json.loads((tmp_path / "results.json").read_text())
    assert re.search(r"'tests.NovoGrad'.* its class is not loaded", results.pop("too early"))
    assert results.pop("own") == resume.everything(own)
    assert results == dict.fromkeys(["keras", "checkpoint"], resume.everything(model))


def built(optimizer, seed, dtype=None):
    """A model whose optimizer has seeded state, as if it had trained."""
    model = small_model(optimizer, dtype)
    model.optimizer.build(model.trainable_variables)
    for variable in optimizer.variables:
        if variable.name != "stamp":
            variable.assign(tf.cast(seed + abs(normal(seed, shape=variable.shape)), variable.dtype))
    return model


def state_of(optimizer):
    return [np.asarray(variable.numpy()).tolist() for variable in optimizer.variables]


def by_checkpoint(source, target, folder):
    tf.train.Checkpoint(target).read(tf.train.Checkpoint(source).write(folder / "state"))


def by_weights_file(source, target, folder):
    source.save_weights(folder / "state.weights.h5")
    target.load_weights(folder / "state.weights.h5")


def by_set_weights(source, target, _):
    target.optimizer.set_weights([variable.numpy() for variable in source.optimizer.variables])


MOVES = [by_checkpoint, by_weights_file, by_set_weights]

# The optimizer that saves, the one that loads, and the error.
MISFITS = {
    "rule": (lion_tf.Yogi, lion_tf.Adam, "belongs to Yogi, not to Adam"),
    "stock": (keras.optimizers.Adam, lion_tf.Adam, "not saved by a built lion_tf optimizer"),
    "other slots": (
        lambda: lion_tf.RMSprop(centered=True),
        lambda: lion_tf.RMSprop(momentum=0.9),
        "the state has (other slots|grad_avg)",
    ),
    "dtype": (lambda: lion_tf.Lion(slot_dtype="float16"), lion_tf.Lion, "dtypes|exp_avg float16"),
}


@pytest.mark.parametrize("move", MOVES)
def test_state_that_fits_is_loaded(move, tmp_path):
    source, target = built(lion_tf.Adam(), 1), built(lion_tf.Adam(), 2)
    move(source, target, tmp_path)
    assert state_of(target.optimizer) == state_of(source.optimizer)


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("misfit", MISFITS)
def test_state_that_does_not_fit_changes_nothing(misfit, move, tmp_path):
    saver, loader, message = MISFITS[misfit]
    source, target = built(saver(), 1), built(loader(), 2)
    before = state_of(target.optimizer)
    with pytest.raises(ValueError, match=message):
        move(source, target, tmp_path)
    assert state_of(target.optimizer) == before


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize(
    ("amsgrad", "size", "message"),
    [
        (False, 3, r"\(3,\) where '.*bias'|bias_exp_avg' has shape \(3,\)"),
        (True, 7, "has max_exp_avg_sq|has 9 variables"),
    ],
    ids=["another shape", "more slots"],
)
def test_a_file_with_other_shapes_is_skipped_and_set_weights_refuses_them(
    amsgrad, size, message, move, tmp_path
):
    source, target = small_model(lion_tf.Adam(amsgrad=amsgrad)), built(lion_tf.Adam(), 2)
    source.optimizer.build([source.layers[0].kernel, tf.Variable(tf.ones(size))])
    before = state_of(target.optimizer)
    skipped = pytest.warns(UserWarning, match=message)
    with pytest.raises(ValueError, match=message) if move is by_set_weights else skipped:
        move(source, target, tmp_path)
    assert state_of(target.optimizer) == before


@pytest.mark.parametrize("move", [by_checkpoint, by_weights_file])
def test_loading_through_a_loss_scale_optimizer(move, tmp_path):
    makers = enumerate([lion_tf.Yogi, lion_tf.Adam, lion_tf.Adam], 1)
    other, source, target = (built(make(), seed, "mixed_float16") for seed, make in makers)
    inner = target.optimizer.inner_optimizer
    before = state_of(inner)
    with pytest.raises(ValueError, match="belongs to Yogi"):
        move(other, target, tmp_path)
    assert state_of(inner) == before
    move(source, target, tmp_path)
    assert state_of(target.optimizer) == state_of(source.optimizer)


def test_a_checkpoint_that_waits_for_the_build_is_checked_then(tmp_path):
    target = small_model(lion_tf.Lion(slot_dtype="float16"))
    by_checkpoint(built(lion_tf.Lion(), 1), target, tmp_path)
    with pytest.raises(ValueError, match=r"kernel' needs exp_avg float16\(5, 7\)"):
        target.optimizer.build(target.trainable_variables)
    assert not target.optimizer.built


def test_pretrained_weights_load_into_a_freshly_compiled_model(tmp_path):
    source, target = built(keras.optimizers.SGD(), 1), small_model(lion_tf.Lion(0.5))
    source.layers[0].bias.assign(tf.ones(7))
    with pytest.warns(UserWarning, match="not built yet"):
        by_weights_file(source, target, tmp_path)
    assert target.get_weights()[1].tolist() == [1] * 7
    assert state_of(target.optimizer) == [0, 0.5]


@pytest.mark.filterwarnings("ignore:Skipping the state")
@pytest.mark.parametrize("is_built", [False, True])
@pytest.mark.parametrize("by", ["var_list", "var_names", "no_decay"])
def test_exclusions_survive_a_keras_file(by, is_built, tmp_path):
    no_decay = ["dense/bias"] if by == "no_decay" else None
    model = small_model(lion_tf.Lion(0.5, weight_decay=1, no_decay=no_decay))
    if by != "no_decay":
        chosen = [model.layers[0].bias] if by == "var_list" else ["bias"]
        model.optimizer.exclude_from_weight_decay(**{by: chosen})
    if is_built:
        model.optimizer.build(model.trainable_variables)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    loaded.optimizer.apply([tf.zeros_like(variable) for variable in loaded.trainable_variables])
    kernel, bias = model.get_weights()
    assert [x.tolist() for x in loaded.get_weights()] == [(kernel / 2).tolist(), bias.tolist()]


@pytest.mark.parametrize("is_built", [False, True])
def test_saved_exclusions_report_other_variables(is_built):
    optimizer, variables = lion_tf.Lion(), [tf.Variable(1.0, name=name) for name in "abc"]
    optimizer.exclude_from_weight_decay(variables[:1])
    if is_built:
        optimizer.build(variables)
    with pytest.warns(UserWarning, match="var_list now holds none"):
        lion_tf.Lion.from_config(optimizer.get_config()).build(variables[1:])


@pytest.mark.parametrize("is_async", [False, True])
def test_a_checkpoint_has_wider_state_whole_for_us_and_in_16_bits_for_stock(is_async, tmp_path):
    makers = [lion_tf.optimizers.Adam, lion_tf.optimizers.Adam, keras.optimizers.Adam]
    source, ours, stock = (built(make(), seed, "float16") for seed, make in enumerate(makers))
    source.optimizer.variables[-1].assign(tf.fill([7], 1e-9))
    checkpoint = tf.train.Checkpoint(source)
    path = checkpoint.write(tmp_path / "state", tf.train.CheckpointOptions(enable_async=is_async))
    checkpoint.sync()
    tf.train.Checkpoint(ours).read(path).expect_partial()
    tf.train.Checkpoint(stock).read(path).expect_partial()
    assert state_of(ours.optimizer) == state_of(source.optimizer)
    assert state_of(stock.optimizer)[2:] == [
        np.float16(x).tolist() for x in state_of(source.optimizer)[2:]
    ]


@pytest.mark.parametrize("library", [lion_tf.optimizers, keras.optimizers])
def test_a_checkpoint_refuses_int8_codes_for_numbers_and_the_reverse(library, tmp_path):
    w = keras.Variable(tf.ones(256))
    coded, plain = lion_tf.optimizers.SGD(0.1, 0.5, slot_dtype="int8"), library.SGD(0.1, 0.5)
    for optimizer in (coded, coded, plain):
        optimizer.apply([tf.ones(256)], [w])
    for source, target in ((coded, plain), (plain, coded)):
        before = state_of(target)
        with pytest.raises(tf.errors.InvalidArgumentError, match="dtype int8"):
            by_checkpoint(source, target, tmp_path)
        assert state_of(target) == before
