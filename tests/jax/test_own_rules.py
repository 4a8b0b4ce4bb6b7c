"""Rules that users write, and slots that lack some of their parameter's axes."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import lion_jax
from lion_core import NAdam
from lion_core import extend as ex
from tests.support.own_rules import OWN_RULES, Everything, NovoGrad, RowsAndColumns, Signum

from .helpers import assert_same_run, assert_same_tree, draw, problem, reference, train, uneven_run

ONE = {"kernel": (3, 5)}


def name_of(rule):
    return rule._name


@pytest.mark.sampled(2)
@pytest.mark.parametrize("rule", OWN_RULES, ids=name_of)
def test_identical_eagerly_and_under_jit(rule):
    params, stream = problem(shapes=ONE, steps=3)
    optimizer, expected = lion_jax.from_rule(rule), reference(rule, params, stream)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_same_run(train(optimizer, params, stream), expected)
        assert_same_run(train(optimizer, params, stream, jax.jit), expected)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("rule", [Everything(), RowsAndColumns()], ids=name_of)
def test_other_dtypes_with_slots_that_were_set_from_outside(rule):
    def mixed(seed):
        dtypes = ["bfloat16", "float64"] + ["complex64"] * isinstance(rule, Everything)
        return {name: draw(seed, name)["kernel"] for name in dtypes}

    params, stream = mixed(0), [mixed(1), mixed(2)]
    slots, expected = uneven_run(rule, params, stream)
    with jax.enable_x64(True):
        optimizer = lion_jax.from_rule(rule)
        state = optimizer.init(params)
        assert_same_tree(state.slots, rule.init(params).slots)
        actual = train(optimizer, params, stream, jax.jit, state._replace(slots=slots))
    assert_same_run(actual, expected)


def test_small_slots_of_tensors_that_lack_their_axes_or_are_empty():
    rule, (params, stream) = RowsAndColumns(), problem(shapes={"a": (), "b": (0, 3)}, steps=2)
    actual = train(lion_jax.from_rule(rule), params, stream, jax.jit)
    assert_same_run(actual, reference(rule, params, stream))


def test_a_small_slot_with_the_parameters_shape_is_refused():
    optimizer, params = lion_jax.from_rule(RowsAndColumns()), draw(0, shapes=ONE)
    state = optimizer.init(params)
    with pytest.raises(ValueError, match=r"'rows' of 'kernel' has shape \(3, 5\), not \(3,\)"):
        optimizer.update(params, state._replace(slots=state.slots | {"rows": params}), params)


def test_the_state_of_another_users_rule_is_refused_under_jit():
    state = lion_jax.from_rule(Signum()).init(1.0)
    with pytest.raises(ValueError, match=r"belongs to tests\.Signum"):
        jax.jit(lion_jax.from_rule(NovoGrad()).update)(1.0, state, 1.0)


def test_map_params_visits_small_slots():
    optimizer = lion_jax.nadam()
    shapes = optax.tree.map_params(optimizer, jnp.shape, optimizer.init(draw(0)))
    assert shapes.slots["mu_product"] == {"bias": (), "kernel": ()}


@pytest.mark.parametrize("rule", [NAdam(), RowsAndColumns()], ids=name_of)
def test_through_orbax_a_snapshot_and_a_trace(rule, tmp_path):
    params, stream = problem(shapes=ONE, steps=2)
    slots, expected = uneven_run(rule, params, stream)
    optimizer = lion_jax.from_rule(rule)
    blank = optimizer.init(params)
    with lion_jax.record(optimizer, tmp_path / "trace") as recorded:
        params, state = train(recorded, params, stream[:1], state=blank._replace(slots=slots))
    assert len(list(tmp_path.glob("trace/*step*"))) == 1
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        state = checkpointer.restore(tmp_path / "state", blank)
    state, _ = lion_jax.restore(lion_jax.snapshot(state, params, rule), blank, params, rule)
    assert_same_run(train(optimizer, params, stream[1:], state=state), expected)


class Smooth(ex.Rule, name="tests.jax.Smooth"):
    power: float = 1.5

    def update(self, p, g, s):
        return ex.exp(g) * ex.mean(g * p) + ex.log(1 + p * p) + ex.abs(g) ** self.power


def test_means_exp_and_log_have_the_derivatives_of_plain_jax():
    optimizer = lion_jax.from_rule(Smooth())

    def ours(p, g):
        return optimizer.update(g, optimizer.init(p), p)[0]

    def plain(p, g):
        return jnp.exp(g) * jnp.mean(g * p) + jnp.log(1 + p * p) + jnp.abs(g) ** 1.5

    p, g = np.float32([0.5, -1, 2]), np.float32([1, 0, -0.25])
    actual, expected = (jax.jit(jax.jacrev(f, (0, 1)))(p, g) for f in (ours, plain))
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
