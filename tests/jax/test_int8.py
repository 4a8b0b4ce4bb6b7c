"""8-bit slots through `update`, the kernel and the drop-in. `other_process` has the shards."""

import jax
import numpy as np
import pytest

import lion_jax
from lion_core import SGD, Adafactor, AdamW, Lion, Muon
from lion_jax import optax

from . import test_step
from .helpers import assert_same_run, assert_same_tree, problem, reference, train

SHAPES = {"kernel": (31, 27), "small": (3, 5)}


def test_in_place():
    test_step.check(AdamW(0.01, slot_dtype="int8"), *problem(shapes=SHAPES, steps=3))


def test_a_compiled_update_takes_the_kernel():
    optimizer, (params, stream) = lion_jax.adamw(slot_dtype="int8"), problem(shapes=SHAPES)
    lowered = jax.jit(optimizer.update).lower(stream[0], optimizer.init(params), params)
    assert test_step.uses_kernel(lowered)


@pytest.mark.slow
@pytest.mark.parametrize("rule", [Muon(), Adafactor(momentum=0.9)], ids=lambda rule: rule._name)
def test_a_rule_that_works_along_axes(rule):
    rule = rule.replace(slot_dtype="int8", **{"out_axes": 0} if isinstance(rule, Muon) else {})
    params, stream = problem(shapes={"kernel": (131, 130)}, steps=3)
    actual = train(lion_jax.from_rule(rule), params, stream, jax.jit)
    assert_same_run(actual, reference(rule, params, stream))


@pytest.mark.parametrize(
    ("build", "rule"),
    [
        (lambda **own: optax.sgd(0.1, 0.9, **own), SGD(0.1, 0.9, like="optax")),
        pytest.param(
            lambda **own: optax.lion(0.1, **own), Lion(0.1, like="optax"), marks=pytest.mark.slow
        ),
    ],
    ids=["sgd", "lion"],
)
def test_the_drop_in_takes_it(build, rule):
    """optax's SGD has no count, and the dither needs one."""
    params, stream = problem(shapes=SHAPES, steps=3)
    actual, state = train(build(slot_dtype="int8"), params, stream, jax.jit)
    expected, its_state = reference(rule.replace(slot_dtype="int8"), params, stream)
    assert_same_tree(actual, expected)
    codes = [x for x in jax.tree.leaves(state) if x.dtype == np.int8]
    assert_same_tree(codes, [slot["kernel"] for slot in its_state.slots.values()])


@pytest.mark.slow
def test_each_member_of_a_vmap_has_its_own_blocks():
    rule = Lion(0.1, slot_dtype="int8")
    params, stream = problem(shapes={"w": (2, 300)}, steps=3)
    optimizer = lion_jax.from_rule(rule)
    actual = jax.vmap(lambda p, grads: train(optimizer, p, grads))(params, stream)
    second = jax.tree.map(lambda x: x[1], (actual, params, stream))
    assert_same_run(second[0], reference(rule, *second[1:]))
