"""Signatures, configs, and the errors for bad arguments and gradients."""

import inspect
import json
from pkgutil import resolve_name

import keras
import numpy as np
import pytest
import tensorflow as tf

import lion_core
import lion_tf
from lion_core import Clip, NoDecay, Schedule
from lion_core._util.checks import DEFAULT
from lion_porting.libraries.keras.live.stock import rule_of
from lion_tf._keras.arguments import KerasOptions, argument_names
from tests.support.rules import BUILT_IN, SHAPELESS

from .test_identical import TABLE


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_setting_is_a_real_argument(name):
    parameters = inspect.signature(getattr(lion_tf, name)).parameters
    settings = set(argument_names(BUILT_IN[name])) - {"like", *KerasOptions.__annotations__}
    assert {key: parameters[key].default for key in settings} == dict.fromkeys(settings, DEFAULT)


@pytest.mark.parametrize("name", [name for name in SHAPELESS if "keras" in BUILT_IN[name].dialects])
def test_positional_arguments_are_in_the_order_of_keras(name):
    ours = inspect.signature(getattr(lion_tf, name)).parameters.values()
    positional = [each.name for each in ours if each.kind == each.POSITIONAL_OR_KEYWORD]
    stock = list(
        inspect.signature(resolve_name(BUILT_IN[name].dialects["keras"].optimizer)).parameters
    )
    assert positional == stock[: stock.index("weight_decay") + 1]


@pytest.mark.parametrize("name", BUILT_IN)
def test_defaults_and_dialects_are_those_of_the_rule(name):
    for like in [None, *BUILT_IN[name].dialects]:
        assert rule_of(getattr(lion_tf, name)(like=like)) == BUILT_IN[name](like=like)


RECIPE = lion_core.Lamb(
    like="timm",
    clip=None,
    schedule=Schedule("piecewise", boundaries=(3,), factors=(0.1,)),
    no_decay=NoDecay(["bias"], max_rank=1),
    slot_dtype={"exp_avg": "bfloat16"},
)


@pytest.mark.parametrize("rule", [*TABLE, RECIPE], ids=lambda rule: rule._name)
def test_config_round_trip(rule):
    optimizer = lion_tf.from_rule(rule, use_ema=True, gradient_accumulation_steps=2, name="mine")
    saved = json.loads(json.dumps(keras.optimizers.serialize(optimizer)))
    loaded = keras.optimizers.deserialize(saved)
    assert type(loaded) is type(optimizer) is getattr(lion_tf, rule._name, lion_tf.FromRule)
    assert rule_of(loaded) == rule
    assert loaded.get_config() == optimizer.get_config()
    assert (loaded.use_ema, loaded.gradient_accumulation_steps, loaded.name) == (True, 2, "mine")


@pytest.mark.parametrize(
    ("optimizer", "rule"),
    [
        (lambda: lion_tf.Lion(lr=0.5, betas=(0.1, 0.2), use_triton=False),
         lion_core.Lion(0.5, (0.1, 0.2))),
        (lambda: lion_tf.Adam(beta_2=0.5, epsilon=0.1), lion_core.Adam(betas=(0.9, 0.5), eps=0.1)),
        (lambda: lion_tf.RMSprop(rho=0.5), lion_core.RMSprop(alpha=0.5)),
        (lambda: lion_tf.AdamW(weight_decay=None), lion_core.AdamW(weight_decay=0)),
        (lambda: lion_tf.SGD(clipvalue=2), lion_core.SGD(clip=Clip(value=2))),
        (lambda: lion_tf.SGD(clipnorm=2), lion_core.SGD(clip=Clip(norm=2))),
        (lambda: lion_tf.from_rule(lion_core.SGD(), global_clipnorm=2),
         lion_core.SGD(clip=Clip(global_norm=2))),
        (lambda: lion_tf.Lamb(like="timm", clipvalue=2),
         lion_core.Lamb(like="timm", clip=Clip(value=2))),
    ],
)  # fmt: skip
def test_spelling(optimizer, rule):
    assert rule_of(optimizer()) == rule


COSINE = keras.optimizers.schedules.CosineDecay(0.1, 10)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: lion_tf.Lion(-1.0), ValueError, "learning_rate must be finite"),
        (lambda: lion_tf.Adam(beta_2=1.0), ValueError, "beta_2 must lie"),
        (lambda: lion_tf.Adam(epsilon=np.nan), ValueError, "epsilon must be finite"),
        (lambda: lion_tf.RMSprop(rho="high"), TypeError, "rho must be a number"),
        (lambda: lion_tf.SGD(clipnorm=-1), ValueError, "clipnorm must be"),
        (lambda: lion_tf.SGD(clipnorm=1, clip=Clip(value=1)), ValueError, "only one of clip"),
        (lambda: lion_tf.SGD(tf.Variable(0.1)), TypeError, "learning_rate must be a number"),
        (lambda: lion_tf.SGD(like="caffe"), ValueError, "the known ones are 'torch'"),
        (lambda: lion_tf.SGD(lr=0.1), ValueError, "SGD has no 'lr'; it has .*learning_rate"),
        (lambda: lion_tf.SGD(decay=1e-6), ValueError, "decay must be one of"),
        (lambda: lion_tf.Lion(use_triton=True), ValueError, "use_triton"),
        (lambda: lion_tf.Lion(0.1, lr=0.1), ValueError, "learning_rate or lr, not both"),
        (lambda: lion_tf.Lion(beta_1=0.5, betas=(0.5, 0.5)), ValueError, "beta_1 or betas"),
        (lambda: lion_tf.Lion(betas=(0.5,)), ValueError, "betas must hold 2"),
        (lambda: lion_tf.Lion(COSINE, decay_scale="relative"), ValueError, "needs reference_lr"),
        (lambda: lion_tf.from_rule("Lion"), TypeError, "rule must be a rule"),
        (lambda: lion_tf.from_rule(lion_core.SGD(), momentum=0.9), ValueError, "sets momentum"),
        (lambda: setattr(lion_tf.SGD(), "learning_rate", np.nan), ValueError, "learning_rate"),
        (lambda: lion_tf.SGD().exclude_from_weight_decay(None, ["("]), ValueError, "var_names"),
    ],
)
def test_bad_argument(make, error, message):
    with pytest.raises(error, match=message):
        make()


def rows(width, dense_shape=None):
    return tf.IndexedSlices(tf.ones((1, width)), tf.constant([0]), dense_shape)


@pytest.mark.parametrize(
    ("last", "error", "message"),
    [
        (lambda: [tf.ones(2)], ValueError, r"gradient of 'b' has shape \(2,\)"),
        (lambda: [tf.ones((3, 2), tf.int32)], TypeError, "gradient of 'b' has dtype int32"),
        (lambda: [tf.ones((3, 2), tf.complex64)], TypeError, "gradient of 'b' has dtype complex"),
        (lambda: [rows(4)], ValueError, r"gradient of 'b' has shape \(3, 4\)"),
        (lambda: [rows(2, tf.constant([9, 2]))], ValueError, r"of 'b' has shape \(9, 2\)"),
        (list, ValueError, "1 gradients for 2 variables"),
    ],
)
def test_bad_gradient_changes_nothing(last, error, message):
    a, b = tf.Variable(tf.ones(2), name="a"), tf.Variable(tf.ones((3, 2)), name="b")
    optimizer = lion_tf.Lion()
    with pytest.raises(error, match=message):
        optimizer.apply([tf.ones(2), *last()], [a, b])
    assert (a.numpy().tolist(), int(optimizer.iterations)) == ([1, 1], 0)


def test_a_shape_that_is_only_known_at_run_time_is_checked_first():
    a, b, optimizer = tf.Variable([1.0, 1.0]), tf.Variable([1.0, 1.0]), lion_tf.Lion(0.25)

    @tf.function(input_signature=[tf.TensorSpec([None])], autograph=False)
    def step(grad):
        optimizer.apply([tf.ones(2), grad], [a, b])

    with pytest.raises(tf.errors.InvalidArgumentError, match="not compatible"):
        step(tf.ones(1))
    assert (a.numpy().tolist(), int(optimizer.iterations)) == ([1, 1], 0)
    step(tf.ones(2))
    assert a.numpy().tolist() == b.numpy().tolist() == [0.75, 0.75]


@pytest.mark.parametrize(
    ("arguments", "variable", "error", "message"),
    [
        ({}, lambda: tf.ones(2), TypeError, "updates variables"),
        ({"no_decay": ["bais"]}, lambda: tf.Variable(1.0, name="bias"), ValueError, "matches none"),
    ],
)
def test_bad_variable_leaves_the_optimizer_unbuilt(arguments, variable, error, message):
    optimizer = lion_tf.Lion(**arguments)
    with pytest.raises(error, match=message):
        optimizer.build([variable()])
    assert (optimizer.built, len(optimizer.variables)) == (False, 2)


def test_attributes_are_live_and_checked():
    variable, optimizer = tf.Variable([1.0, 1.0]), lion_tf.SGD(0.5)
    optimizer.apply([tf.zeros(2)], [variable])
    optimizer.weight_decay = 0.5
    optimizer.apply([tf.zeros(2)])
    optimizer.momentum = 0.9
    with pytest.raises(ValueError, match="adds, removes or converts a slot"):
        optimizer.apply([tf.zeros(2)])
    optimizer.momentum = -1
    with pytest.raises(ValueError, match="momentum must lie"):
        optimizer.apply([tf.zeros(2)])
    assert variable.numpy().tolist() == [0.75, 0.75]
