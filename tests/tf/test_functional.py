"""What the functional form adds to the shared properties: nests, and state that a loop changes."""

from collections import OrderedDict, deque
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import numpy as np
import pytest
import tensorflow as tf

import lion_tf
from lion_core import SGD, Adam, Lion, ScheduleFreeAdamW, Yogi
from lion_core import extend as ex
from tests.support.identical import assert_identical
from tests.support.own_rules import OWN_RULES, NovoGrad, RowsAndColumns

from .runs import SHAPE, assert_same, normal, reference, stream, traced

LION = Lion(lr=0.01, weight_decay=0.1)


class Pair(NamedTuple):
    kernel: Any
    bias: Any


def changed(state, **hyperparams):
    return state._replace(hyperparams={**state.hyperparams, **hyperparams})


def test_any_nest_from_specs_with_none_for_a_branch():
    weights = OrderedDict(z=[Pair(normal(0), normal(1))], frozen=(normal(2), normal(3)), gap=None)
    gradients = {"z": [Pair(normal(4), normal(5))], "frozen": None, "gap": None}
    rule = LION.replace(no_decay=["z/0/bias"])
    optimizer = lion_tf.functional(rule)
    specs = tf.nest.map_structure(lambda x: x if x is None else tf.TensorSpec(x.shape), weights)
    state, actual = optimizer.next(optimizer.initialize(specs), weights, gradients)
    expected, _ = rule.step(weights, gradients, rule.init(weights))
    tf.nest.assert_same_structure(actual, weights)
    tf.nest.assert_same_structure(state.slots["exp_avg"], weights)
    assert (int(state.count), int(state.rule_id), actual["gap"]) == (1, rule._id, None)
    for key in ("z", "frozen"):
        assert_identical(tf.nest.flatten(actual[key]), tf.nest.flatten(expected[key]))


@dataclass
class Attributes:
    z: Any
    a: Any


Attributes.__attrs_attrs__ = fields(Attributes)  # By this, tf.nest knows a class of attrs.


@dataclass
class Custom:
    parts: Any

    def __tf_flatten__(self):
        return None, (self.parts,)

    @classmethod
    def __tf_unflatten__(cls, metadata, components):
        return cls(*components)


def test_the_other_containers_of_tf_nest():
    def nest(a, b, c):
        return Attributes(tf.constant(a), Custom(deque([tf.constant(b), tf.constant(c)])))

    optimizer = lion_tf.functional(SGD(0.5, weight_decay=1.0, no_decay="^a/0/1$"))
    weights = nest(2.0, 4.0, 8.0)
    _, actual = optimizer.next(optimizer.initialize(weights), weights, nest(0.0, 1.0, 2.0))
    assert actual == nest(1.0, 1.5, 7.0)


def test_two_paths_that_read_the_same_are_two_weights():
    weights = {"a/b": normal(0), "a": {"b": normal(1)}}
    gradients = {"a/b": normal(2), "a": {"b": normal(3)}}
    optimizer = lion_tf.functional(LION)
    _, actual = optimizer.next(optimizer.initialize(weights), weights, gradients)
    expected, _ = LION.step(weights, gradients, LION.init(weights))
    assert_identical(tf.nest.flatten(actual), tf.nest.flatten(expected))


@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_a_traced_loop_that_halves_the_lr(mode):
    params = {"w": normal(0), "half": normal(1, "bfloat16")}
    grads, optimizer = stream(params, 1)[0], lion_tf.functional(LION)

    def step(state, weights):
        state, weights = optimizer.next(state, weights, grads)
        return changed(state, lr=state.hyperparams["lr"] / 2), weights

    def loop(weights):
        start = (optimizer.initialize(weights), weights)
        return tf.while_loop(lambda state, _: state.count < 3, step, start)

    state, weights = traced(loop, mode)(tf.nest.map_structure(tf.constant, params))
    actual = tf.nest.map_structure(lambda tensor: tensor.numpy(), (weights, state.slots))
    assert_same(actual, reference(LION, params, [grads] * 3, [0.01, 0.005, 0.0025]))


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("rule", "dtypes", "mode"),
    [
        *((rule, ["float32"], "eager") for rule in OWN_RULES),
        (RowsAndColumns(), ["bfloat16", "float64"], "xla"),
        (NovoGrad(), ["complex64"], "graph"),
    ],
    ids=lambda value: getattr(value, "_name", str(value)),
)
def test_own_rules_from_slots_that_were_set_from_outside(rule, dtypes, mode):
    def uneven(x):
        return x if x is None else (x + np.arange(x.size).reshape(x.shape) / 32).astype(x.dtype)

    weights, optimizer = {dtype: normal(0, dtype) for dtype in dtypes}, lion_tf.functional(rule)
    state, own = optimizer.initialize(weights), rule.init(weights)
    assert_same((weights, state.slots), (weights, own.slots))
    own = replace(own, slots=tf.nest.map_structure(uneven, own.slots))
    state = state._replace(slots=tf.nest.map_structure(lambda x: uneven(x.numpy()), state.slots))
    step, expected = traced(optimizer.next, mode), weights
    state, weights = tf.nest.map_structure(tf.convert_to_tensor, (state, weights))
    for grads in stream(expected, 3):
        state, weights = step(state, weights, tf.nest.map_structure(tf.constant, grads))
        expected, own = rule.step(expected, grads, own)
    assert_same((weights, state.slots), (expected, own.slots))


class Branching(ex.Rule, name="tests.tf.Branching"):
    rates: tuple[ex.Fraction, ...] = (0.5, 0.5, 0.25)

    def update(self, p, g, s):
        return -self.rates[2] * (ex.sign(g) if self.weight_decay else g)


def test_a_users_hyperparameters_are_checked_and_a_term_at_zero_stays_out():
    optimizer = lion_tf.functional(Branching())
    state = optimizer.initialize(weight := tf.ones(1))
    assert optimizer.next(changed(state, rate3=0.5), weight, 3 * weight)[1] == -0.5
    with pytest.raises(ValueError, match=r"rates\[2\] must lie"):
        optimizer.next(changed(state, rate3=2.0), weight, weight)
    with pytest.raises(ValueError, match="weight_decay must stay 0"):
        optimizer.next(changed(state, weight_decay=0.1), weight, weight)


def test_weight_decay_can_start_from_zero():
    optimizer, weight = lion_tf.functional(Lion(lr=0.01)), tf.Variable(normal(0))
    state = changed(optimizer.initialize(weight), weight_decay=0.1)
    _, actual = optimizer.next(state, weight, normal(1))
    assert_identical(actual, LION.step(normal(0), normal(1), LION.init(normal(0)))[0])
    assert_identical(weight, normal(0))


def test_there_is_no_derivative():
    optimizer, grad = lion_tf.functional(LION), tf.constant(normal(1))
    with tf.GradientTape() as tape:
        tape.watch(grad)
        state, _ = optimizer.next(optimizer.initialize(grad), normal(0), grad)
    assert tape.gradient(state.slots["exp_avg"], grad) is None


WEIGHTS = {"a": normal(0), "b": normal(1)}


def with_slot(state, slot):
    return state._replace(slots={**state.slots, "exp_avg": {"a": normal(0), "b": slot}})


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda _: lion_tf.functional(Yogi()).initialize(WEIGHTS), ValueError, "belongs to Yogi"),
        (lambda _: Adam().init(WEIGHTS), TypeError, "state must come from initialize"),
        (lambda s: s._replace(slots={}), ValueError, "this Adam needs"),
        (lambda s: s._replace(count=-1), ValueError, "state.count"),
        (lambda s: with_slot(s, tf.zeros(7)), ValueError, r"'exp_avg' of 'b' has shape \(7,\)"),
        (lambda s: with_slot(s, tf.zeros(SHAPE, tf.half)), TypeError, "'b' has dtype float16"),
        (lambda s: with_slot(s, None), ValueError, "no slot 'exp_avg' for 'b'"),
        (lambda s: changed(s, learning_rate=0.1), ValueError, "has the hyperparams"),
        (lambda s: changed(s, lr=np.nan), ValueError, "lr must be finite"),
        (lambda s: changed(s, lr=np.ones(2)), TypeError, "lr must be a number"),
        (lambda s: changed(s, beta2=tf.constant(1.0)), ValueError, r"betas\[1\] must lie"),
        (lambda s: changed(s, eps_root=0.1), ValueError, "eps_root must stay 0"),
    ],
)
def test_bad_state(spoil, error, message):
    optimizer = lion_tf.functional(Adam())
    with pytest.raises(error, match=message):
        optimizer.next(spoil(optimizer.initialize(WEIGHTS)), WEIGHTS, WEIGHTS)


@pytest.mark.parametrize(
    ("gradients", "message"),
    [
        ({"a": normal(0), "c": normal(0)}, "'b' is missing, 'c' is extra"),
        ({"a": normal(0), "b": [normal(0)]}, "'b' is missing, 'b/0' is extra"),
        ({"a": normal(0), "b": normal(0).T}, r"gradient of 'b' has shape \(7, 5\)"),
    ],
)
def test_bad_gradients(gradients, message):
    optimizer = lion_tf.functional(LION)
    with pytest.raises(ValueError, match=message):
        optimizer.next(optimizer.initialize(WEIGHTS), WEIGHTS, gradients)


@pytest.mark.parametrize(
    ("spec", "error", "message"),
    [
        (tf.TensorSpec([None, 3]), ValueError, "'w' must have a known shape"),
        (tf.TensorSpec([3], tf.int32), TypeError, "'w' has dtype int32"),
        (3, TypeError, "'w' must have a shape and a dtype"),
    ],
)
def test_bad_spec(spec, error, message):
    with pytest.raises(error, match=message):
        lion_tf.functional(LION).initialize({"w": spec})


def test_a_graph_checks_its_state_when_it_runs():
    optimizer, weight = lion_tf.functional(SGD()), tf.ones(2)
    step, state = tf.function(optimizer.next), optimizer.initialize(weight)
    with pytest.raises(tf.errors.InvalidArgumentError, match="momentum must stay 0"):
        step(changed(state, momentum=tf.constant(0.9, tf.float64)), weight, weight)
    with pytest.raises(tf.errors.InvalidArgumentError, match="not that of SGD"):
        step(state._replace(rule_id=tf.constant(Lion._id)), weight, weight)


def test_int8_codes_may_be_zeroed_but_not_masked():
    optimizer, weights = lion_tf.functional(SGD(0.5, 0.5, slot_dtype="int8")), {"w": tf.ones(256)}
    state, _ = optimizer.next(optimizer.initialize(weights), weights, weights)
    held = state.slots["momentum_buffer"]
    held["w"] *= tf.cast(tf.range(256) > 3, tf.int8)
    with pytest.raises(ValueError, match="'momentum_buffer/w' holds int8 codes"):
        optimizer.next(state, weights, weights)
    held["w"] *= 0
    assert np.unique(optimizer.next(state, weights, weights)[1]["w"]).tolist() == [0.5]


def test_the_weights_to_evaluate():
    rule, weights = ScheduleFreeAdamW(0.5), {"w": np.float32([1, -2, 3])}
    optimizer, state = lion_tf.functional(rule), rule.init(weights)
    found = optimizer.initialize(weights), weights
    for grad in (np.float32([1, 2, 3]), np.float32([-3, 1, 2])):
        found = optimizer.next(*found, {"w": grad})
        weights, state = rule.step(weights, {"w": grad}, state)
    expected = rule.eval_params(state, weights)["w"]
    assert (expected != weights["w"]).all()
    assert_identical(tf.function(optimizer.eval_params)(*found)["w"], expected)
