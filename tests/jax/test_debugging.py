"""What works around optax's optimizers works around ours: debugging modes, boxes and export."""

from functools import partial

import jax
import jax.numpy as jnp
import optax as stock
import pytest
from flax import linen
from jax.experimental import checkify

import lion_jax
from lion_core import SGD
from lion_jax import optax

from .helpers import assert_same_tree, problem, reference, step, train

pytestmark = pytest.mark.filterwarnings("error:optax's own code")

PARAMS, STREAM = problem("float16", {"w": (3, 5)}, steps=2)
STREAM[0]["w"][0] = 0
OPTIMIZER = optax.sgd(0.01, 0.5)
EXPECTED, _ = reference(SGD(0.01, 0.5, kahan=False, slot_dtype="float16"), PARAMS, STREAM)


@pytest.mark.parametrize("disable_jit", [False, True])
def test_no_nan_or_infinity_is_reported_that_is_not_in_the_run(disable_jit):
    with jax.debug_nans(True), jax.debug_infs(True), jax.disable_jit(disable_jit):
        assert_same_tree(train(OPTIMIZER, PARAMS, STREAM)[0], EXPECTED)


def test_checkify_finds_nothing():
    run = checkify.checkify(lambda: train(OPTIMIZER, PARAMS, STREAM)[0], checkify.all_checks)
    error, actual = jax.jit(run)()
    assert error.get() is None
    assert_same_tree(actual, EXPECTED)


def test_a_compiled_step_reads_nothing_from_the_device(monkeypatch):
    optimizer, params = lion_jax.sgd(0.1, 0.5, slot_dtype="int8"), jnp.ones(256)
    run, compiled = (params, optimizer.init(params)), jax.jit(partial(step, optimizer))
    monkeypatch.setattr(jax, "device_get", None)
    with jax.transfer_guard("disallow"):
        for _ in range(2):
            run = jax.tree.map(lambda x: x, compiled(*run, params))
    assert run[1].count == 2


def test_a_boxed_small_slot_names_only_its_own_axes():
    params = {"w": linen.Partitioned(jnp.ones((4, 6)), ("rows", "columns"))}
    optimizer = lion_jax.adafactor()
    _, state = jax.eval_shape(lambda p: optimizer.update(p, optimizer.init(p), p), params)
    names = {name: tree["w"].names for name, tree in state.slots.items()}
    assert names == {"row_var": ("rows",), "col_var": ("columns",)}


@pytest.mark.parametrize(
    ("optimizer", "slots"), [(lion_jax.adafactor(), 3), (optax.adam(0.1, slot_dtype="int8"), 4)]
)
def test_map_params_visits_slots_that_the_shapes_decide(optimizer, slots):
    state = optimizer.init({"w": jnp.ones((16, 16)), "b": jnp.ones(16)})
    mapped = stock.tree.map_params(optimizer, lambda _: "slot", state)
    assert [x for x in jax.tree.leaves(mapped) if isinstance(x, str)] == ["slot"] * slots
