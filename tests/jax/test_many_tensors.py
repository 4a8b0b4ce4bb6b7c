"""A compiled `update` leaves many small tensors to the fused kernel, with the same values."""

import warnings
from functools import partial

import jax
import numpy as np
import pytest

import lion_jax
from lion_core import Lion
from lion_core._define.registry import BUILT_IN
from lion_engines.jax import in_place, kernels
from tests.support.own_rules import OWN_RULES

from .helpers import assert_same_run, assert_same_tree, problem, reference, step, train
from .test_identical import wide_problem
from .test_step import CLIPPED, sampled, uses_kernel

LION = Lion(0.01, weight_decay=0.1)


@pytest.fixture
def one_is_many(monkeypatch):
    monkeypatch.setattr(in_place, "MANY", 1)


def lowered(tx, params):
    return jax.jit(partial(step, tx)).lower(params, jax.eval_shape(tx.init, params), params)


def check(rule, params, stream, kernel=True):
    tx = lion_jax.from_rule(rule)
    one_step = lowered(tx, params)
    assert uses_kernel(one_step) or not kernel
    actual = train(tx, params, stream, lambda _: one_step.compile())
    assert_same_run(actual, reference(rule, params, stream))


@pytest.mark.parametrize(
    ("count", "size", "expected"), [(128, 9, True), (127, 9, False), (128, 2**16, False)]
)
def test_only_many_tensors_whose_updates_take_little_room(count, size, expected):
    params = [jax.ShapeDtypeStruct((size,), "float32")] * count
    assert uses_kernel(lowered(lion_jax.from_rule(LION), params)) == expected


def test_tensors_in_several_calls_and_those_left_to_xla_share_a_norm(one_is_many, monkeypatch):
    monkeypatch.setattr(in_place, "_MOST_UPDATES", 30)
    monkeypatch.setattr(kernels, "_PER_CALL", 2)
    check(CLIPPED, *problem(shapes={"a": (3, 7), "b": (40,), "c": (), "d": (0, 2)}, steps=2))


@pytest.mark.parametrize(
    "dtype", sampled(["float32", "bfloat16", "float16", "float64", "complex64"], "bfloat16")
)
def test_every_dtype(dtype, one_is_many):
    with jax.enable_x64(dtype == "float64"):
        check(LION, *wide_problem(dtype))


@pytest.mark.slow
@pytest.mark.parametrize(
    "rule", [*(x(0.01) for x in BUILT_IN.values()), *OWN_RULES], ids=lambda rule: rule._name
)
def test_each_rule(rule, one_is_many):
    check(rule, *problem(shapes={"kernel": (3, 5)}), kernel=False)


def test_under_vmap_and_without_the_kernel_xla_takes_over_silently(one_is_many, monkeypatch):
    tx, (params, (grads, *_)) = lion_jax.from_rule(LION), problem(shapes={"w": (7,)})
    expected = reference(LION, params, [grads])[0]
    mapped = jax.vmap(lambda p, g: step(tx, p, tx.init(p), g)[0])
    assert_same_tree(jax.tree.map(np.asarray, mapped(params, grads)), expected)
    monkeypatch.setattr("lion_core._backends.cpu.compiler.obstacle", lambda passes: "a reason")
    with warnings.catch_warnings(action="error"):
        assert not uses_kernel(lowered(tx, params))
