"""Sparse gradients: stock's values, exactly the dense form's, and only their rows if possible."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import lion_tf
from lion_tf import optimizers
from tests.keras.runs import assert_all_close, assert_all_identical, state_of, values, variable
from tests.keras.test_drop_in import ARGUMENTS, arguments_for

from .runs import SHAPE, normal, traced

REPEATED = [[3, 0, 3], [1, 1, 1, 4, 1], []]


def rows(indices, seed, dtype="float32"):
    found = normal(seed, dtype, (len(indices), SHAPE[1]))
    return tf.IndexedSlices(tf.constant(found), tf.constant(indices, tf.int64), tf.constant(SHAPE))


def after(optimizer, batches, mode="eager", form=lambda grad: grad, dtype="float32"):
    w = variable(dtype=dtype)
    optimizer.build([w])
    step = traced(lambda grad: optimizer.apply([form(grad)], [w]), mode)
    for seed, indices in enumerate(batches):
        step(rows(indices, seed, dtype))
    return values([w]) + state_of(optimizer)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("name", "argument"), ARGUMENTS)
def test_each_argument_as_in_stock(name, argument):
    arguments, batches = arguments_for(name, argument), [[3, 0], [1, 3], [4, 2]] * 2
    ours, stock = (getattr(x, name)(**arguments) for x in (optimizers, keras.optimizers))
    # Stock cannot unscale a sparse gradient.
    dense = {"form": tf.convert_to_tensor} if argument == "loss_scale_factor" else {}
    assert_all_close(after(ours, batches), after(stock, batches, **dense), stock)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
@pytest.mark.parametrize("library", [optimizers, lion_tf])
def test_repeated_rows_give_the_values_of_the_dense_form(library, name, dtype, mode):
    build, batches = getattr(library, name), REPEATED[: 2 if mode == "xla" else 3]
    expected = after(build(0.1), batches, mode, tf.convert_to_tensor, dtype)
    assert_all_identical(after(build(0.1), batches, mode, dtype=dtype), expected)


@pytest.mark.parametrize(
    ("build", "is_sparse"),
    [
        (lambda: optimizers.SGD(), True),
        (lambda: lion_tf.Adagrad(), True),
        (lambda: optimizers.SGD(momentum=0.9), False),
        (lambda: optimizers.SGD(weight_decay=0.1), False),
    ],
)
def test_only_rows_are_written_unless_the_others_would_change(build, is_sparse):
    optimizer, w = build(), variable()
    step = traced(lambda grad: optimizer.apply([grad], [w]), "graph")
    operations = step.get_concrete_function(rows([1], 0)).graph.get_operations()
    assert ("ResourceScatterUpdate" in {x.type for x in operations}) == is_sparse
    assert any(y.shape == SHAPE for x in operations for y in x.outputs) != is_sparse


def test_an_embedding_in_fit():
    ids, found = np.random.default_rng(0).permuted(np.tile(np.arange(5), (4, 1)), axis=1)[:, :3], []
    for library in (optimizers, keras.optimizers):
        model = keras.Sequential([keras.Input((3,), dtype="int32"), keras.layers.Embedding(*SHAPE)])
        model.set_weights([normal(0)])
        model.compile(library.Adagrad(0.5), "mse")
        model.fit(ids, normal(1, shape=(4, 3, SHAPE[1])), 1, verbose=0, shuffle=False)
        found.append(values(model.weights + model.optimizer.variables))
    assert_all_close(*found)
