"""Snapshots and traces: optax's own states, tensors without slots, and the end of a recording."""

from functools import partial
from pkgutil import resolve_name

import jax
import numpy as np
import optax
import pytest

import lion_jax
from lion_core import SGD, Lion
from tests.support.rules import BUILT_IN, SHAPELESS

from .helpers import assert_same_run, assert_same_tree, draw, problem, reference, train

MIXED = {"bias": draw(0)["bias"], "kernel": draw(0, "bfloat16")["kernel"]}


def test_plain_sgd_keeps_the_tensors_without_a_carry():
    state = lion_jax.sgd().init(MIXED)
    snap = lion_jax.snapshot(state, MIXED, SGD())
    blank = {name: 0 * x for name, x in MIXED.items()}
    assert_same_tree(lion_jax.restore(snap, state, blank, SGD(), weights=True)[1], MIXED)


@pytest.mark.parametrize("sgd", [lion_jax.sgd(), optax.sgd(0.01)], ids=["ours", "stock"])
def test_plain_sgd_in_a_partition_has_what_no_other_rule_has(sgd):
    labels = {"bias": "sgd", "kernel": "lion"}
    state = optax.partition({"sgd": sgd, "lion": lion_jax.lion()}, labels).init(MIXED)
    rules = {"sgd": SGD(like="optax"), "lion": Lion()}
    tensors = lion_jax.snapshot(state, MIXED, rules)._tensors
    assert {name: entry.rule for name, entry in tensors.items()} == {
        name: rules[label] for name, label in labels.items()
    }


@pytest.mark.parametrize("rule", [SGD(), Lion()], ids=repr)
def test_a_masked_tensor_is_left_out(rule):
    params = draw(0, "bfloat16")
    state = optax.masked(lion_jax.from_rule(rule), {"bias": False, "kernel": True}).init(params)
    assert list(lion_jax.snapshot(state, params, rule).weights) == ["kernel"]


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", [n for n, kind in SHAPELESS.items() if "optax" in kind.dialects])
def test_a_stock_state_gives_its_slots_to_a_trace_and_a_snapshot_and_takes_them(name, tmp_path):
    rule = BUILT_IN[name](0.1, like="optax")
    stock = resolve_name(rule.dialects["optax"].optimizer)(0.1)
    start, stream = problem(shapes={"kernel": (3, 5)}, steps=2)
    with lion_jax.record(stock, tmp_path, rule) as recorded:
        params, state = train(recorded, start, stream)
    assert len(list(tmp_path.glob("*step*"))) == 2
    snap = lion_jax.snapshot(state, params, rule)
    assert_same_tree(lion_jax.restore(snap, stock.init(params), params, rule)[0], state)
    ours, _ = lion_jax.restore(snap, lion_jax.from_rule(rule).init(params), params, rule)
    for slot, tree in reference(rule, start, stream)[1].slots.items():
        pair = (jax.tree.leaves(x) for x in (ours.slots[slot], tree))  # It may be a shared slot.
        np.testing.assert_allclose(*pair, 1e-4, 1e-7)


def test_a_stock_state_with_slots_that_the_rule_lacks_is_refused():
    with pytest.raises(ValueError, match=r"has the slots \['exp_avg', 'exp_avg_sq'\]"):
        lion_jax.snapshot(optax.adam(0.1).init(draw(0)), draw(0), SGD(like="optax"))


def test_a_closed_recording_has_all_its_steps_and_goes_on_without_a_callback(tmp_path):
    params, stream = problem()
    with lion_jax.record(lion_jax.lion(), tmp_path) as recorded:
        halfway, state = train(recorded, params, stream[:2], jax.jit)
    assert len(list(tmp_path.glob("*step*"))) == 2
    assert not jax.make_jaxpr(recorded.update)(params, state, params).effects
    actual = train(recorded, halfway, stream[2:], state=state)
    recorded.close()
    assert len(list(tmp_path.glob("*step*"))) == 2
    assert_same_run(actual, reference(Lion(), params, stream))


def test_a_replicated_state_is_refused_with_the_remedy():
    params = {"w": np.ones((2, 3), np.float32)}
    with pytest.raises(ValueError, match="as after pmap or vmap: pass one copy"):
        lion_jax.snapshot(jax.vmap(optax.lion(0.1).init)(params), params, Lion(like="optax"))


def test_a_snapshot_outlives_the_donation_of_its_arrays():
    rule, params = SGD(0.5, momentum=0.5), {"w": jax.numpy.arange(4096.0) + 1}
    optimizer = lion_jax.from_rule(rule)

    @partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state):
        updates, state = optimizer.update(params, state, params)
        return optax.apply_updates(params, updates), state

    params, state = step(params, optimizer.init(params))
    snap = lion_jax.snapshot(state, params, rule)
    for _ in range(3):
        params, state = jax.block_until_ready(step(params, state))
    np.testing.assert_array_equal(snap.weights["w"], np.arange(1, 4097) / 2)
    np.testing.assert_array_equal(snap._slot("momentum_buffer")["w"], np.arange(1, 4097))
