"""Where a compiled `update` goes to the fused kernel, and that it has the same values there."""

import warnings
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lion_jax.optax
from lion_core import Lion, Muon
from tests.support.own_rules import OWN_RULES
from tests.support.rules import BUILT_IN

from .helpers import assert_same_run, assert_same_tree, in_own_jit, problem, reference, step, train
from .test_identical import wide_problem
from .test_step import CLIPPED, sampled, uses_kernel

LION = Lion(0.01, weight_decay=0.1)
MATRIX = jax.ShapeDtypeStruct((512, 512), "float32")


def lowered(tx, params, donated=()):
    one_step = jax.jit(partial(step, tx), donate_argnums=donated)
    return one_step.lower(params, jax.eval_shape(tx.init, params), params)


def check(rule, params, stream):
    tx = in_own_jit(lion_jax.from_rule(rule))
    one_step = lowered(tx, params)
    assert uses_kernel(one_step)
    actual = train(tx, params, stream, lambda _: one_step.compile())
    assert_same_run(actual, reference(rule, params, stream))


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: tx,
        lambda tx: optax.chain(optax.clip_by_global_norm(1.0), tx),
        lambda tx: optax.partition({"all": tx}, "all"),
    ],
    ids=["alone", "chain", "partition"],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("lamb", [lion_jax.lamb, lion_jax.optax.lamb], ids=["own", "drop-in"])
def test_optaxs_apply_updates_leaves_a_donated_step_in_place(lamb, dtype, wrap):
    one_step = lowered(wrap(lamb(0.1)), MATRIX.update(dtype=dtype), (0, 1))
    assert uses_kernel(one_step)
    assert one_step.compile().memory_analysis().temp_size_in_bytes < 0.02 * MATRIX.size


@pytest.mark.sampled(2)
@pytest.mark.parametrize("limit", [0.3, 100.0])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("name", ["adamw", "adafactor"])
def test_a_clip_in_the_kernel_divides_and_multiplies_as_optax_does(name, dtype, limit):
    tx, params = getattr(lion_jax, name)(0.1), problem(dtype, {"a": (3, 9), "b": (9,)})[0]
    grads = {"a": np.tile([[1, -2, 2]], (3, 3)), "b": np.int32([0, 0, 0, 0, 0, 6, 0, -2, 0])}
    grads = jax.tree.map(lambda x: x.astype(dtype), grads)  # Their norm is exactly 11.
    norm, factor = np.array([11, limit] if limit < 11 else [1, 1], dtype)
    chain = optax.chain(optax.clip_by_global_norm(limit), tx)
    actual, (_, state) = train(chain, params, [grads] * 2, jax.jit)
    clipped = jax.tree.map(lambda x: x / norm * factor, grads)
    assert_same_tree((actual, state), train(tx, params, [clipped] * 2, jax.jit))


def test_a_training_step_does_not_hold_all_its_gradients_at_once():
    tx, layers = lion_jax.optax.adamw(0.1), [MATRIX] * 12

    def loss(layers):
        return reduce(lambda x, layer: jnp.tanh(x @ layer), layers, jnp.ones((2, 512))).sum()

    one_step = jax.jit(
        lambda p, state: step(tx, p, state, jax.grad(loss)(p)), donate_argnums=(0, 1)
    )
    compiled = one_step.lower(layers, jax.eval_shape(tx.init, layers)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 0.75 * len(layers) * 4 * MATRIX.size


def test_a_large_tensor_that_the_kernel_would_copy_is_left_to_xla():
    tx = lion_jax.from_rule(LION)
    assert not uses_kernel(lowered(tx, MATRIX))
    assert not uses_kernel(lowered(optax.chain(tx, optax.scale(2)), MATRIX, (0, 1)))


@pytest.mark.sampled(1)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_update_is_still_an_array_to_all_other_uses(dtype):
    tx, (params, (grads, *_)) = lion_jax.optax.sgd(0.1, 0.5), problem(dtype)

    def uses(params, other):
        updates, _ = tx.update(grads, tx.init(params), params)
        sums = [optax.apply_updates(x, updates) for x in (params, other)]
        return sums, updates, jax.tree.map(lambda u: 1 + u, updates)

    arguments = jax.tree.map(jnp.asarray, (params, grads))
    with jax.checking_leaks():
        assert_same_tree(jax.jit(uses)(*arguments), uses(*arguments))


def test_tensors_in_several_calls_and_those_left_to_xla_share_a_norm():
    shapes = {f"w{at}": (3,) for at in range(70)} | {"large": (2**15,), "c": (), "d": (0, 2)}
    check(CLIPPED, *problem(shapes=shapes, steps=2))


@pytest.mark.parametrize(
    "dtype", sampled(["float32", "bfloat16", "float16", "float64", "complex64"], "bfloat16")
)
def test_every_dtype(dtype):
    with jax.enable_x64(dtype == "float64"):
        check(LION, *wide_problem(dtype))


@pytest.mark.slow
@pytest.mark.parametrize(
    "rule", [*(x(0.01) for x in BUILT_IN.values()), *OWN_RULES], ids=lambda rule: rule._name
)
def test_each_rule(rule):
    if isinstance(rule, Muon):  # By default JAX's outputs are the last axis, and NumPy's the first.
        rule = rule.replace(out_axes=1)
    check(rule, *problem(shapes={"kernel": (3, 5)}))


def test_under_vmap_and_without_the_kernel_xla_takes_over_silently(monkeypatch):
    tx, (params, (grads, *_)) = lion_jax.from_rule(LION), problem(shapes={"w": (7,)})
    expected = reference(LION, params, [grads])[0]
    mapped = jax.vmap(lambda p, g: step(tx, p, tx.init(p), g)[0])
    assert_same_tree(jax.tree.map(np.asarray, mapped(params, grads)), expected)
    monkeypatch.setattr("lion_core._backends.cpu.compiler.obstacle", lambda passes: "a reason")
    with warnings.catch_warnings(action="error"):
        assert not uses_kernel(lowered(tx, params))
