"""Which tensors a snapshot holds, where the state has no slot to show it."""

import optax
import pytest

import lion_jax
from lion_core import SGD, Lion

from .helpers import assert_same_tree, draw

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
