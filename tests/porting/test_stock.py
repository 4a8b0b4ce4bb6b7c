"""Each stock optimizer hands its run to ours and takes it back, with every buffer and counter."""

from functools import partial
from pkgutil import resolve_name

import jax
import keras
import lion_pytorch
import numpy as np
import optax
import pytest
import pytorch_optimizer
import torch
from lion_pytorch import cautious_lion

import lion_jax
import lion_tf
from lion_core import (
    SGD,
    Adam,
    AdamW,
    Clip,
    NAdam,
    NoDecay,
    RMSprop,
    Schedule,
)
from lion_porting.libraries.torch.live.stock import rules_of
from tests.support import timm_optim
from tests.support.rules import ANY_SHAPE

from .network import SHAPES, START, JaxRun, KerasRun, TorchRun, assert_same_weights, distance

pytestmark = pytest.mark.filterwarnings("error:the restored run")

# Of the distance travelled in 9 steps, whose own float32 rounding is up to 1e-5 of it. A slot or a
# count that is lost costs more than 1e-2.
CLOSE = 1e-4
FALLING = Schedule("linear", 16)
falling = optax.linear_schedule(0.05, 0.0, 16)


def check_there_and_back(stock, rule=None):
    """`stock` makes a run from weights. Steps 3 to 5 are taken by our torch optimizer."""
    home = stock(START).train(0, 3)
    snap = home.snapshot()
    ours = TorchRun.ours(rule or snap.rule, home.weights).restore(snap).train(3, 6)
    back = stock(ours.weights).restore(ours.snapshot()).train(6, 9)
    assert distance(back.weights, home.train(3, 9).weights) < CLOSE


def stock_optimizers(library):
    """Each rule that the library has, with its class or factory there."""
    dialects = {kind: kind.dialects.get(library) for kind in ANY_SHAPE.values()}
    return {kind: resolve_name(x.optimizer) for kind, x in dialects.items() if x and x.optimizer}


def from_timm(module, name, **options):
    return partial(getattr(timm_optim.load(module), name), **options)


TORCH = {
    **{kind._name: stock for kind, stock in stock_optimizers("torch").items()},
    "SGD dampening": partial(torch.optim.SGD, momentum=0.9, dampening=0.5, maximize=True),
    "Adagrad": partial(torch.optim.Adagrad, lr_decay=0.1),
    "Adam amsgrad": partial(torch.optim.Adam, betas=(0.8, 0.5), amsgrad=True),
    "AdamW fused": partial(torch.optim.AdamW, fused=True),
    "RMSprop": partial(torch.optim.RMSprop, momentum=0.9, centered=True),
    "timm Lion": from_timm("lion", "Lion", caution=True, corrected_weight_decay=True),
    "timm Lamb": from_timm("lamb", "Lamb"),
    "timm RMSpropTF": from_timm("rmsprop_tf", "RMSpropTF", momentum=0.9, centered=True),
    "pytorch_optimizer AdEMAMix": partial(
        pytorch_optimizer.AdEMAMix, t_alpha_beta3=5, weight_decouple=True, maximize=True
    ),
    "lion-pytorch": partial(lion_pytorch.Lion, decoupled_weight_decay=True),
    "lion-pytorch cautious": partial(cautious_lion.Lion, cautious_factor=0.5),
}


@pytest.mark.sampled(8)
@pytest.mark.parametrize("name", TORCH)
def test_torch(name):
    def make(named):
        return TORCH[name]([param for _, param in named], lr=0.05, weight_decay=0.01)

    check_there_and_back(partial(TorchRun, make))


# The other rules take their defaults.
KERAS = {
    "SGD": {"momentum": 0.9, "nesterov": True, "global_clipnorm": 2.0},
    "Adam": {"amsgrad": True, "beta_2": 0.5},
    "AdamW": {"beta_2": 0.875},
    "RMSprop": {"momentum": 0.9, "centered": True},
}


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    "kind",
    [kind for kind in stock_optimizers("keras") if kind._name != "Adafactor"],
    ids=lambda kind: kind._name,
)
def test_keras(kind):
    """Adafactor is in `tests/keras`: it factors other axes of this convolution than torch does."""
    make = partial(stock_optimizers("keras")[kind], **KERAS.get(kind._name, {}))

    def stock(weights):
        lr = keras.optimizers.schedules.PolynomialDecay(0.05, 16, 0.0)
        optimizer = make(lr, weight_decay=0.1)
        optimizer.exclude_from_weight_decay(var_names=["bias", "gamma", "beta"])
        return KerasRun(optimizer, weights)

    rule = stock(START).snapshot().rule
    check_there_and_back(
        stock, rule.replace(lr=0.05, schedule=FALLING, no_decay=NoDecay(max_rank=1))
    )


def matrices(params):
    return jax.tree.map(lambda x: x.ndim > 1, params)


def everything(params):
    return jax.tree.map(lambda x: True, params)


OPTAX = {
    **{kind._name: (stock(falling), kind, {}) for kind, stock in stock_optimizers("optax").items()},
    "sgd with momentum": (
        optax.sgd(falling, 0.9, nesterov=True),
        SGD,
        {"momentum": 0.9, "nesterov": True},
    ),
    "rmsprop with a negated buffer": (
        optax.rmsprop(falling, centered=True, momentum=0.9),
        RMSprop,
        {"centered": True, "momentum": 0.9},
    ),
    "chain": (
        optax.chain(optax.clip_by_global_norm(2.0), optax.adam(falling)),
        Adam,
        {"clip": Clip(global_norm=2.0)},
    ),
    "inject_hyperparams in masked in apply_if_finite": (
        optax.apply_if_finite(
            optax.masked(optax.inject_hyperparams(optax.adam)(falling), everything), 1
        ),
        Adam,
        {},
    ),
    "mask": (
        optax.adamw(falling, weight_decay=0.1, mask=matrices),
        AdamW,
        {"weight_decay": 0.1, "no_decay": NoDecay(max_rank=1)},
    ),
}


@pytest.mark.sampled(6)
@pytest.mark.parametrize("name", OPTAX)
def test_optax(name):
    transformation, kind, settings = OPTAX[name]
    rule = kind(lr=0.05, schedule=FALLING, like="optax", **settings)
    check_there_and_back(partial(JaxRun, transformation, rule))


def test_optax_s_schedule_and_mask_are_described_as_in_from_rule():
    rule = AdamW(weight_decay=0.1, like="optax")
    stock = partial(JaxRun, OPTAX["mask"][0], rule, learning_rate=falling, mask=matrices)
    check_there_and_back(
        stock, rule.replace(lr=0.05, schedule=FALLING, no_decay=NoDecay(max_rank=1))
    )


def test_inject_hyperparams_holds_the_live_numbers():
    run = JaxRun(optax.inject_hyperparams(optax.adam)(0.1), Adam(0.1, like="optax"))
    run.state.hyperparams["b1"] = jax.numpy.float32(0.5)
    assert run.snapshot().rule == Adam(0.1, (0.5, 0.999))


def test_partition_takes_a_rule_for_each_label_and_leaves_frozen_tensors_out():
    def labels(params):
        by_layer = {"Embed_0": "frozen", "Conv_0": "slow"}
        return {name: by_layer.get(name, "fast") for name in params}

    def groups(named):
        slow = [p for name, p in named if name.startswith("conv")]
        fast = [p for name, p in named if not name.startswith(("conv", "tokens"))]
        return torch.optim.Adam([{"params": fast}, {"params": slow, "lr": 0.01}], lr=0.05)

    rules = {"fast": Adam(0.05, like="optax"), "slow": Adam(0.01)}
    parts = {"fast": optax.adam(0.05), "slow": lion_jax.adam(0.01), "frozen": optax.set_to_zero()}
    home = TorchRun(groups).train(0, 3)
    moved = JaxRun(optax.partition(parts, labels), rules, home.weights).restore(home.snapshot())
    assert len(moved.train(3, 6).snapshot().weights) == len(SHAPES) - 1
    back = TorchRun(groups, moved.weights)
    back.restore(moved.snapshot(), mapping={"tokens.weight": None}).train(6, 9)
    for name, weight in home.train(3, 9).weights.items():
        np.testing.assert_allclose(back.weights[name], weight, atol=1e-5)
    with pytest.raises(ValueError, match=r"rule has the labels \['fast'\]"):
        lion_jax.snapshot(moved.state, moved.params, {"fast": rules["fast"]})


@pytest.mark.parametrize("kind", ["optax", "keras"])
def test_accumulation_counts_updates_and_refuses_a_snapshot_in_between(kind):
    rule = Adam(0.05, (0.9, 0.875), schedule=FALLING, like=kind)

    def accumulating(weights):
        if kind == "keras":
            return KerasRun(lion_tf.from_rule(rule, gradient_accumulation_steps=2), weights)
        return JaxRun(optax.MultiSteps(optax.adam(falling, b2=0.875), 2), rule, weights)

    run = accumulating(START).train(0, 1)
    with pytest.raises(ValueError, match=r"accumulated 1 .* right after an update"):
        run.snapshot()
    home = TorchRun.ours(rule).train(0, 3)
    run.restore(home.snapshot(), weights=True, mapping=run.mapping_from_torch)
    run.train(3, 4).train(3, 4)
    assert run.snapshot().count == 4
    assert distance(run.weights, home.train(3, 4).weights) < CLOSE


def test_sgd_s_buffer_is_scaled_by_minus_lr_for_keras_and_back():
    def in_torch(weights):
        return TorchRun(lambda named: torch.optim.SGD(named, 0.05, momentum=0.9), weights)

    home = in_torch(START).train(0, 3)
    there = KerasRun(keras.optimizers.SGD(0.05, 0.9), home.weights)
    with pytest.raises(ValueError, match=r"(?s)lr_in_buffer is False.*accept=\['lr_in_buffer'\]"):
        there.restore(home.snapshot())
    assert not there.optimizer.built
    there.restore(home.snapshot(), accept=["lr_in_buffer"]).train(3, 6)
    back = in_torch(there.weights).restore(there.snapshot(), accept="lr_in_buffer").train(6, 9)
    assert distance(back.weights, home.train(3, 9).weights) < CLOSE


@pytest.mark.parametrize("name", ["SGD dampening", "timm RMSpropTF", "timm Lamb", "AdamW fused"])
def test_a_snapshot_from_before_the_first_step_starts_the_run_again(name):
    def make(named):
        return TORCH[name]([param for _, param in named], lr=0.05)

    again = TorchRun(make).train(5, 7).restore(TorchRun(make).snapshot(), weights=True)
    assert_same_weights(again.train(0, 2).weights, TorchRun(make).train(0, 2).weights)


def test_a_keras_optimizer_that_is_not_built_has_its_starting_slots():
    snap = KerasRun(keras.optimizers.Adagrad(initial_accumulator_value=0.25)).snapshot()
    assert snap.count == 0
    assert [set(slot.flat) for slot in snap._slot("sum").values()] == [{0.25}] * len(SHAPES)


def test_keras_s_nadam_takes_one_product_for_all_tensors():
    rule, w = (
        NAdam(like="keras"),
        {name: keras.Variable([1.0 + at]) for at, name in enumerate("abc")},
    )
    ours, stock = lion_tf.from_rule(rule), keras.optimizers.Nadam()
    ours.build(w.values())
    ours.apply([keras.ops.ones(1)], [w["b"]])
    with pytest.warns(UserWarning, match="the tensors differ in 'mu_product', but Keras keeps one"):
        lion_tf.restore(lion_tf.snapshot(ours, w), stock, w)
    products = lion_tf.snapshot(stock, w)._slot("mu_product")
    assert [float(x) for x in products.values()] == pytest.approx([0.9 * (1 - 0.96 / 2)] * 3)


def test_loss_scale_optimizer_is_looked_through():
    rule = AdamW(0.05)
    home = TorchRun.ours(rule).train(0, 3)
    wrapper = keras.optimizers.LossScaleOptimizer(lion_tf.from_rule(rule), initial_scale=1.0)
    run = KerasRun(wrapper, home.weights).restore(home.snapshot()).train(3, 4)
    assert run.snapshot().count == 4
    assert_same_weights(run.weights, home.train(3, 4).weights)


def test_unknown_optimizers_and_options_are_refused_by_name():
    class Custom(torch.optim.Adam):
        pass

    params = [torch.zeros(1)]
    for optimizer in (torch.optim.LBFGS(params), Custom(params)):
        with pytest.raises(
            TypeError, match=f"{type(optimizer).__name__} is not an optimizer whose"
        ):
            rules_of(optimizer)
    with pytest.raises(ValueError, match="does not support grad_averaging=False"):
        rules_of(TORCH["timm Lamb"](params, grad_averaging=False))
    with pytest.raises(TypeError, match="Ftrl is not an optimizer whose formula is known"):
        KerasRun(keras.optimizers.Ftrl()).snapshot()


def test_an_optax_state_must_fit_the_rule_that_describes_it():
    with pytest.raises(ValueError, match='like="optax"'):
        JaxRun(optax.rmsprop(0.1), RMSprop()).snapshot()
    with pytest.raises(ValueError, match=r"has the slots \['exp_avg'\], but this Adam needs"):
        JaxRun(optax.lion(0.1), Adam(like="optax")).snapshot()
    with pytest.raises(ValueError, match="the state belongs to Yogi, not to Adam"):
        JaxRun(lion_jax.yogi(), Adam()).snapshot()
