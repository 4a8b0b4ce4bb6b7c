"""MirroredStrategy: every replica reaches the values of one process on the summed gradients."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf

import lion_tf
from lion_core import SGD, AdamW, Clip, Lamb, Lion
from tests.support.identical import assert_identical
from tests.support.own_rules import RowsAndColumns

from .runs import SHAPE, normal, reference, small_model, stream, traced, train, variables_for
from .test_identical import COSINE

PARAMS = {"w": normal(0)}
KERAS = tuple(int(part) for part in keras.__version__.split(".")[:2])


@pytest.fixture(scope="module")
def strategy():
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def run_mirrored(strategy, make, params, steps, mode="graph", convert=lambda grad: grad):
    """Each step has one gradient of "w" for each replica. Returns the replicas' parameters."""
    with strategy.scope():
        variable, optimizer = variables_for(params)["w"], make()
        if KERAS < (3, 16) and isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            optimizer.build([variable])  # It cannot make its own variables in a traced step.

    def on_replica(grad):
        optimizer.apply([convert(grad)], [variable])

    step = traced(lambda grads: strategy.run(on_replica, (grads,)), mode)
    for grads in steps:
        step(
            strategy.experimental_distribute_values_from_function(
                lambda context, grads=grads: tf.constant(grads[context.replica_id_in_sync_group])
            )
        )
    copies = [copy.numpy() for copy in strategy.experimental_local_results(variable.value)]
    assert len(copies) == 2
    return copies


def pairs(count):
    grads = [each["w"] for each in stream(PARAMS, 2 * count)]
    return list(zip(grads[::2], grads[1::2], strict=True))


@pytest.mark.parametrize(
    ("rule", "mode"),
    [
        (Lamb(weight_decay=0.1), "eager"),
        (AdamW(schedule=COSINE, clip=Clip(global_norm=3)), "graph"),
        (RowsAndColumns(), "graph"),
    ],
    ids=["Lamb", "AdamW", "RowsAndColumns"],
)
def test_replicas_match_one_process(strategy, rule, mode):
    steps = pairs(3)
    expected, _ = reference(rule, PARAMS, [{"w": a + b} for a, b in steps])
    for copy in run_mirrored(strategy, lambda: lion_tf.from_rule(rule), PARAMS, steps, mode):
        assert_identical(copy, expected["w"])


def test_clipping_comes_after_the_all_reduce(strategy):
    def make():
        return lion_tf.from_rule(SGD(lr=1), clipvalue=1)

    copies = run_mirrored(strategy, make, {"w": np.float32([0])}, [([3.0], [-2.0])])
    assert [copy.tolist() for copy in copies] == [[-1], [-1]]


@pytest.mark.skipif(KERAS < (3, 8), reason="Keras averages each write to an accumulator")
def test_accumulation_of_sparse_gradients_with_loss_scaling(strategy):
    rule, steps = Lion(weight_decay=0.1), pairs(4)

    def make():
        inner = lion_tf.from_rule(rule, gradient_accumulation_steps=2)
        return keras.optimizers.LossScaleOptimizer(inner, initial_scale=1.0)

    def as_rows(grad):
        return tf.IndexedSlices(grad, tf.range(SHAPE[0]), tf.constant(SHAPE))

    sums = [a + b for a, b in steps]
    expected, _ = reference(rule, PARAMS, [{"w": (sums[n] + sums[n + 1]) / 2} for n in (0, 2)])
    for copy in run_mirrored(strategy, make, PARAMS, steps, convert=as_rows):
        assert_identical(copy, expected["w"])


def test_fit_with_ema_and_a_checkpoint_that_one_device_resumes(strategy, tmp_path):
    frequency = 2 if KERAS >= (3, 16) else None  # Older ones cannot overwrite on replicas.

    def make():
        return small_model(lion_tf.Lion(0.01, use_ema=True, ema_overwrite_frequency=frequency))

    with strategy.scope():
        mirrored = make()
    single, resumed = make(), make()
    for model in (mirrored, single):
        train(model, 3)
    # The replicas round their halves of the gradient differently, which flips no sign here.
    assert_identical(mirrored.get_weights()[0], single.get_weights()[0])

    tf.train.Checkpoint(resumed).read(tf.train.Checkpoint(mirrored).write(tmp_path / "state"))
    resumed.optimizer.build(resumed.trainable_variables)
    for ours, theirs in zip(resumed.optimizer.variables, mirrored.optimizer.variables, strict=True):
        assert_identical(ours.numpy(), theirs.numpy())


def test_a_variable_that_the_replicas_share_is_refused(strategy):
    variable = tf.Variable([1.0], name="outside")
    with strategy.scope():
        optimizer = lion_tf.SGD()
        with pytest.raises(ValueError, match=r"inside strategy\.run"):
            optimizer.apply([tf.ones(1)], [variable])
    with pytest.raises(ValueError, match="its own copy of 'outside"):
        strategy.run(lambda: optimizer.apply([tf.ones(1)], [variable]))


def test_a_drop_in_sums_as_stock_does_and_clips_each_replica_first(strategy):
    steps = pairs(2)
    rule, summed = SGD(0.125, like="keras"), [{"w": a + b} for a, b in steps]
    for copy in run_mirrored(strategy, lambda: lion_tf.optimizers.SGD(0.125), PARAMS, steps):
        assert_identical(copy, reference(rule, PARAMS, summed)[0]["w"])
    with warnings.catch_warnings(action="error", category=UserWarning):
        ours = run_mirrored(
            strategy, lambda: lion_tf.optimizers.SGD(0.125, clipnorm=1.0), PARAMS, steps
        )
    stock = run_mirrored(strategy, lambda: keras.optimizers.SGD(0.125, clipnorm=1.0), PARAMS, steps)
    assert_identical(ours, stock)


def test_a_checkpoint_holds_the_codes_of_mirrored_int8_slots(strategy, tmp_path):
    with strategy.scope():
        w = keras.Variable(tf.ones(256))
        source, target = (lion_tf.SGD(0.1, 0.5, slot_dtype="int8") for _ in range(2))
        for optimizer in (source, target):
            optimizer.build([w])
    source.variables[-1].assign(np.full(256, 0.75))
    tf.train.Checkpoint(target).read(tf.train.Checkpoint(source).write(tmp_path / "state"))
    assert np.unique(target.variables[-1].numpy()).tolist() == [0.75]
