"""16-bit and frozen parameters inside optax's wrappers, equinox and nnx."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax as stock
import pytest
from flax import nnx

import lion_jax
from lion_core import AdamW, Lion
from lion_jax import optax

from .helpers import assert_same_run, assert_same_tree, draw, problem, reference, step, train

pytestmark = pytest.mark.filterwarnings("error:optax's own code")

PARAMS, STREAM = problem("bfloat16", {"kernel": (3, 5)}, steps=2)
PLAIN = Lion(0.125, like="optax", slot_dtype="bfloat16", kahan=False)
WITHOUT_CARRY = {"drop-in": optax.lion(0.125), "kahan=False": lion_jax.from_rule(PLAIN)}
WITH_CARRY = {"drop-in": optax.lion(0.125, kahan=True), "default": lion_jax.lion(0.125)}
WRAPPERS = {
    "apply_if_finite": lambda inner: stock.apply_if_finite(inner, 3),
    "conditionally_mask": lambda inner: stock.conditionally_mask(inner, lambda at: at >= 0),
    "conditionally_transform": lambda inner: stock.conditionally_transform(
        inner, lambda at: at >= 0
    ),
}


def each(name, table):
    return pytest.mark.parametrize(name, table.values(), ids=table)


@pytest.mark.sampled
@each("wrap", WRAPPERS)
@each("optimizer", WITHOUT_CARRY)
def test_conditional_wrappers(wrap, optimizer):
    actual, _ = train(wrap(optimizer), PARAMS, STREAM, jax.jit)
    assert_same_tree(actual, reference(PLAIN, PARAMS, STREAM)[0])


@each("wrap", WRAPPERS)
@each("optimizer", WITH_CARRY)
def test_with_a_carry_they_say_what_to_pass(wrap, optimizer):
    with pytest.raises(TypeError, match="pass kahan=False, or give it float32 gradients"):
        train(wrap(optimizer), PARAMS, STREAM)


def test_float32_gradients_keep_the_carry_under_a_conditional_wrapper():
    stream = jax.tree.map(lambda x: x.astype("float32"), STREAM)
    actual, state = train(stock.apply_if_finite(lion_jax.lion(1e-3), 3), PARAMS, stream, jax.jit)
    assert_same_run((actual, state.inner_state), reference(Lion(1e-3), PARAMS, stream))


@each("optimizer", WITHOUT_CARRY)
def test_lax_cond_around_an_update(optimizer):
    def update(grads, state, params):
        skip = jax.tree.map(jnp.zeros_like, grads), state
        finite = jnp.isfinite(grads["kernel"]).all()
        return jax.lax.cond(finite, lambda: optimizer.update(grads, state, params), lambda: skip)

    stream = [{"kernel": np.full_like(PARAMS["kernel"], np.inf)}, *STREAM]
    actual, _ = train(optimizer._replace(update=update), PARAMS, stream, jax.jit)
    assert_same_tree(actual, reference(PLAIN, PARAMS, STREAM)[0])


def test_lax_cond_around_a_whole_step_keeps_the_carry():
    def conditional(function):
        return jax.jit(
            lambda p, s, g: jax.lax.cond(s.count >= 0, function, lambda *x: x[:2], p, s, g)
        )

    actual = train(lion_jax.lion(1e-3), PARAMS, STREAM, conditional)
    assert_same_run(actual, reference(Lion(1e-3), PARAMS, STREAM))


def as_stored(number, dtype="bfloat16"):
    return float(np.asarray(number, dtype))


@pytest.mark.parametrize(
    ("dtype", "lost", "rule"),
    [
        ("bfloat16", "b2", {"betas": (as_stored(0.9), 0.999), "eps": as_stored(1e-8)}),
        ("float16", "eps", {"betas": [as_stored(x, "float16") for x in (0.9, 0.999)], "eps": 1e-8}),
    ],
)
def test_an_injected_default_that_rounds_to_0_or_1_is_put_back(dtype, lost, rule):
    params, stream = problem(dtype, {"kernel": (3, 5)}, steps=2)
    ours, theirs = (stock.inject_hyperparams(x.adamw)(0.125) for x in (optax, stock))
    with pytest.warns(UserWarning, match=rf"{lost} has dtype .* hyperparam_dtype=jnp\.float32"):
        start, (actual, _) = ours.init(params), train(ours, params, stream, jax.jit)
    assert_same_tree(start.hyperparams, theirs.init(params).hyperparams)
    rule = AdamW(0.125, weight_decay=as_stored(1e-4, dtype), slot_dtype=dtype, kahan=False, **rule)
    assert_same_tree(actual, reference(rule, params, stream)[0])


@pytest.mark.parametrize("dtype", [None, jnp.float32])
def test_injected_numbers_are_used_as_they_are_stored(dtype):
    inject = stock.inject_hyperparams(lion_jax.lion, hyperparam_dtype=dtype)
    actual, state = train(inject(0.1, weight_decay=0.1), PARAMS, STREAM)
    number = as_stored(0.1, dtype or "bfloat16")
    rule = Lion(number, weight_decay=number)
    assert_same_run((actual, state.inner_state), reference(rule, PARAMS, STREAM))


def test_an_injected_number_that_rounding_has_ruined_names_the_remedy():
    with pytest.raises(ValueError, match=r"b1 must .* hyperparam_dtype=jnp\.float32"):
        stock.inject_hyperparams(lion_jax.adam)(0.1, b1=0.999).init(PARAMS)


@each(
    "optimizer",
    {f"{k} {at}": x for at, t in enumerate([WITHOUT_CARRY, WITH_CARRY]) for k, x in t.items()},
)
def test_tree_map_params_visits_every_slot(optimizer):
    state = optimizer.init(PARAMS)
    mapped = stock.tree.map_params(optimizer, lambda _, name: name, state, {"kernel": "here"})
    expected = [np.ndim(x) == 2 for x in jax.tree.leaves(state)]
    assert [isinstance(x, str) for x in jax.tree.leaves(mapped)] == expected


def test_tree_map_params_tells_models_apart_and_sees_through_injection():
    models = PARAMS, draw(0)
    optimizers = [lion_jax.lion() for _ in models]
    runs = [(tx, tx.init(params)) for tx, params in zip(optimizers, models, strict=True)]
    injected = stock.inject_hyperparams(lion_jax.lion)(0.125)
    for tx, state in [*runs, (injected, injected.init(PARAMS))]:
        mapped = jax.tree.leaves(stock.tree.map_params(tx, lambda _: "slot", state))
        assert [isinstance(x, str) for x in mapped] == [x.ndim > 0 for x in jax.tree.leaves(state)]


def test_tree_map_params_over_a_carry_with_holes():
    params, optimizer = {**PARAMS, "bias": jnp.ones(5)}, lion_jax.lion()
    arguments = optimizer, lambda x, p: x if x is None else p.shape, optimizer.init(params), params
    mapped = stock.tree.map_params(*arguments, is_leaf=lambda x: x is None)
    assert mapped.slots["carry"] == {"bias": None, "kernel": (3, 5)}


class Layer(eqx.Module):
    kernel: jax.Array
    order: jax.Array


def run_equinox(optimizer):
    model = Layer(jnp.asarray(PARAMS["kernel"]), jnp.arange(5))
    state = optimizer.init(eqx.filter(model, eqx.is_array))
    for grads in STREAM:
        updates, state = optimizer.update(Layer(grads["kernel"], None), state, model)
        model = eqx.apply_updates(model, updates)
    return model


@each("optimizer", WITHOUT_CARRY)
def test_equinox(optimizer):
    expected = Layer(reference(PLAIN, PARAMS, STREAM)[0]["kernel"], jnp.arange(5))
    assert_same_tree(run_equinox(optimizer), expected)


@each("optimizer", WITH_CARRY)
def test_equinoxs_apply_updates_with_a_carry_says_what_to_pass(optimizer):
    with pytest.raises(ValueError, match=r"call optax\.apply_updates, or pass kahan=False"):
        run_equinox(optimizer)


@pytest.mark.parametrize("kahan", [False, True])
def test_nnx(kahan):
    model = nnx.Linear(3, 5, use_bias=False, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    model.kernel[...] = PARAMS["kernel"]
    optimizer = nnx.Optimizer(model, optax.lion(0.125, kahan=kahan), wrt=nnx.Param)
    for grads in STREAM:
        optimizer.update(model, jax.tree.map(lambda _, x=grads["kernel"]: x, nnx.state(model)))
    expected, _ = reference(PLAIN.replace(kahan=kahan), PARAMS, STREAM)
    assert_same_tree(model.kernel[...], expected["kernel"])


@pytest.mark.parametrize(
    ("adamw", "dtype", "grad"),
    [
        (lion_jax.adamw, "int8", np.zeros(4, jax.dtypes.float0)),
        (lion_jax.adamw, "float8_e4m3fn", None),
        (optax.adamw, "int8", np.zeros(4, jax.dtypes.float0)),
        (optax.adamw, "float8_e4m3fn", np.zeros(4, "float8_e4m3fn")),
    ],
)
def test_a_quantised_base_stays_as_it_is(adamw, dtype, grad):
    params = {"base": jnp.arange(4).astype(dtype), "lora": jnp.asarray(draw(0)["bias"])}
    grads, optimizer = {"base": grad, "lora": draw(1)["bias"]}, adamw(0.1, weight_decay=0.5)
    new, _ = step(optimizer, params, optimizer.init(params), grads)
    lora, _ = reference(AdamW(0.1, weight_decay=0.5), params["lora"], [grads["lora"]])
    assert_same_tree(new, {"base": params["base"], "lora": lora})
