"""Under JAX's own transformations: scan, vmap, grad and donation."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lion_jax
from lion_core import Clip, Lamb
from lion_core import extend as ex

from .helpers import assert_same_run, in_own_jit, problem, reference, step, train

ONE = {"w": (3, 5)}
#: Integer norms per tensor and over all, and a bias correction: what a transformation may break.
RULE = Lamb(0.01, weight_decay=0.1, clip=Clip(global_norm=1.0))


def scanned(optimizer, params, stream):
    stacked = jax.tree.map(lambda *steps: jnp.stack(steps), *stream)
    start = (params, optimizer.init(params))
    return jax.lax.scan(lambda run, grads: (step(optimizer, *run, grads), None), start, stacked)[0]


def test_scan_carries_16_bit_state():
    params, stream = problem("bfloat16", ONE)
    actual = scanned(lion_jax.from_rule(RULE), params, stream)
    assert_same_run(actual, reference(RULE, params, stream))


def test_vmap_over_a_scan_with_a_learning_rate_for_each_model():
    params, stream = problem(shapes=ONE)
    lrs = np.float32([0.01, 0.1])

    def run(lr):
        return scanned(lion_jax.from_rule(RULE, learning_rate=lr), params, stream)

    both = jax.jit(jax.vmap(run))(lrs)
    for at, lr in enumerate(lrs):
        actual = jax.tree.map(lambda x, at=at: np.asarray(x)[at], both)
        assert_same_run(actual, reference(RULE.replace(lr=lr), params, stream))


def test_grad_through_a_scan_keeps_the_values_and_has_the_derivatives_of_optax():
    params, stream = problem(shapes=ONE)
    stream[1]["w"][0] = 0  # Where a flush's own derivative is 0.

    def ours(lr, b1):
        return lion_jax.lamb(lr, b1, weight_decay=0.1, clip=RULE.clip)

    def stock(lr, b1):
        return optax.chain(optax.clip_by_global_norm(1.0), optax.lamb(lr, b1, weight_decay=0.1))

    def derivatives(factory):
        def outcome(hypers, params, stream):
            run = scanned(factory(*hypers), params, stream)
            return jnp.sum(run[0]["w"] * np.arange(5.0)), run

        return jax.jit(jax.grad(outcome, (0, 1, 2), has_aux=True))((0.01, 0.9), params, stream)

    (actual, run), (expected, _) = derivatives(ours), derivatives(stock)
    assert_same_run(run, reference(RULE, params, stream))
    for found, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-4 * np.abs(wanted).max())


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("optimizer", "dtype", "slope"),
    [
        pytest.param(lion_jax.sgd(0.5), "float32", -0.5, id="flush"),
        pytest.param(lion_jax.sgd(0.5), "bfloat16", -0.5, id="rounding to 16 bits"),
        pytest.param(lion_jax.sgd(0.5, clip=Clip(norm=1.0)), "float32", -0.5, id="norm"),
        pytest.param(lion_jax.rmsprop(0.5, eps=0.25), "float32", -2, id="root"),
        pytest.param(lion_jax.lion(0.5), "float32", 0, id="sign"),
    ],
)
def test_derivatives_at_a_gradient_of_zero(optimizer, dtype, slope):
    def moved(grads):
        return train(optimizer, jnp.ones(2, dtype), [grads])[0].sum()

    assert jax.jit(jax.grad(moved))(jnp.zeros(2, dtype)).tolist() == [slope, slope]


class Curved(ex.Rule, name="tests.jax.Curved"):
    lr: float = 0.5

    def update(self, p, g, s):
        return ex.exp(self.lr) * ex.log(g) + ex.log(self.lr) * ex.exp(g) + ex.mean(g) ** self.lr


def test_exp_log_and_mean_have_derivatives_for_elements_and_for_hyperparameters():
    def ours(lr, g):
        return train(lion_jax.from_rule(Curved(), learning_rate=lr), jnp.ones(2), [g])[0].sum()

    def plain(lr, g):
        return jnp.sum(jnp.exp(lr) * jnp.log(g) + jnp.log(lr) * jnp.exp(g) + g.mean() ** lr)

    found, wanted = (jax.jit(jax.grad(f, (0, 1)))(0.3, jnp.array([0.7, 3])) for f in (ours, plain))
    np.testing.assert_allclose(np.hstack(found), np.hstack(wanted), rtol=1e-5)


@pytest.mark.parametrize(
    "optimizer",
    [
        pytest.param(lion_jax.lion(optax.cosine_decay_schedule(1, 9), weight_decay=0.1), id="lion"),
        pytest.param(lion_jax.adamw(clip=RULE.clip), id="adamw"),
        pytest.param(lion_jax.adagrad(weight_decay=0.1), id="adagrad"),
    ],
)
def test_a_donated_step_needs_no_memory_of_its_own(optimizer):
    params = {"w": jnp.ones((512, 512))}
    grads, state = {"w": jnp.ones((512, 512))}, optimizer.init(params)
    donating = jax.jit(partial(step, in_own_jit(optimizer)), donate_argnums=(0, 1))
    compiled = donating.lower(params, state, grads).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 0.01 * grads["w"].nbytes
    compiled(params, state, grads)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves((params, state)))


def test_lamb_holds_one_temporary_for_all_its_sums():
    params, optimizer = jax.ShapeDtypeStruct((512, 512), "float32"), lion_jax.from_rule(RULE)
    donating = jax.jit(partial(step, in_own_jit(optimizer)), donate_argnums=(0, 1))
    compiled = donating.lower(params, optimizer.init(params), params).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1.01 * 4 * params.size


def test_state_keeps_its_types_so_a_step_compiles_once():
    optimizer = lion_jax.adam(mu_dtype="bfloat16")
    params = {"weak": 1.0, "half": jnp.ones(2, "bfloat16")}
    state = jax.eval_shape(optimizer.init, params)
    assert jax.eval_shape(partial(step, optimizer), params, state, params)[1] == state
