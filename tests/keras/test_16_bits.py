"""By default, nothing that an optimizer stores in 16 bits loses small changes."""

from functools import partial

import keras
import numpy as np
import pytest

import lion_tf
from lion_tf import optimizers

from .runs import SHAPE, assert_all_identical, stepped, values, variable

pytestmark = pytest.mark.filterwarnings("error:Keras takes the steps", "error:Skipping")


def ones(dtype, size=1024):
    return keras.Variable(np.ones(size), dtype=dtype)


def run(optimizer, w, sizes):
    """Each gradient is a little off its size, so that no two elements share their noise."""
    spread = np.linspace(0.9, 1.1, w.shape[0])
    for size in sizes:
        optimizer.apply([keras.ops.cast(keras.ops.array(size * spread), w.dtype)], [w])
    return mean(w)


def mean(held):
    return held.numpy().astype(float).mean()


def test_small_steps_add_up_in_stocks_own_state():
    optimizer = optimizers.Adam(1e-3)
    assert run(optimizer, ones("bfloat16"), [1] * 50) == pytest.approx(0.95, abs=0.003)
    assert [v.dtype for v in optimizer.variables[2:]] == ["bfloat16"] * 2
    assert run(optimizers.Adam(1e-3, rounding="nearest"), ones("bfloat16"), [1] * 5) == 1


def test_a_second_moment_falls_when_gradients_shrink():
    optimizer, w = optimizers.Adam(1e-3), ones("bfloat16")
    optimizer.build([w])
    optimizer.variables[-1].assign(np.full(w.shape, 0.875))
    run(optimizer, w, [1e-3] * 50)
    assert mean(optimizer.variables[-1]) == pytest.approx(0.875 * 0.999**50, abs=0.003)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("options", [{}, {"slot_dtype": {"exp_avg": "float32"}}], ids=str)
@pytest.mark.parametrize("name", ["AdamW", "Nadam", "Lamb", "Muon"])
def test_a_second_moment_does_not_underflow_in_float16(name, options):
    found, expected = (
        run(getattr(optimizers, name)(**options), ones(dtype), [1e-3, 0])
        for dtype in ("float16", "float32")
    )
    assert found == pytest.approx(expected, abs=3e-4)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("library", [optimizers, lion_tf])
def test_the_moving_average_follows_the_weights(library, dtype):
    optimizer, w = library.SGD(0.0, use_ema=True, ema_momentum=0.9998), ones(dtype)
    run(optimizer, w, [0])
    w.assign(np.linspace(1.5, 2.5, 1024))
    run(optimizer, w, [0] * 50)
    optimizer.finalize_variable_values([w])
    assert mean(w) == pytest.approx(2 - 0.9998**50, abs=0.002)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("dtype", "sizes"), [("bfloat16", [512, 1, -512]), ("float16", [4e4] * 3)])
@pytest.mark.parametrize("library", [optimizers, lion_tf])
def test_gradients_are_accumulated_in_float32(library, dtype, sizes):
    optimizer, w = library.SGD(3 / sum(sizes), gradient_accumulation_steps=3), ones(dtype)
    assert run(optimizer, w, sizes) == pytest.approx(0, abs=0.005)


@pytest.mark.parametrize("library", [optimizers, lion_tf])
def test_an_unscaled_gradient_does_not_underflow_in_float16(library):
    optimizer = library.Lion(0.25, loss_scale_factor=2.0**15)
    assert run(optimizer, ones("float16"), [2.0**-14]) == 0.75


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "build",
    [
        lambda library: library.Adam(0.125, gradient_accumulation_steps=3),
        lambda library: library.Nadam(0.125),
        lambda library: library.Adafactor(0.125),
    ],
    ids=["Adam", "Nadam", "Adafactor"],
)
def test_wider_state_resumes_exactly_and_stock_loads_it(build, tmp_path):
    def new(library):
        layer = keras.layers.Dense(SHAPE[1], use_bias=False, dtype="float16")
        model = keras.Sequential([keras.Input(SHAPE[:1]), layer])
        model.compile(build(library), "mse")
        model.optimizer.build(model.trainable_variables)
        return model

    def reloaded(source, library):
        source.save_weights(tmp_path / "run.weights.h5")
        (target := new(library)).load_weights(tmp_path / "run.weights.h5")
        return target

    model = new(optimizers)
    stepped(model.optimizer, model.trainable_variables, range(4))
    state, stock = values(model.optimizer.variables), reloaded(model, keras.optimizers)
    narrow = values(stock.optimizer.variables)
    assert_all_identical(narrow, [x.astype(y.dtype) for x, y in zip(state, narrow, strict=True)])
    assert_all_identical(values(reloaded(model, optimizers).optimizer.variables), state)
    again = values(reloaded(stock, optimizers).optimizer.variables)
    assert_all_identical(again, [y.astype(x.dtype) for x, y in zip(state, narrow, strict=True)])


@pytest.mark.sampled(1)
@pytest.mark.parametrize("rounding", [{}, {"rounding": "nearest"}], ids=str)
@pytest.mark.parametrize("build", [optimizers.SGD, partial(lion_tf.SGD, like="keras")])
def test_the_rounding_is_saved(build, rounding):
    optimizer = build(0.01, 0.5, kahan=False, slot_dtype="bfloat16", **rounding)
    twin = type(optimizer).from_config(optimizer.get_config())
    assert_all_identical(*(stepped(x, [variable(0, "bfloat16")], [0]) for x in (optimizer, twin)))


def test_a_carry_is_not_taken_for_another_slot():
    source, target = optimizers.SGD(0.1, kahan=True), optimizers.SGD(0.1, 0.5)
    for optimizer in (source, source, target):
        stepped(optimizer, optimizer._trainable_variables or [variable(0, "bfloat16")], [0])
    before = values(target.variables)
    with pytest.raises(ValueError, match="only one of the two optimizers has a carry"):
        target.set_weights(values(source.variables))
    assert_all_identical(values(target.variables), before)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", ["Nadam", "Adafactor"])
def test_wider_state_is_made_by_the_first_step_of_fit(name):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, dtype="bfloat16")])
    model.compile(getattr(optimizers, name)(0.01), "mse")
    x = np.ones((4, 3), "float32")
    first, last = model.fit(x, x[:, :2] * 9, 1, epochs=2, verbose=0).history["loss"]
    assert last < first
