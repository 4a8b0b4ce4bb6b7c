"""16-bit parameters lose no small step: in the drop-ins, in chains, and under injection."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax as stock
import pytest

import lion_jax
from lion_core import SGD, Adadelta, Adafactor, Adagrad, AdamW, Lion, Muon, Part, Partition, RMSprop
from lion_jax import optax

from .helpers import assert_same_tree, draw, problem, reference, run_python, step, train

pytestmark = pytest.mark.filterwarnings("error:optax's own code")

ONE = {"kernel": (3, 5)}
#: Equal weights with equal gradients stay equal, so these differ a little.
GRADS = np.linspace(1, 2, 128, endpoint=False)


def after(steps, optimizer, dtype, grads=GRADS):
    """From weights of 1. A scan refuses a state that changes its structure or dtypes."""
    params, grads = jnp.ones(grads.shape, dtype), jnp.asarray(grads, dtype)
    run = params, optimizer.init(params)
    return jax.lax.scan(lambda run, _: (step(optimizer, *run, grads), None), run, length=steps)[0]


def mean(x):
    return np.asarray(x, float).mean()


def in_place(optimizer):
    return lambda _: jax.jit(lambda p, s, g: lion_jax.step(optimizer, g, s, p))


MUON = Part(Muon(0.01, ns_steps=1, like="optax", out_axes=1), min_rank=2)
RULES = {
    "adamw": (optax.adamw(0.01), AdamW(0.01, like="optax")),
    "sgd": (optax.sgd(0.01), SGD(0.01)),
    "momentum": (optax.sgd(lambda _: 0.125, 0.9), SGD(0.125, 0.9)),
    "rmsprop": (optax.rmsprop(0.01, centered=True), RMSprop(0.01, centered=True, like="optax")),
    "adagrad": (optax.adagrad(0.01), Adagrad(0.01, like="optax")),
    "adadelta": (optax.adadelta(0.5), Adadelta(0.5, like="optax")),
    "adafactor": (
        optax.adafactor(0.01, 2),
        Adafactor(0.01, min_dim_size_to_factor=2, like="optax"),
    ),
    "muon": (optax.contrib.muon(0.01, ns_steps=1), Partition([MUON])),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", RULES)
def test_a_drop_in_rounds_as_the_reference_does(name, dtype):
    (optimizer, rule), (params, stream) = RULES[name], problem(dtype, ONE)
    expected, _ = reference(rule.replace(kahan=False, slot_dtype=dtype), params, stream)
    for wrap in (jax.jit, in_place(optimizer)):
        assert_same_tree(train(optimizer, params, stream, wrap)[0], expected)


@pytest.mark.parametrize(
    "optimizer", [optax.sgd(1e-3 / 1.5), optax.adamw(1e-3)], ids=["sgd", "adamw"]
)
def test_a_constant_gradient_moves_the_weights(optimizer):
    assert mean(after(200, optimizer, "bfloat16")[0]) == pytest.approx(0.8, abs=0.01)


@pytest.mark.parametrize("own", [{}, pytest.param({"kahan": True}, marks=pytest.mark.slow)])
def test_a_second_moment_does_not_stick(own):
    _, state = after(5000, optax.adam(1e-5, **own), "bfloat16")
    assert mean(state[0].nu) == pytest.approx(mean(GRADS**2) * (1 - 0.999**5000), rel=0.02)


def test_float16_keeps_a_second_moment_that_would_underflow():
    def moved(dtype):
        stream = [np.asarray([x], "float16").astype(dtype) for x in (1e-3, 0)]
        return float(train(optax.adamw(1e-2), np.ones(1, dtype), stream)[0][0])

    assert moved("float16") == pytest.approx(moved("float32"), abs=2**-10)


@pytest.mark.parametrize("name", ["sgd", "rmsprop", "adagrad", "adadelta"])
def test_a_count_takes_the_place_of_an_empty_state_and_only_where_it_is_needed(name):
    ours, theirs = getattr(optax, name)(0.1), getattr(stock, name)(0.1)
    assert_same_tree(ours.init(draw(0)), theirs.init(draw(0)))
    params = draw(0, "bfloat16")
    state = ours.init(params)
    assert_same_tree(state[:-1], theirs.init(params)[:-1])
    assert_same_tree(state[-1], np.uint32(0))
    assert_same_tree(stock.tree.map_params(ours, lambda x: x, state), state)
    jax.eval_shape(theirs.update, params, state, params)


def test_multi_steps_may_not_keep_optaxs_float16_second_moment():
    ours, theirs = (stock.MultiSteps(x.adam(0.1), 2) for x in (optax, stock))
    params = draw(0, "float16", ONE)
    with pytest.raises(TypeError, match="cast_like"):
        ours.update(params, theirs.init(params), params)
    state = stock.tree.cast_like(theirs.init(params), ours.init(params))
    assert_same_tree(state, ours.init(params))


def test_a_quantised_base_beside_a_count_is_not_taken_for_codes():
    params = {"base": np.zeros(256, "int8"), "count": np.ones(2, "bfloat16")}
    grads = params | {"base": np.zeros(256, jax.dtypes.float0)}
    chain = optax.chain(optax.sgd(0.5, 0.5), stock.identity())
    assert train(chain, params, [grads] * 2)[0]["count"].tolist() == [-0.25, -0.25]


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", ["adafactor", "adagrad", "adamw", "lamb", "rmsprop", "yogi"])
def test_no_default_differs_from_optaxs_in_bfloat16(name):
    params, grads = jnp.ones(64, "bfloat16"), jnp.full(64, 1e-4, "bfloat16")
    tx = getattr(stock, name)(1.0)
    expected, _ = tx.update(grads, tx.init(params), params)
    ours = getattr(optax, name)(1.0, rounding="nearest")
    assert mean(ours.update(grads, ours.init(params), params)[0]) == pytest.approx(
        mean(expected), rel=0.02
    )


def test_a_snapshot_keeps_that_count():
    optimizer, rule = optax.sgd(0.01), SGD(0.01, like="optax", kahan=False)
    params, state = train(optimizer, *problem("bfloat16", ONE, 3))
    snap = lion_jax.snapshot(state, params, rule)
    assert snap.count == 3
    assert_same_tree(lion_jax.restore(snap, optimizer.init(params), params, rule)[0], state)


@pytest.mark.parametrize("grad_dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("optimizer", [optax.adam(0.1), optax.sgd(0.1), optax.sgd(0.1, 0.9)])
def test_16_bit_parameters_must_be_given(optimizer, grad_dtype):
    with pytest.raises(ValueError, match=r"update\(gradients, state, params\).*nearest"):
        optimizer.update(draw(1, grad_dtype), optimizer.init(draw(0, "bfloat16")))


@pytest.mark.parametrize("optimizer", [optax.adam(0.1), optax.sgd(0.1, 0.9)])
def test_float32_parameters_need_not_be_whatever_their_gradients(optimizer):
    params, grads = draw(0, shapes=ONE), draw(1, "bfloat16", ONE)
    state = optimizer.init(params)
    assert_same_tree(optimizer.update(grads, state), optimizer.update(grads, state, params))


LATER = {
    "scale": stock.scale(16),
    "shrink": stock.scale(0.25),
    "trace": stock.trace(0.9),
    "apply_every": stock.apply_every(4),
}
FIRST = {
    "carry": lion_jax.adam,
    "drop-in": optax.adam,
    "accumulated": lambda lr: stock.MultiSteps(lion_jax.adam(lr), 2),
    "conditional": lambda lr: stock.apply_if_finite(optax.adam(lr), 3),
    "nested": lambda lr: optax.chain(stock.clip(9), stock.masked(optax.sgd(lr), True)),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("later", LATER)
@pytest.mark.parametrize("first", FIRST)
def test_a_chain_follows_float32(first, later):
    chain = stock.chain(FIRST[first](1e-3 if later != "scale" else 1e-4), LATER[later])
    narrow, wide = (mean(after(100, chain, x)[0]) for x in ("bfloat16", "float32"))
    assert narrow == pytest.approx(wide, abs=2**-8)
    assert wide < 1 - 3 * 2**-8


@pytest.mark.parametrize("kahan", [False, True])
def test_with_nothing_to_change_it_has_the_rules_values(kahan):
    rule, (params, stream) = Lion(1e-3, kahan=kahan), problem("bfloat16", ONE)
    tx = lion_jax.from_rule(rule)
    members = ("ours", tx._replace(update=jax.jit(tx.update))), ("nothing", stock.scale(1))
    actual, state = train(optax.named_chain(*members), params, stream)
    expected, its_state = reference(rule, params, stream)
    assert_same_tree((actual, state["ours"].slots), (expected, its_state.slots))


def test_a_chain_that_was_imported_before_us_rounds_at_its_end_too():
    program = """
from optax import apply_updates, chain, scale
import jax, lion_jax
tx, ones = chain(lion_jax.sgd(2.0**-8), scale(0.25)), jax.numpy.ones(1, "bfloat16")
params, state, update = ones, tx.init(ones), jax.jit(tx.update)
for _ in range(8):
    updates, state = update(ones, state, params)
    params = apply_updates(params, updates)
print(float(params[0]))
"""
    assert float(run_python("-c", program)) == 1 - 2**-7


def test_later_members_may_take_other_tensors_or_freeze_them():
    rule, (params, stream) = Lion(1e-3), problem("bfloat16", {"a": (3, 5), "b": (3, 5), "c": ()})

    def only(names, tx):
        return stock.masked(tx, {key: key in names for key in params})

    ours = lion_jax.from_rule(rule)
    optimizer = stock.chain(only("ac", ours), only("b", ours), only("c", stock.set_to_zero()))
    expected = reference(rule, params, stream)[0] | {"c": params["c"]}
    assert_same_tree(train(optimizer, params, stream)[0], expected)


def test_optaxs_own_members_are_left_as_they_are():
    members, run = (stock.scale_by_adam(), stock.scale(-1e-3)), problem("bfloat16", ONE)
    assert_same_tree(train(stock.chain(*members), *run), train(stock.adam(1e-3), *run))


@pytest.mark.filterwarnings("error")
def test_injection_keeps_optaxs_state_and_the_callers_numbers():
    params, stream = problem("bfloat16", ONE)
    ours, theirs = (x.inject_hyperparams(x.adamw)(0.01, b2=0.9995) for x in (optax, stock))
    assert_same_tree(state := ours.init(params), theirs.init(params))
    state.hyperparams["learning_rate"] = jnp.bfloat16(0.125)
    rule = AdamW(0.125, (0.9, 0.9995), like="optax", slot_dtype="bfloat16", kahan=False)
    actual, _ = train(ours, params, stream, jax.jit, state)
    assert_same_tree(actual, reference(rule, params, stream)[0])


@pytest.mark.parametrize("how", ["number", "schedule", "injected"])
def test_a_partitions_learning_rate_is_its_first_parts(how):
    factory = partial(lion_jax.from_rule, Partition([Part(SGD(0.5), min_rank=2), SGD(0.125)]))
    optimizer = {
        "number": lambda: factory(learning_rate=0.25),
        "schedule": lambda: factory(learning_rate=lambda _: 0.25),
        "injected": lambda: optax.inject_hyperparams(factory)(learning_rate=0.25),
    }[how]()
    ones = {"kernel": jnp.ones((1, 1)), "bias": jnp.ones(1)}
    params, state = train(optimizer, ones, [ones])
    assert (params["kernel"].item(), params["bias"].item()) == (0.75, 1 - 0.0625)
    if how == "injected":
        assert lion_jax.snapshot(state, params, factory.args[0]).rule.lr == 0.25


@pytest.mark.sampled(1)
@pytest.mark.parametrize("make", [lion_jax.prodigy, lion_jax.schedule_free_adamw])
def test_a_rule_that_reads_its_carry_sees_it_before_another_member(make):
    ends = []
    for tx in (make(), optax.chain(make(), optax.scale(1.0))):
        params = jnp.linspace(1, 2, 40, dtype="bfloat16")
        state, update = tx.init(params), jax.jit(tx.update)
        for _ in range(20):
            updates, state = update(params, state, params)
            params = optax.apply_updates(params, updates)
        ends.append(jax.tree.leaves((params, state)))
    for alone, chained in zip(*ends, strict=True):
        np.testing.assert_array_equal(alone, chained)
