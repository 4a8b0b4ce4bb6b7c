"""What the second release saved opens whole, and goes on to the values that it reached."""

import pickle

import keras
import numpy as np
import pytest

from tests.support.identical import assert_identical
from tests.support.second_release import AFTER, FOLDER, values

from .released import IN_EVERY_FORMAT, MODELS, go_on, start

pytestmark = pytest.mark.filterwarnings("error:Skipping", "error:Keras takes the steps")

FILES = FOLDER / "keras"
#: Their files hold no setting of ours, so they round as the optimizer that loads them does.
PLAIN = [f"drop-in-{x}" for x in ("bfloat16", "float16", "adafactor", "nadam", "averages")]
#: The first part's lr, times the factor that was saved.
LRS = {"partition": 0.02, "partition-halved": 0.15, "partition-set": 0.09, "partition-scaled": 0.3}


def assert_goes_on(model, name, exactly=True):
    if name in LRS:
        assert float(model.optimizer.learning_rate) == pytest.approx(LRS[name], rel=1e-6)
    found, expected = go_on(model, AFTER), values("keras")[name]
    if exactly:
        assert_identical(found, expected)
    elif MODELS[name][1] == "float32":
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 if "slots" in name else 3e-7)
    else:  # Each rounding of a weight may go the other way.
        np.testing.assert_allclose(found, expected, rtol=2**-6, atol=4e-3)


def built(name, **settings):
    """With the settings that a script of that release would now need for its old values."""
    model = start(name, **settings)
    model.optimizer.build(model.trainable_variables)
    return model


def as_released(name):
    factor = {"reference_lr": 1.0} if name in ("partition-set", "partition-scheduled") else {}
    return {"rounding": "nearest", **factor}


def in_todays_terms(name):
    """A schedule in a script's own code is no part of what was saved."""
    return {"reference_lr": 1.0} if name == "partition-scheduled" else {}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", MODELS)
def test_load_model(name):
    assert_goes_on(keras.saving.load_model(FILES / f"{name}.keras"), name, name not in PLAIN)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", IN_EVERY_FORMAT)
def test_a_pickle(name):
    assert_goes_on(pickle.loads((FILES / f"{name}.pkl").read_bytes()), name, name not in PLAIN)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", MODELS)
def test_load_weights_with_the_old_settings(name):
    model = built(name, **as_released(name))
    model.load_weights(FILES / f"{name}.{'weights.h5' if name in IN_EVERY_FORMAT else 'keras'}")
    assert_identical(go_on(model, AFTER), values("keras")[name])


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", MODELS)
def test_load_weights_with_todays_defaults(name):
    model = built(name, **in_todays_terms(name))
    model.load_weights(FILES / f"{name}.keras")
    assert_goes_on(model, name, exactly=False)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", LRS)
def test_a_saved_factor_is_converted_once_however_often_it_is_saved_and_loaded(name, tmp_path):
    model = keras.saving.load_model(FILES / f"{name}.keras")
    model.load_weights(FILES / f"{name}.keras")
    model.save(tmp_path / "again.keras")
    fresh, factor = built(name), built(name, reference_lr=1.0)
    for each in (fresh, factor):
        each.load_weights(tmp_path / "again.keras")
    for each in (model, fresh, keras.saving.load_model(tmp_path / "again.keras")):
        assert float(each.optimizer.learning_rate) == pytest.approx(LRS[name], rel=1e-6)
    first = 0.02 if name == "partition" else 0.3
    assert float(factor.optimizer.learning_rate) == pytest.approx(LRS[name] / first, rel=1e-6)
    fresh.optimizer.set_weights([v.numpy() for v in factor.optimizer.variables])
    for ours, theirs in zip(model.optimizer.variables, factor.optimizer.variables, strict=True):
        ours.assign(theirs.numpy())
    assert float(fresh.optimizer.learning_rate) == pytest.approx(LRS[name], rel=1e-6)


def test_released_codes_become_numbers_in_a_drop_in_without_int8():
    model = built("drop-in-int8", slot_dtype=None)
    model.load_weights(FILES / "drop-in-int8.keras")
    np.testing.assert_allclose(go_on(model, AFTER), values("keras")["drop-in-int8"], atol=3e-3)
