"""What an engine that works in place, from a plan that it keeps, could get wrong."""

import pickle

import keras
import numpy as np
import pytest

import lion_tf
from lion_core import SGD, Adam, Clip, Partition
from lion_tf import optimizers

from .runs import apply, assert_all_identical, normal, values, variable

BACKEND = keras.backend.backend()


@pytest.mark.parametrize("library", [lion_tf, optimizers])
def test_each_eager_step_reads_the_attributes(library):
    optimizer, w = library.SGD(0.5, weight_decay=0.25), keras.Variable([8.0])
    found = []
    for optimizer.weight_decay in (0.25, 0.5, 0.0):
        apply(optimizer, [np.zeros(1, np.float32)], [w])
        found += w.numpy().tolist()
    assert found == [7.0, 5.25, 5.25]


def test_steps_may_take_other_variables_in_turns():
    optimizer, both = lion_tf.SGD(0.5), [keras.Variable([8.0]), keras.Variable([8.0])]
    optimizer.build(both)
    for chosen in (both, both[:1], both[::-1], both[:1]):
        apply(optimizer, [np.float32([2 + 2 * at]) for at in range(len(chosen))], chosen)
    assert [w.numpy().item() for w in both] == [3.0, 5.0]


def test_a_variable_that_is_listed_twice_takes_two_turns_under_one_norm():
    optimizer, w = (
        lion_tf.from_rule(SGD(1.0, 0.5, clip=Clip(global_norm=2.5))),
        keras.Variable([8.0]),
    )
    optimizer.build([w])
    apply(optimizer, [np.float32([3]), np.float32([4])], [w, w])
    assert w.numpy().item() == 8 - 1.5 - (0.5 * 1.5 + 2)


@pytest.mark.skipif(BACKEND == "tensorflow", reason="it has no stateless steps")
def test_a_stateless_step_changes_nothing_that_it_is_given():
    rule, w = Adam(0.1), variable()
    (optimizer := lion_tf.from_rule(rule)).build([w])
    before, state = values([w, *optimizer.variables]), [x.value for x in optimizer.variables]
    (new,), _ = optimizer.stateless_apply(state, [keras.ops.array(normal(1))], [w.value])
    assert_all_identical(values([w, *optimizer.variables]), before)
    expected, _ = rule.step(before[0], normal(1), rule.init(before[0]))
    assert_all_identical([keras.ops.convert_to_numpy(new)], [expected])


def test_a_slot_of_another_shape_never_reaches_a_kernel():
    optimizer, w = optimizers.SGD(momentum=0.9), variable()
    optimizer.build([w])
    optimizer.momentums[0] = keras.Variable([0.0], trainable=False)
    with pytest.raises(ValueError, match="built with the slots"):
        apply(optimizer, [normal(1)], [w])


@pytest.mark.skipif(BACKEND != "jax", reason="only its engine checks no dtype")
def test_nor_does_one_that_mixed_precision_has_cast():
    optimizer, w = lion_tf.Lion(), variable()

    class Stepping(keras.Layer):
        def call(self, x):
            apply(optimizer, [normal(1)], [w])

    optimizer.build([w])
    with pytest.raises(TypeError, match="float32 variables read as bfloat16"):
        Stepping(dtype="mixed_bfloat16")(normal(0))


@pytest.mark.parametrize("method", ["update_step", "_clip_gradients", "_apply_weight_decay"])
def test_a_subclass_whose_method_would_not_be_called_is_refused(method):
    with pytest.raises(TypeError, match=f"has its own {method}"):
        type("Mine", (lion_tf.Lion,), {method: lambda *args: None})()


def test_saved_optimizers_name_no_private_module():
    for optimizer in (lion_tf.Lion(), lion_tf.from_rule(Partition.muon()), optimizers.Adam()):
        assert "lion_tf._" not in str(keras.optimizers.serialize(optimizer))
        assert b"lion_tf._" not in (saved := pickle.dumps(optimizer))
        assert pickle.loads(saved).get_config() == optimizer.get_config()
