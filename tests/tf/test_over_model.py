"""Totals over the model and shared slots, in TensorFlow's execution modes."""

import numpy as np
import pytest
import tensorflow as tf

import lion_tf
from lion_core import SGD, Part, Partition
from lion_engines import kernels
from tests.support.identical import assert_identical
from tests.support.over_model import CASES, PACED, problem

from .runs import MODES, SHAPE, assert_follows, assert_same, drive, reference, run, variables_for
from .test_replicas import PARAMS, pairs, run_mirrored, strategy  # noqa: F401
from .test_saving import MOVES, built, state_of


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_values(case, mode):
    assert_follows(case[0], *problem(*case[1:]), mode)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["eager", "xla"])
def test_a_guess_of_the_scale_changes_no_value(mode, monkeypatch):
    monkeypatch.setattr(kernels, "_LEAST_TO_SPECULATE", 0)
    params, stream = problem(shapes={"weight": (3, 11), mode: (2,)}, steps=5)
    stream[3] = {name: x * 2**20 for name, x in stream[3].items()}
    assert_follows(PACED, params, stream, mode, lrs=[0.5, 0.25, 0.25, 1, 2])


@pytest.mark.slow
def test_a_step_of_some_variables_sums_over_those():
    params, stream = problem()
    optimizer, variables = lion_tf.from_rule(PACED), variables_for(params)
    optimizer.build(variables.values())
    drive(optimizer, {"bias": variables["bias"]}, stream[:1])
    stream[0] |= {"weight": None, "scale": None}
    assert_same(drive(optimizer, variables, stream[1:]), reference(PACED, params, stream))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["graph", "functional"])
def test_sparse_gradients_beside_a_part_that_steps_only_their_rows(mode):
    rule = Partition([Part(SGD(0.5), "other"), PACED])
    params, stream = problem(shapes={"table": SHAPE, "other": SHAPE})
    rows = tf.constant([3, 1])
    sparse = [
        {
            k: tf.IndexedSlices(tf.constant(x[:2]), rows, tf.constant(SHAPE))
            for k, x in grads.items()
        }
        for grads in stream
    ]
    dense = [{k: tf.convert_to_tensor(x).numpy() for k, x in grads.items()} for grads in sparse]
    assert_same(run(rule, params, sparse, mode), reference(rule, params, dense))


@pytest.mark.slow
def test_a_zeroed_functional_state_starts_anew_in_a_graph():
    optimizer, (params, stream) = lion_tf.functional(PACED), problem(steps=1)
    zeroed = tf.nest.map_structure(tf.zeros_like, optimizer.initialize(params))
    state, weights = tf.function(optimizer.next)(zeroed, params, stream[0])
    tf.nest.assert_same_structure(state, zeroed)
    found = tf.nest.map_structure(np.asarray, (weights, state.slots))
    assert_same(found, reference(PACED, params, stream))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_each_replica_advances_its_own_copy(strategy, mode):  # noqa: F811
    steps = pairs(3)
    expected, _ = reference(PACED, PARAMS, [{"w": a + b} for a, b in steps])
    for copy in run_mirrored(strategy, lambda: lion_tf.from_rule(PACED), PARAMS, steps, mode):
        assert_identical(copy, expected["w"])


@pytest.mark.sampled(1)
@pytest.mark.parametrize("move", MOVES)
def test_shared_slots_are_saved(move, tmp_path):
    source, target = built(lion_tf.from_rule(PACED), 1), built(lion_tf.from_rule(PACED), 2)
    assert state_of(target.optimizer)[-2:] != state_of(source.optimizer)[-2:]
    move(source, target, tmp_path)
    assert state_of(target.optimizer) == state_of(source.optimizer)
