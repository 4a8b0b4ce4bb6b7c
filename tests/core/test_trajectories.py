"""The rules against their papers' formulas in fractions, which share no code with `lion_core`.

All is exact but for square roots, which have 40 digits, and logarithms, which have 28. A formula is
a generator that takes the start, the gradients and the lrs, and yields the tensor after each step.
"""

import math
from decimal import Decimal
from fractions import Fraction as F

import numpy as np
import pytest

from lion_core import SGD, Adagrad, Adam, AdamW, AdEMAMix, Lamb, Lion, RMSprop, Schedule, Yogi
from tests.support.rules import BUILT_IN

from .helpers import after, train

START = ["1/2", "-5/4", "0", "3"]
GRADS = [
    ["1", "-1/3", "1/1000", "0"],
    ["-1/4", "-2", "-1/700", "0"],
    ["-1/20", "1/5", "1/900", "7"],
    ["3/2", "1/6", "0", "-1/2"],
    ["-1/7", "1/100", "-1/300", "-2/3"],
]
LRS = [F(1, 10), F(1, 20), F(1, 5), F(1, 50), F(1, 10)]
B1, B2, WD = F(9, 10), F(999, 1000), F(1, 10)

exact = np.vectorize(F, otypes=[object])
sign = np.vectorize(lambda x: (x > 0) - (x < 0), otypes=[object])
sqrt = np.vectorize(lambda x: F(math.isqrt(int(x * 10**80)), 10**40), otypes=[object])


def decaying(p, direction):
    return np.where(direction * p >= 0, p, 0)


def lion(p, steps):
    m = 0
    for _, g, lr in steps:
        p = p - lr * (sign(B1 * m + (1 - B1) * g) + WD * p)
        m = F(99, 100) * m + F(1, 100) * g
        yield p


def sgd(p, steps, momentum=0, nesterov=False):
    b = 0
    for _, g, lr in steps:
        g = g + WD * p
        b = momentum * b + g
        p = p - lr * (g + momentum * b if nesterov else b)
        yield p


def adam(p, steps, l2=0, decoupled=0, cautious=False):
    m = v = 0
    for t, g, lr in steps:
        g = g + l2 * p
        m, v = B1 * m + (1 - B1) * g, B2 * v + (1 - B2) * g**2
        direction = m / (1 - B1**t) / (sqrt(v / (1 - B2**t)) + F(1, 10**8))
        p = p - lr * (direction + decoupled * (decaying(p, direction) if cautious else p))
        yield p


def ademamix(p, steps):
    """The slow momentum's half-life, `log(1/2) / log(b3) - 1`, rises evenly in four steps."""
    m = slow = v = 0
    first, last = (Decimal("0.5").ln() / Decimal(b).ln() - 1 for b in ("0.9", "0.9999"))
    for t, g, lr in steps:
        b3 = F(Decimal("0.5") ** (1 / (first + (last - first) * min(t, 4) / 4 + 1)))
        m, v, slow = B1 * m + (1 - B1) * g, B2 * v + (1 - B2) * g**2, b3 * slow + (1 - b3) * g
        mixed = m / (1 - B1**t) + 2 * min(F(t, 3), 1) * slow
        p = p - lr * (mixed / (sqrt(v / (1 - B2**t)) + F(1, 10**8)) + WD * p)
        yield p


def lamb(p, steps):
    m = v = 0
    for t, g, lr in steps:
        m, v = B1 * m + (1 - B1) * g, B2 * v + (1 - B2) * g**2
        d = m / (1 - B1**t) / (sqrt(v / (1 - B2**t)) + F(1, 10**6)) + WD * p
        p = p - lr * sqrt(sum(p**2) / sum(d**2)) * d
        yield p


def cautious_lamb(p, steps):
    m = v = 0
    for t, g, lr in steps:
        m, v = B1 * m + (1 - B1) * g, B2 * v + (1 - B2) * g**2
        d = m / (1 - B1**t) / (sqrt(v / (1 - B2**t)) + F(1, 10**6))
        p = p - lr * WD * decaying(p, d)
        p = p - lr * sqrt(sum(p**2) / sum(d**2)) * d
        yield p


def scheduled_sgd(p, steps):
    """The momentum rises from 0 to 9/10 in three steps."""
    b = 0
    for t, g, lr in steps:
        b = B1 * min(F(t - 1, 3), 1) * b + g
        p = p - lr * (b + WD * decaying(p, b))
        yield p


def yogi(p, steps):
    m, v = 0, F(1, 10**6)
    for t, g, lr in steps:
        m, v = B1 * m + (1 - B1) * g, v - (1 - B2) * sign(v - g**2) * g**2
        p = p - lr * (sqrt(1 - B2**t) / (1 - B1**t) * m / (sqrt(v) + F(1, 1000)) + WD * p)
        yield p


def adagrad(p, steps):
    v = F(1, 10)
    for _, g, lr in steps:
        g = g + WD * p
        v = v + g**2
        p = p - lr * g / sqrt(v + F(1, 10**7))
        yield p


def rmsprop(p, steps):
    v = 0
    for _, g, lr in steps:
        g = g + WD * p
        v = F(99, 100) * v + F(1, 100) * g**2
        p = p - lr * g / (sqrt(v) + F(1, 10**8))
        yield p


CAUTIOUS = {"decay": "cautious"}
PAPERS = [
    (Lion, {}, lion, {}),
    (SGD, {}, sgd, {}),
    (SGD, {"momentum": 0.9}, sgd, {"momentum": B1}),
    (SGD, {"momentum": 0.9, "nesterov": True}, sgd, {"momentum": B1, "nesterov": True}),
    (Adam, {}, adam, {"l2": WD}),
    (AdamW, {}, adam, {"decoupled": WD}),
    (AdamW, CAUTIOUS, adam, {"decoupled": WD, "cautious": True}),
    (Lamb, {}, lamb, {}),
    (Lamb, CAUTIOUS | {"trust_ratio": "if_decayed"}, cautious_lamb, {}),
    (SGD, CAUTIOUS | {"momentum": Schedule(warmup_steps=3, peak=0.9)}, scheduled_sgd, {}),
    (AdEMAMix, {"alpha_warmup": 3, "beta3_warmup": 4}, ademamix, {}),
    (Yogi, {}, yogi, {}),
    (Adagrad, {}, adagrad, {}),
    (RMSprop, {}, rmsprop, {}),
]


def test_every_rule_has_a_formula_here_or_a_stock_optimizer_to_be_held_to():
    alone = {k for k in BUILT_IN.values() if not any(x.optimizer for x in k.dialects.values())}
    assert alone <= {kind for kind, *_ in PAPERS}


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-14), (np.float32, 5e-6)])
@pytest.mark.parametrize(("kind", "arguments", "formula", "options"), PAPERS)
def test_the_rule_follows_its_paper(kind, arguments, formula, options, dtype, tolerance):
    rule, start, grads = kind(weight_decay=0.1, **arguments), exact(START), exact(GRADS)
    steps = zip(range(1, len(LRS) + 1), grads, LRS, strict=True)
    for t, expected in enumerate(formula(start, steps, **options), start=1):
        p, _ = train(rule, start.astype(dtype), grads[:t].astype(dtype), LRS[:t])
        np.testing.assert_allclose(p, expected.astype(float), rtol=0, atol=tolerance)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("rule", "gradients", "positions"),
    [
        # m is 1, 1/4, -1/16, so c is 2, -1/2, -3/8 and then 1/32.
        (Lion(0.25, (0.5, 0.75)), [4, -2, -1, 0.125], [0.75, 1, 1.25, 1]),
        # 1 - (1 + 1/2)/4, and then 5/8 - (1 + 5/16)/4.
        (Lion(0.25, weight_decay=0.5), [1, 1], [5 / 8, 19 / 64]),
        # b is 2, 3 and -5/2.
        (SGD(0.25, 0.5), [2, 2, -4], [0.5, -0.25, 0.375]),
        # With those, g + b/2 is 3, 7/2 and -21/4.
        (SGD(0.25, 0.5, nesterov=True), [2, 2, -4], [0.25, -0.625, 0.6875]),
        # v is 7 + 9 = 16, and stays there.
        (Adagrad(0.5, initial_accumulator_value=7, eps=0), [3, 0], [5 / 8, 5 / 8]),
        # v is 16/4, and then 3 + 4/4.
        (RMSprop(0.25, alpha=0.75, eps=0), [4, -2], [0.5, 0.75]),
        # The corrected moments are 3 and 9, so the direction is 3/(3 + 1).
        (Adam(0.5, (0.5, 0.75), eps=1), [3], [5 / 8]),
        # m is 2 and v is 5 + 16/4, so the direction is (1/2)/(1/2) * 2/(3 + 1).
        (Yogi(0.5, (0.5, 0.75), eps=1, initial_accumulator_value=5), [4], [0.75]),
        # A lone weight moves by lr times its own size.
        (Lamb(0.25, (0.5, 0.75), eps=0), [-8], [1.25]),
    ],
    ids=repr,
)
def test_a_trajectory_from_1_that_can_be_checked_on_paper(rule, gradients, positions, dtype):
    reached = [after(rule, 1, *gradients[: t + 1], dtype=dtype) for t in range(len(gradients))]
    assert reached == positions
