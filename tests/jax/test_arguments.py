"""optax's spelling of a rule, and the errors for what does not fit."""

import inspect
from pkgutil import resolve_name

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lion_jax
from lion_core import SGD, Adam, Lamb, Lion, RMSprop
from lion_core._frontend import OPTAX_SLOT_DTYPES, factory_name
from lion_core._util.checks import DEFAULT
from tests.support.rules import BUILT_IN, SHAPELESS

from .helpers import assert_same_run, assert_same_tree, draw, problem, reference, train

OUR_NAMES = {"learning_rate": "lr", "b1": "betas", "b2": "betas"}
OUR_NAMES |= {"estim_lr0": "d0", "estim_lr_coef": "d_coef"}
RMSPROP_NAMES = {
    "decay": "alpha",
    "initial_scale": "initial_accumulator_value",
    "eps_in_sqrt": "eps_in_root",
    "weight_decay_mode": "decay",
}


def rule_of(optimizer):
    return optimizer.init.__self__.rule


@pytest.mark.parametrize("name", SHAPELESS)
def test_a_factory_takes_every_setting_and_starts_as_optax_does(name):
    factory = getattr(lion_jax, factory_name(BUILT_IN[name]))
    ours = inspect.signature(factory).parameters
    names = OUR_NAMES | (RMSPROP_NAMES if name == "RMSprop" else {}) | {"b3": "betas"}
    settings = {names.get(n, n) for n, about in ours.items() if about.default is DEFAULT}
    assert settings - OPTAX_SLOT_DTYPES.keys() == set(BUILT_IN[name]._settings())
    assert rule_of(factory()) == BUILT_IN[name]()
    assert isinstance(factory(), optax.GradientTransformationExtraArgs)

    stock = list(
        inspect.signature(resolve_name(BUILT_IN[name].dialects["optax"].optimizer)).parameters
    )
    *positional, last = [n for n, about in ours.items() if about.kind != about.KEYWORD_ONLY]
    assert (positional, last) == (stock[: len(positional)], "weight_decay")
    assert len(positional) >= 3


@pytest.mark.parametrize(
    ("optimizer", "rule"),
    [
        (lion_jax.lion(0.1, b2=0.5, like="optax"), Lion(0.1, (0.9, 0.5), 1e-3)),
        (lion_jax.lion(like="optax", weight_decay=0), Lion()),
        (lion_jax.adam(mu_dtype=jnp.bfloat16), Adam(slot_dtype={"exp_avg": "bfloat16"})),
        (lion_jax.adam(mu_dtype=None, slot_dtype="float16"), Adam(slot_dtype="float16")),
        (lion_jax.sgd(0.1, None, accumulator_dtype="bfloat16"), SGD(0.1)),
        (
            lion_jax.sgd(0.1, 0.9, True, "bfloat16"),
            SGD(0.1, 0.9, nesterov=True, slot_dtype={"momentum_buffer": "bfloat16"}),
        ),
        (
            lion_jax.rmsprop(0.1, 0.8, 1e-3, 1.0, True, weight_decay_mode="decoupled"),
            RMSprop(
                0.1, 0.8, 1e-3, initial_accumulator_value=1.0, eps_in_root=True, decay="decoupled"
            ),
        ),
        (lion_jax.from_rule(Lion(0.1), learning_rate=0.2), Lion(0.2)),
    ],
)
def test_arguments_resolve(optimizer, rule):
    assert rule_of(optimizer) == rule


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: lion_jax.lion(-1), ValueError, "learning_rate must be finite and at least 0"),
        (lambda: lion_jax.lion(jnp.float32(np.nan)), ValueError, "learning_rate must be finite"),
        (lambda: lion_jax.lion(jnp.ones(2)), ValueError, "learning_rate must be a scalar"),
        (lambda: lion_jax.lion(None), TypeError, "learning_rate must be a number"),
        (lambda: lion_jax.lion(jnp.array(True)), TypeError, "learning_rate must be a number"),
        (lambda: lion_jax.adam(b2=1.0), ValueError, r"b2 must lie in \[0, 1\)"),
        (lambda: lion_jax.adam(b1=jnp.float32(2)), ValueError, "b1 must lie"),
        (lambda: lion_jax.rmsprop(decay=2), ValueError, "^decay must lie"),
        (lambda: lion_jax.rmsprop(weight_decay_mode="x"), ValueError, "weight_decay_mode must be"),
        (lambda: lion_jax.adam(nesterov=True), TypeError, "nesterov"),
        (lambda: lion_jax.adam(like="caffe"), ValueError, "known ones are 'torch', 'optax'"),
        (lambda: lion_jax.adam(mu_dtype=jnp.int16), TypeError, "mu_dtype must be int8, bf"),
        (lambda: lion_jax.adam(mu_dtype="float16", slot_dtype="float16"), ValueError, "either"),
        (lambda: lion_jax.lion(lambda _: 1, decay_scale="relative"), ValueError, "reference_lr"),
        (lambda: lion_jax.from_rule("Lion"), TypeError, "rule must be a rule of lion_core"),
        (lambda: lion_jax.from_rule(SGD(), learning_rate=-1), ValueError, "learning_rate must"),
        (
            lambda: lion_jax.from_rule(SGD(), learning_rate=jnp.float32(np.inf)),
            ValueError,
            "learning_rate must",
        ),
        (lambda: train(lion_jax.sgd(), {"n": 1}, [{"n": 1.0}]), TypeError, "'n' has dtype int32"),
        (lambda: lion_jax.sgd().init({"f": print}), TypeError, "parameter 'f'"),
        (lambda: lion_jax.sgd(no_decay=["gain"]).init(draw(0)), ValueError, "matches none"),
        (lambda: lion_jax.sgd(no_decay=["b"]).init(1.0), ValueError, "parameters have none"),
        (lambda: lion_jax.sgd(mask={"bias": True}).init(draw(0)), ValueError, "'kernel' is miss"),
        (lambda: lion_jax.sgd(mask=0.5).init(draw(0)), TypeError, "mask of 'bias' must be True"),
        (lambda: lion_jax.sgd(lambda _: jnp.ones(2)).init(1.0), ValueError, "schedule must be a"),
    ],
)
def test_bad_arguments(build, error, message):
    with pytest.raises(error, match=message):
        build()


PARAMS = draw(0)
STATE = lion_jax.adam().init(PARAMS)


def with_slot(**changes):
    return STATE._replace(slots={**STATE.slots, "exp_avg": {**PARAMS, **changes}})


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    ("grads", "state", "error", "message"),
    [
        ({"bias": PARAMS["bias"]}, STATE, ValueError, "the gradients .* 'kernel' is missing"),
        ({**PARAMS, "gain": 1.0}, STATE, ValueError, "'gain' is extra"),
        (PARAMS["bias"], STATE, ValueError, "a single array is extra"),
        ({**PARAMS, "kernel": np.ones(5)}, STATE, ValueError, r"of 'kernel' has shape \(5,\)"),
        ({**PARAMS, "bias": np.arange(5)}, STATE, TypeError, "gradient of 'bias' has dtype int"),
        (draw(0, "complex64"), STATE, TypeError, "gradient of 'bias' has dtype complex64"),
        (PARAMS, with_slot(bias=np.ones(1)), ValueError, "slot 'exp_avg' of 'bias' has shape"),
        (PARAMS, with_slot(**draw(0, "float16")), TypeError, "of 'bias' has dtype float16"),
        (PARAMS, with_slot(bias=None), ValueError, "no slot 'exp_avg' for 'bias'"),
        (PARAMS, with_slot(gain=1.0), ValueError, "slot 'exp_avg' .* 'gain' is extra"),
        (PARAMS, STATE._replace(count=np.zeros(2, int)), ValueError, "count must be a scalar"),
        (PARAMS, STATE._replace(count=0.0), TypeError, "count must be an int32"),
        (PARAMS, lion_jax.adam(amsgrad=True).init(PARAMS), ValueError, "state has the slots"),
        (PARAMS, lion_jax.yogi().init(PARAMS), ValueError, "belongs to Yogi, not to Adam"),
        (PARAMS, optax.adam(0.1).init(PARAMS), TypeError, "state must come from"),
    ],
)
def test_gradients_and_state_that_do_not_fit(wrap, grads, state, error, message):
    with pytest.raises(error, match=message):
        wrap(lion_jax.adam().update)(grads, state, PARAMS)


@pytest.mark.parametrize(
    "mask",
    [
        {"layer": {"bias": False, "kernel": True}},
        lambda params: jax.tree.map(lambda x: np.bool_(x.ndim > 1), params),
        {"layer": {"bias": jnp.array(False), "kernel": jnp.array(True)}},
    ],
)
def test_mask_zeroes_the_decay_and_keeps_the_trust_ratio(mask):
    params, stream = jax.tree.map(lambda x: {"layer": x}, problem(), is_leaf=is_dict)
    rule = Lamb(0.1, weight_decay=0.5)
    actual = train(lion_jax.from_rule(rule, mask=mask), params, stream)
    expected = reference(rule.replace(no_decay="layer/bias", trust_ratio="always"), params, stream)
    assert_same_run(actual, expected)


def test_mask_may_cover_a_whole_branch():
    params, stream = jax.tree.map(lambda x: [x, x], problem(), is_leaf=is_dict)
    actual, _ = train(lion_jax.lion(0.1, weight_decay=0.5, mask=[True, False]), params, stream)
    rule = Lion(0.1, weight_decay=0.5, no_decay="^1/")
    assert_same_tree(actual, reference(rule, params, stream)[0])


def is_dict(node):
    return isinstance(node, dict)
