"""Other libraries' optimizers conform to their own dialect, and not to another's."""

from functools import partial

import keras
import lion_pytorch
import optax
import pytest
import torch

import lion_jax
import lion_tf
import lion_torch
from conformance.tests import stock
from lion_conformance import assert_conforms
from lion_conformance._common.targets.target import Target
from lion_conformance._harness.check.judge import judge
from lion_conformance._harness.check.probes import probes
from lion_core import SGD, Adagrad, Adam, AdamW, Clip, Lion, RMSprop, Schedule, Yogi
from lion_core._define.spelling import stock_settings
from lion_porting.differences import differences
from tests.support import timm_optim

pytestmark = pytest.mark.usefixtures("small_large_tensor")
STOCK = [
    (lion_pytorch.Lion, Lion(like="lion-pytorch", weight_decay=0.1)),
    (timm_optim.load("lion").Lion, Lion(like="timm", caution=True)),
    (timm_optim.load("rmsprop_tf").RMSpropTF, RMSprop(like="timm", momentum=0.9)),
    (torch.optim.AdamW, AdamW(like="torch", amsgrad=True)),
    (torch.optim.Adagrad, Adagrad(like="torch", lr_decay=0.1, weight_decay=0.1)),
    (torch.optim.RMSprop, RMSprop(like="torch", centered=True, momentum=0.9)),
    (lambda params: torch.optim.SGD(params, 0.1, 0.9), SGD(0.1, 0.9, like="torch")),
    (optax.lion, Lion(like="optax")),
    (optax.yogi, Yogi(like="optax")),
    (keras.optimizers.SGD, SGD(like="keras", momentum=0.9, clip=Clip(norm=1.0))),
]


@pytest.mark.sampled(8)
@pytest.mark.parametrize(("target", "rule"), STOCK, ids=[repr(rule) for _, rule in STOCK])
def test_a_stock_optimizer_is_close_to_its_dialect(target, rule):
    report = assert_conforms(target, rule)
    assert "not run" not in str(report)
    # Only a rule with a sign can flip one, and only on the gradients that are made to tie.
    flipped = {outcome.vector for outcome in report._outcomes if outcome.flips}
    assert flipped <= ({"near-ties"} if isinstance(rule, Lion | Yogi) else set())


@pytest.mark.parametrize(
    ("target", "rule", "vector"),
    [
        (torch.optim.Adam, Adam(like="keras"), "tiny-gradients"),
        (timm_optim.load("rmsprop_tf").RMSpropTF, RMSprop(like="torch"), "sign-changes"),
        (partial(optax.lion, weight_decay=1e-3), Lion(like="timm"), "large-lr"),
        (keras.optimizers.SGD, SGD(like="torch", momentum=0.9), "changing-lr"),
    ],
    ids=["torch", "timm", "optax", "keras"],
)
def test_it_fails_another_dialect_even_with_its_arguments_matched(target, rule, vector):
    (probe,) = (each for each in probes(rule) if each.name == vector)
    assert judge(Target(target, rule).start, probe, close=True).status == "differs"


@pytest.mark.sampled(8)
@pytest.mark.parametrize("each", stock.ALL, ids=str)
def test_each_stock_optimizer_follows_its_dialect_and_no_other(each):
    def outcomes(rule, *names):
        start = Target(each.load(), rule).start
        return (judge(start, x, close=True) for x in probes(rule) if x.name in names)

    assert next(outcomes(each.kind(like=each.like), "tiny-gradients")).passed
    for like in each.kind.dialects:
        # From any other start, an accumulator hides where eps is.
        empty = {"initial_accumulator_value": 0.0}
        rule = each.kind(like=like, **(empty if empty.keys() <= {*stock_settings(*each)} else {}))
        matched = {name: getattr(rule, name) for name in stock_settings(*each)}
        if any(
            found.in_formula for found in differences(rule, each.kind(like=each.like, **matched))
        ):
            found = outcomes(rule, "tiny-gradients", "zeros", "sign-changes", "changing-lr")
            assert "differs" in (outcome.status for outcome in found), like
            break


def test_close_is_not_identical():
    with pytest.raises(AssertionError, match="does not conform"):
        assert_conforms(torch.optim.AdamW, AdamW(like="torch"), identical=True)


@pytest.mark.parametrize(
    "target",
    [partial(lion_torch.SGD, fused=False), lion_tf.SGD, lion_jax.sgd],
    ids=["torch", "keras", "optax"],
)
def test_our_own_optimizers_get_the_whole_rule_and_are_identical(target):
    rule = SGD(
        weight_decay=0.1,
        like="keras",
        schedule=Schedule(warmup_steps=3, start=0.5),
        clip=Clip(value=0.5),
        no_decay=["bias"],
    )
    assert assert_conforms(target, rule, identical=True).identical
