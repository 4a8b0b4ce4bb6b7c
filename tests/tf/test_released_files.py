"""The second release's checkpoints and functional states go on to the values that it reached."""

import pickle

import pytest
import tensorflow as tf

import lion_tf
from tests.keras.released import FUNCTIONAL, MODELS, go_on, go_on_without_variables, start
from tests.keras.test_released_files import FILES, as_released, assert_goes_on, in_todays_terms
from tests.support.identical import assert_identical
from tests.support.second_release import AFTER, RUNS, flat, tensors, values

from .runs import traced

pytestmark = pytest.mark.filterwarnings("error:Skipping")


def restored(name, is_built, settings):
    model = start(name, **settings)
    if is_built:
        model.optimizer.build(model.trainable_variables)
    status = tf.train.Checkpoint(model).read(str(FILES / name))
    if not is_built:
        model.optimizer.build(model.trainable_variables)
    status.assert_consumed()
    return model


@pytest.mark.sampled(2)
@pytest.mark.parametrize("is_built", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_a_checkpoint_with_the_old_settings(name, is_built):
    model = restored(name, is_built, as_released(name))
    assert_identical(go_on(model, AFTER), values("keras")[name])


@pytest.mark.sampled(3)
@pytest.mark.parametrize("is_built", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_a_checkpoint_with_todays_defaults(name, is_built):
    assert_goes_on(restored(name, is_built, in_todays_terms(name)), name, exactly=False)


def pickled(name):
    return pickle.loads((FILES / f"functional-{name}.pkl").read_bytes())


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", FUNCTIONAL)
def test_a_pickled_functional_run(name):
    found = go_on_without_variables(*pickled(name), AFTER)[2]
    assert_identical(flat(found), values("keras")[f"functional-{name}"])


@pytest.mark.sampled(1)
@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_the_factor_in_a_functional_checkpoint_becomes_an_lr(mode):
    optimizer, weights = lion_tf.functional(RUNS["partition"][0]), pickled("partition")[2]
    held = tf.nest.map_structure(tf.Variable, optimizer.initialize(weights))
    tf.train.Checkpoint(state=held).read(str(FILES / "functional-partition"))
    state, step = tf.nest.map_structure(tf.identity, held), traced(optimizer.next, mode)
    for at in AFTER:
        state, weights = step(state, weights, tf.nest.map_structure(tf.constant, tensors(at)))
    assert float(state.hyperparams["lr"]) == 0.02
    assert_identical(flat(weights), values("keras")["functional-partition"])
