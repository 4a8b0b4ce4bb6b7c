"""A model has the weights to evaluate wherever it does not train, and trains on exactly."""

import keras
import numpy as np
import pytest
from keras import callbacks, ops

import lion_tf
import lion_tf.optimizers
from lion_core import ScheduleFreeAdamW
from lion_tf._keras import private
from tests.support.identical import assert_identical
from tests.support.own_rules import Averaged

RULE = Averaged(beta=0.5)
X = np.random.default_rng(0).integers(-4, 5, (8, 3)).astype("float32") / 4
Y = np.zeros((8, 2), "float32")
START = np.float32([[1, 2], [3, 4], [5, 6]])


def linear(y_true, y_pred):
    """Its gradient is exact, and the same at any weights."""
    return ops.sum(y_pred)


def compiled(rule=RULE, wrap=lambda optimizer: optimizer):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, use_bias=False)])
    model.set_weights([START])
    model.compile(wrap(lion_tf.from_rule(rule)), linear)
    return model


def fit(model, epochs=1, **options):
    return model.fit(X, Y, batch_size=4, epochs=epochs, shuffle=False, verbose=0, **options)


def reference(steps, rule=RULE):
    """The training weights, and those to evaluate."""
    weights, state = START, rule.init(START)
    for step in range(steps):
        grad = X[step % 2 * 4 :][:4].sum(0)[:, None] * np.ones(2, "float32")
        weights, state = rule.step(weights, grad, state)
    return weights, rule.eval_params(state, weights)


def assert_is_at(model, steps, rule=RULE):
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    trained, evaluated = reference(steps, rule)
    assert_identical(model.get_weights()[0], evaluated)
    optimizer.train()
    assert_identical(model.get_weights()[0], trained)
    optimizer.eval()


def test_fit_validates_saves_and_ends_with_them(tmp_path):
    model, path = compiled(), str(tmp_path / "{epoch}-{batch}.weights.h5")
    saving = callbacks.ModelCheckpoint(path, save_weights_only=True, save_freq=3)
    history = fit(model, 2, validation_data=(np.eye(3)[:1], Y[:1]), callbacks=[saving]).history
    assert history["val_loss"] == [reference(steps)[1][0].sum() for steps in (2, 4)]
    assert_is_at(model, 4)
    with pytest.raises(RuntimeError, match=r"eval mode.*call optimizer\.train\(\)"):
        model.optimizer.apply([ops.ones((3, 2))])
    model.train_on_batch(X[:4], Y[:4])
    assert_identical(model.predict_on_batch(np.eye(3)), reference(5)[1])
    assert_identical(model.get_weights()[0], reference(5)[0])

    model.load_weights(tmp_path / "2-1.weights.h5")
    assert_is_at(model, 3)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda x: x, keras.optimizers.LossScaleOptimizer])
def test_a_saved_model_goes_on_exactly(tmp_path, wrap):
    rule = Averaged(rescale=True)
    fit(model := compiled(rule, wrap))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras", {"linear": linear})
    for each in (model, loaded):
        fit(each)
        assert_is_at(each, 4, rule)


@pytest.mark.parametrize("name", ["model.keras", "model.weights.h5"])
def test_functions_that_save_and_a_new_optimizer_get_them_too(tmp_path, name):
    model, loaded = compiled(), compiled()
    for rows in (X[:4], X[4:]):
        model.train_on_batch(rows, Y[:4])
    save = keras.saving.save_model if name == "model.keras" else keras.saving.save_weights
    save(model, tmp_path / name)
    loaded.optimizer.build(loaded.trainable_variables)
    loaded.load_weights(tmp_path / name)
    assert_is_at(loaded, 2)
    model.compile(model.optimizer, linear)
    assert_identical(model.get_weights()[0], reference(2)[0])
    model.compile("sgd", linear)
    assert_identical(model.get_weights()[0], reference(2)[1])


@pytest.mark.parametrize("gone", [{"save_model": "keras.moved"}, {"renamed": "keras"}])
def test_the_models_methods_stand_in_for_keras_private_savers(monkeypatch, gone):
    assert keras.Model not in dict(private.savers())
    monkeypatch.setattr(private, "_SAVERS", private._SAVERS | gone)
    assert private.savers() == [(keras.Model, "save"), (keras.Model, "save_weights")]


def test_weights_without_an_optimizers_state_begin_a_new_average(tmp_path):
    compiled().save_weights(tmp_path / "start.weights.h5")
    fit(model := compiled())
    with pytest.warns(UserWarning, match="Skipping the state"):
        model.load_weights(tmp_path / "start.weights.h5")
    fit(model)
    assert_is_at(model, 2)


@pytest.mark.parametrize("hold", [lambda x: x, lambda x: [x], lambda x: {"generator": x}])
def test_an_optimizer_under_another_name(hold):
    model = compiled()
    own = model.optimizer
    model.compile("sgd", linear)
    model.others = hold(own)
    for rows in (X[:4], X[4:]):
        own.apply(
            [ops.convert_to_tensor(rows.sum(0)[:, None] * np.ones(2, "float32"))], model.weights
        )
    assert_identical(model.predict_on_batch(np.eye(3)), reference(2)[1])


@pytest.mark.parametrize("method", ["fit", "evaluate"])
def test_the_error_of_a_failing_step_is_not_hidden(method):
    def fail(*_):
        raise KeyError("the user's own")

    (model := compiled()).train_on_batch(X, Y)
    model.train_step = model.test_step = fail
    model.make_train_function(force=True)
    with pytest.raises(KeyError, match="the user's own"):
        getattr(model, method)(X, Y, verbose=0)


@pytest.mark.slow
def test_early_stopping_restores_what_was_validated():
    model = compiled()
    stopping = callbacks.EarlyStopping(mode="max", patience=9, restore_best_weights=True)
    losses = fit(model, 3, validation_data=(X, Y), callbacks=[stopping]).history["val_loss"]
    assert model.evaluate(X, Y, batch_size=4, verbose=0) == max(losses) != losses[-1]


@pytest.mark.slow
@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="it is TensorFlow's")
@pytest.mark.parametrize("is_built", [False, True])
def test_tensorflows_own_files(tmp_path, is_built):
    import tensorflow as tf

    fit(model := compiled())
    path = tf.train.Checkpoint(model=model, optimizer=model.optimizer).save(tmp_path / "run")
    loaded = compiled()
    if is_built:
        loaded.optimizer.build(loaded.trainable_variables)
    tf.train.Checkpoint(model=loaded, optimizer=loaded.optimizer).restore(path)
    fit(loaded)
    assert_is_at(loaded, 4)
    loaded.optimizer.train()
    loaded.export(tmp_path / "exported", verbose=False)
    exported = tf.saved_model.load(tmp_path / "exported")
    assert_identical(exported.serve(np.eye(3, dtype="float32")), reference(4)[1])


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(keras.optimizers, "ScheduleFreeAdamW"), reason="Keras is older")
def test_schedule_frees_drop_in_starts_at_the_weights_and_never_switches():
    """Built in a TensorFlow graph, as `fit` does it, Keras's own starts `z` at 0."""
    model = compiled()
    model.compile(lion_tf.optimizers.ScheduleFreeAdamW(0.5), linear)
    fit(model, 2)
    rule = ScheduleFreeAdamW(0.5, like="keras", interpolate=keras.backend.backend() == "jax")
    assert_identical(model.get_weights()[0], reference(4, rule)[0])
