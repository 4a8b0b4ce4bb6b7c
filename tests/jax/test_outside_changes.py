"""What training code and optax's wrappers do to a state between updates."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lion_jax
from lion_core import Adam, AdamW, Clip, Lamb, Lion, Schedule

from .helpers import assert_same_run, assert_same_tree, problem, reference, step, train

ONE = {"kernel": (3, 5)}
OVERSHOOT = -1e-12
WRAPS = pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["eager", "jit"])


@pytest.mark.sampled
@WRAPS
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_zeroed_state_is_a_fresh_one(dtype, wrap):
    rule = Adam(0.1, schedule=Schedule(warmup_steps=3, start=0.5))
    optimizer, (params, stream) = lion_jax.from_rule(rule), problem(dtype, ONE, 2)
    zeroed = jax.tree.map(jnp.zeros_like, train(optimizer, params, stream, wrap)[1])
    assert_same_run(train(optimizer, params, stream, wrap, zeroed), reference(rule, params, stream))


def test_a_zeroed_state_is_still_not_another_rules():
    params, _ = problem(shapes=ONE)
    zeroed = jax.tree.map(jnp.zeros_like, lion_jax.yogi().init(params))
    with pytest.raises(ValueError, match="belongs to Yogi"):
        lion_jax.adam().update(params, zeroed)


def test_a_snapshot_is_restored_into_zeros():
    rule, (params, stream) = Adam(0.1), problem(shapes=ONE)
    optimizer = lion_jax.from_rule(rule)
    halfway, state = train(optimizer, params, stream[:2])
    snap = lion_jax.snapshot(state, halfway, rule)
    state, _ = lion_jax.restore(snap, jax.tree.map(jnp.zeros_like, state), halfway, rule)
    actual = train(optimizer, halfway, stream[2:], state=state)
    assert_same_run(actual, reference(rule, params, stream))


def falling(count):
    return jnp.where(count < 1, 0.0, OVERSHOOT)


@WRAPS
def test_an_injected_lr_that_was_rounded_below_zero_takes_optaxs_step(wrap):
    ours, stock = (
        train(optax.inject_hyperparams(factory)(falling), 0.0, [1.0, 1.0], wrap)[0]
        for factory in (lion_jax.sgd, optax.sgd)
    )
    assert ours == stock == np.float32(1e-12)


def test_so_does_an_injected_weight_decay():
    optimizer = optax.inject_hyperparams(lion_jax.lion)(2.0**40, weight_decay=falling)
    assert train(optimizer, 1.0, [0.0, 0.0])[0] == pytest.approx(1 + 2.0**40 * 1e-12)


@pytest.mark.filterwarnings("error:the restored run")
@pytest.mark.parametrize("injected", [False, True])
def test_snapshot_restore_and_record_at_the_end_of_such_a_schedule(injected, tmp_path):
    rule, (params, stream) = Lion(), problem(shapes=ONE, steps=2)
    if injected:
        optimizer, options = optax.inject_hyperparams(lion_jax.lion)(jnp.float32(OVERSHOOT)), {}
        recorded = lion_jax.record(optimizer, tmp_path, rule)
    else:
        optimizer, options = lion_jax.lion(falling), {"learning_rate": falling}
        recorded = lion_jax.record(optimizer, tmp_path)
    params, state = train(recorded, params, stream)
    jax.effects_barrier()
    assert len(list(tmp_path.glob("*step*"))) == 2
    snap = lion_jax.snapshot(state, params, rule, **options)
    assert snap.rule.lr == 0
    restored, _ = lion_jax.restore(snap, optimizer.init(params), params, rule, **options)
    assert_same_tree(restored, state)


def test_record_follows_a_weight_decay_that_ends_below_zero(tmp_path):
    recorded = lion_jax.record(lion_jax.lion(0.5, weight_decay=falling), tmp_path)
    assert train(recorded, jnp.ones(2), [jnp.ones(2)] * 2)[0].tolist() == [0, 0]
    jax.effects_barrier()
    assert len(list(tmp_path.glob("*step*"))) == 2


@pytest.mark.parametrize("reset_state", [False, True])
def test_inside_lookahead_and_before_an_ema(reset_state):
    def wrapped(factory):
        inner = optax.chain(factory(0.25, 0.5), optax.ema(0.5, debias=False))
        return optax.lookahead(inner, 2, 0.5, reset_state)

    params = optax.LookaheadParams.init_synced(jnp.float32([1, -2]))
    ours, stock = (
        train(wrapped(factory), params, [jnp.float32([1, 2])] * 5, jax.jit)[0]
        for factory in (lion_jax.sgd, optax.sgd)
    )
    assert_same_tree(ours, stock)


def test_a_snapshot_looks_through_lookahead_and_says_what_it_leaves_out():
    rule, (start, stream) = Adam(0.1), problem(shapes=ONE, steps=2)
    optimizer = optax.lookahead(lion_jax.from_rule(rule), 3, 0.5)
    params, state = train(optimizer, optax.LookaheadParams.init_synced(start), stream)
    with pytest.warns(UserWarning, match=r"pass averages=params.slow"):
        lion_jax.snapshot(state, params.fast, rule)
    snap = lion_jax.snapshot(state, params.fast, rule, averages=params.slow)
    fresh = optimizer.init(params), params.fast, rule
    restored, _, slow = lion_jax.restore(snap, *fresh, averages=params.fast)
    assert_same_tree((restored, slow), (state, params.slow))
    assert_same_run((params.fast, restored.fast_state), reference(rule, start, stream))


COSINE = optax.cosine_decay_schedule(1e-3, 10)


@pytest.mark.parametrize(
    ("optimizer", "argument"),
    [
        (optax.adamw(COSINE), "learning_rate"),
        (optax.inject_hyperparams(optax.adamw)(COSINE), "learning_rate"),
        (optax.inject_hyperparams(lion_jax.adamw)(1e-3, b1=COSINE, like="optax"), "b1"),
        (optax.adamw(1e-3, weight_decay=COSINE), "weight_decay"),
    ],
)
def test_a_schedule_that_the_rule_lacks_is_reported(optimizer, argument):
    rule, (params, _) = AdamW(1e-3, like="optax"), problem(shapes=ONE)
    state = optimizer.init(params)
    with pytest.warns(UserWarning, match=f"optax schedules {argument}, but the rule"):
        snap = lion_jax.snapshot(state, params, rule)
    with pytest.warns(UserWarning, match=f"optax schedules {argument}, but the rule"):
        lion_jax.restore(snap, state, params, rule)


@pytest.mark.filterwarnings("error")
def test_a_schedule_that_was_stated_is_not_reported():
    rule, (params, _) = AdamW(1e-3, like="optax"), problem(shapes=ONE)
    state = optax.adamw(COSINE).init(params)
    snap = lion_jax.snapshot(state, params, rule, learning_rate=COSINE)
    lion_jax.restore(snap, state, params, rule.replace(schedule=Schedule("cosine", 10)))


def test_tracing_leaves_no_tracer_behind():
    rule = Lamb(0.1, clip=Clip(global_norm=1.0), slot_dtype="float16")  # No other test compiles it.
    optimizer, (params, stream) = lion_jax.from_rule(rule), problem(shapes=ONE, steps=1)
    with jax.checking_leaks():
        state = jax.eval_shape(optimizer.init, params)
        jax.eval_shape(partial(step, optimizer), params, state, params)
    assert_same_run(train(optimizer, params, stream), reference(rule, params, stream))
