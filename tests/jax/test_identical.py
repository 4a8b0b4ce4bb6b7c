"""Every rule reaches the reference's values, however it is run."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lion_jax
from lion_core import SGD, Adam, AdamW, Clip, Lamb, Lion, NoDecay, RMSprop, Schedule
from lion_core._frontend import factory_name
from tests.support.rules import BUILT_IN, SHAPELESS

from .helpers import (
    assert_same_run,
    assert_same_tree,
    draw,
    problem,
    reference,
    step,
    train,
)

EXTREMES = [0, -0.0, 1e-45, -1e-39, 2.0**-126, 1e-37, 1e-20, 1e-7, 6e4, 1e18, np.inf, np.nan]
COSINE = Schedule("cosine", 4, warmup_steps=1, start=0.1)

RECIPES = {
    "lion": Lion(0.01, weight_decay=0.1, caution=True, schedule=COSINE, clip=Clip(value=1.0)),
    "lamb": Lamb(like="timm", no_decay=["bias"], maximize=True),
    "sgd": SGD(momentum=0.9, weight_decay=0.1, like="keras", nesterov=True, clip=Clip(norm=3.0)),
    "adamw": AdamW(amsgrad=True, slot_dtype={"exp_avg": "bfloat16", "exp_avg_sq": "float16"}),
    "rmsprop": RMSprop(like="timm", centered=True, momentum=0.5, no_decay=NoDecay(max_rank=1)),
}


def wide_problem(dtype, extremes=True):
    """One tensor, long enough to be vectorised, with an odd tail and magnitudes of every size."""
    params, stream = problem(dtype, {"w": (203,)})
    rng = np.random.default_rng(0)
    if extremes:
        for tree in [params, *stream]:
            with np.errstate(over="ignore"):
                tree["w"][:100] = rng.choice(EXTREMES, 100).astype(dtype)
    return params, stream


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", SHAPELESS)
def test_each_factory_matches_eagerly_under_jit_and_without_it(name):
    rule = BUILT_IN[name](0.01, weight_decay=0.1)
    optimizer = getattr(lion_jax, factory_name(BUILT_IN[name]))(0.01, weight_decay=0.1)
    params, stream = wide_problem("float32", extremes=name != "Lamb")  # A NaN fills a whole norm.
    expected = reference(rule, params, stream)
    assert np.isfinite(expected[0]["w"][100:]).all()
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_same_run(train(optimizer, params, stream), expected)
        assert_same_run(train(optimizer, params, stream, jax.jit), expected)
        with jax.disable_jit():
            assert_same_run(train(optimizer, params, stream), expected)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64", "complex64", "complex128"])
@pytest.mark.parametrize("kind", [Lion, Lamb])
def test_every_dtype(kind, dtype):
    rule = kind(0.01, weight_decay=0.1)
    params, stream = wide_problem(dtype, extremes=kind is Lion)
    optimizer, expected = lion_jax.from_rule(rule), reference(rule, params, stream)
    with jax.enable_x64(dtype in ("float64", "complex128")):
        assert_same_run(train(optimizer, params, stream, jax.jit), expected)
        if kind is Lion:
            assert_same_run(train(optimizer, params, stream), expected)
            with jax.disable_jit():
                assert_same_run(train(optimizer, params, stream), expected)


@pytest.mark.parametrize("name", RECIPES)
def test_whole_recipes(name):
    params, stream = problem()
    with jax.numpy_dtype_promotion("strict"):
        actual = train(lion_jax.from_rule(RECIPES[name]), params, stream, jax.jit)
    assert_same_run(actual, reference(RECIPES[name], params, stream))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_without_kahan_updates_have_the_parameters_dtype(dtype):
    rule = SGD(0.01, momentum=0.9, kahan=False, slot_dtype=dtype)
    params, stream = wide_problem(dtype)
    with jax.numpy_dtype_promotion("strict"):  # So a wider update could not be applied.
        actual = train(lion_jax.from_rule(rule), params, stream, jax.jit)
    assert_same_run(actual, reference(rule, params, stream))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_several_steps_in_one_compiled_function(dtype):
    rule = Lion(0.003, weight_decay=0.1)
    params, stream = wide_problem(dtype)
    actual = jax.jit(partial(train, lion_jax.from_rule(rule)))(params, stream[:2])
    assert_same_run(actual, reference(rule, params, stream[:2]))


def test_constants_that_the_compiler_folds():
    rule = Adam(0.01, weight_decay=0.1)
    params, stream = wide_problem("float32")
    actual = jax.jit(lambda: train(lion_jax.from_rule(rule), params, stream[:1]))()
    assert_same_run(actual, reference(rule, params, stream[:1]))


def test_mixed_precisions_share_one_global_norm():
    rule = SGD(0.1, clip=Clip(global_norm=1.0))
    dtypes = ["bfloat16", "float32", "float64"]
    params = {dtype: draw(0, dtype)["bias"] for dtype in dtypes}
    stream = [{dtype: draw(seed, "float32")["bias"] for dtype in dtypes} for seed in (1, 2)]
    with jax.enable_x64(True):
        actual = train(lion_jax.from_rule(rule), params, stream, jax.jit)
    assert_same_run(actual, reference(rule, params, stream))


def test_scalars_and_empty_tensors_in_any_nest():
    def nest(tree):
        return (tree["scalar"], None, [{"empty": tree["empty"]}])

    rule = Lamb(0.1, clip=Clip(global_norm=0.5))
    params, stream = problem(shapes={"scalar": (), "empty": (0, 3)})
    params, stream = nest(params), [nest(grads) for grads in stream]
    actual = train(lion_jax.from_rule(rule), params, stream, jax.jit)
    assert_same_run(actual, reference(rule, params, stream))


def test_a_gradient_of_none_leaves_its_tensor_and_slots_alone():
    rule = Lion(0.1, weight_decay=0.1)
    params, stream = problem()
    stream[1]["bias"], stream[2] = None, None
    assert_same_run(
        train(lion_jax.from_rule(rule), params, stream), reference(rule, params, stream)
    )


def test_update_needs_no_parameters_unless_the_rule_reads_them():
    params, (grads, *_) = problem()
    optimizer = lion_jax.adam()
    state = optimizer.init(params)
    assert_same_tree(optimizer.update(grads, state), optimizer.update(grads, state, params))
    updates, new = optimizer.update({**grads, "bias": None}, state)
    assert updates["bias"] is None
    assert new.slots["exp_avg"]["bias"] is state.slots["exp_avg"]["bias"]

    half = draw(0, "bfloat16")
    for needy, its in [(lion_jax.adamw(), params), (lion_jax.lamb(), params), (optimizer, half)]:
        with pytest.raises(ValueError, match=r"call update\(gradients, state, params\)"):
            needy.update(grads, needy.init(its))


def test_late_steps_and_the_count_that_stops():
    rule = Adam(betas=(0.9, 0.9999999))
    params, (grads, *_) = problem()
    optimizer = lion_jax.from_rule(rule)
    for count in (1_234_567, 2**31 - 2):
        state = optimizer.init(params)._replace(count=jnp.int32(count))
        expected = rule.step(params, grads, replace(rule.init(params), count=count))
        assert_same_run(step(optimizer, params, state, grads), expected)
