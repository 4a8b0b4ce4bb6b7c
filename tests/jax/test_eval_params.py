"""`eval_params` needs only the state, however that is wrapped."""

import flax.serialization
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import lion_jax
from lion_core import SGD, Part, Partition
from tests.support.identical import assert_identical
from tests.support.own_rules import Averaged

from .helpers import problem, train

SHAPES = {"bias": (5,), "kernel": (20, 15)}
RULE, MIXED = Averaged(beta=0.5), Partition([Part(Averaged(beta=0.5), "kernel"), SGD(0.5)])


def assert_evaluates_as(rule, tx, dtype="float32"):
    params, stream = problem(dtype, SHAPES, steps=3)
    trained, state = train(tx, params, stream, jax.jit)
    expected = rule.init(params)
    for grads in stream:
        params, expected = rule.step(params, grads, expected)
    expected = rule.eval_params(expected, params)
    assert (expected["kernel"] != params["kernel"]).any()
    state = flax.serialization.from_bytes(tx.init(params), flax.serialization.to_bytes(state))
    for evaluate in (lion_jax.eval_params, jax.jit(lion_jax.eval_params)):
        jax.tree.map(assert_identical, evaluate(state, trained), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rule", "dtype"),
    [(Averaged(beta=0.5, rescale=True, slot_dtype="int8"), "bfloat16"), (MIXED, "float32")],
)
def test_it_gives_the_references_weights(rule, dtype):
    assert_evaluates_as(rule, lion_jax.from_rule(rule), dtype)


def test_within_wrappers():
    inner = optax.inject_hyperparams(lambda lr: lion_jax.from_rule(RULE, learning_rate=lr))(RULE.lr)
    halves = {"kernel": optax.chain(optax.clip(9.0), inner), "bias": lion_jax.sgd(0.5)}
    tx = optax.MultiSteps(optax.partition(halves, {name: name for name in halves}), 1)
    assert_evaluates_as(MIXED, tx)


def test_the_state_of_an_nnx_optimizer():
    model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, lion_jax.from_rule(RULE), wrt=nnx.Param)
    params = nnx.to_pure_dict(nnx.state(model))
    state = RULE.init(params)
    for _ in range(2):
        optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model)))
        params, state = RULE.step(params, jax.tree.map(jnp.ones_like, params), state)
    nnx.update(model, lion_jax.eval_params(optimizer.opt_state, nnx.state(model, nnx.Param)))
    jax.tree.map(
        assert_identical, nnx.to_pure_dict(nnx.state(model)), RULE.eval_params(state, params)
    )


def test_numbers_are_no_part_of_the_states_structure():
    rules = RULE, Averaged(lr=1.0, beta=0.25, weight_decay=0.1)
    states = (lion_jax.from_rule(rule).init(jnp.ones(2)) for rule in rules)
    assert len(set(map(jax.tree.structure, states))) == 1


def test_other_rules_evaluate_their_parameters():
    params = {"w": jnp.ones(2)}
    state = lion_jax.adam().init(params)
    assert lion_jax.eval_params(state, params) is params
    with pytest.raises(TypeError, match=r"call eval_params\(state, params\)"):
        lion_jax.eval_params(params, state)
