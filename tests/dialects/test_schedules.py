"""Our schedules against each library's own, and what the readers of `translate` make of those."""

import jax
import keras
import numpy as np
import optax
import pytest
import torch
import transformers
from keras.optimizers import schedules
from numpy.testing import assert_allclose
from torch.optim import lr_scheduler as torch_lr

from lion_core import SGD, Schedule
from lion_porting.libraries.torch.live.schedulers import schedule_of
from lion_porting.schedules import from_keras, from_optax, from_transformers

STEPS, LR = 24, 0.5
S = Schedule


def ours(schedule, steps=STEPS):
    """The lr of each step, as the update of a weight whose gradient is -1."""
    rule, zero, lrs = SGD(LR, schedule=schedule), np.zeros(()), []
    state = rule.init(zero)
    for _ in range(steps):
        lr, state = rule.step(zero, -np.ones(()), state)
        lrs.append(lr)
    return np.array(lrs)


def sgd():
    return torch.optim.SGD([torch.zeros((), dtype=torch.float64, requires_grad=True)], LR)


def in_torch(scheduler, steps=STEPS):
    (p,), lrs = scheduler.optimizer.param_groups[0]["params"], []
    for _ in range(steps):
        p.grad = -torch.ones_like(p)
        p.detach().zero_()
        scheduler.optimizer.step()
        scheduler.step()
        lrs.append(p.item())
    return np.array(lrs)


def in_optax(schedule):
    with jax.enable_x64():
        optimizer, lrs = optax.sgd(schedule), []
        state = optimizer.init(np.zeros(()))
        for _ in range(STEPS):
            update, state = optimizer.update(-np.ones(()), state)
            lrs.append(float(update))
    return np.array(lrs)


def in_keras(schedule):
    p, lrs = keras.Variable(np.zeros(()), dtype="float64"), []
    optimizer = keras.optimizers.SGD(schedule)
    for _ in range(STEPS):
        p.assign(0)
        optimizer.apply([keras.ops.convert_to_tensor(-np.ones(()))], [p])
        lrs.append(p.numpy())
    return np.array(lrs)


WARM_UP = S(warmup_steps=4, start=0.25)
COSINE = S("cosine", 10, end=0.125)
WARM_COSINE = S("cosine", 10, warmup_steps=4, start=0.25, end=0.125)
LINEAR = S("linear", 10, end=0.125)
PIECEWISE = S("piecewise", boundaries=(3, 7), factors=(0.5, 0.25))
STAIRCASE = S("staircase", rate=0.5, timescale=5)
WSD = S("linear", 20, warmup_steps=4, start=0.25, stable_steps=6)


def one_cycle(optimizer, **options):
    return torch_lr.OneCycleLR(optimizer, LR, STEPS, cycle_momentum=False, **options)


def sequential(optimizer, milestones, *parts):
    return torch_lr.SequentialLR(optimizer, [part(optimizer) for part in parts], milestones)


def rise(optimizer):
    return torch_lr.LinearLR(optimizer, 0.25, 1.0, total_iters=4)


def fall(optimizer):
    return torch_lr.LinearLR(optimizer, 1.0, 0.0, total_iters=10)


@pytest.mark.parametrize(
    ("schedule", "scheduler_for"),
    [
        (WARM_UP, rise),
        (LINEAR, lambda o: torch_lr.LinearLR(o, 1.0, 0.125, total_iters=10)),
        (PIECEWISE, lambda o: torch_lr.MultiStepLR(o, [3, 7], gamma=0.5)),
        (STAIRCASE, lambda o: torch_lr.StepLR(o, 5, gamma=0.5)),
        (S("exponential", rate=0.9, timescale=1), lambda o: torch_lr.ExponentialLR(o, 0.9)),
        (S("polynomial", 20, power=0.9), lambda o: torch_lr.PolynomialLR(o, 20, 0.9)),
        (
            S("piecewise", peak=0.25, boundaries=(3,), factors=(1,)),
            lambda o: torch_lr.ConstantLR(o, 0.25, 3),
        ),
        (S("cosine", 5, restart_growth=1), lambda o: torch_lr.CosineAnnealingWarmRestarts(o, 5)),
        (
            S("cosine", 3, restart_growth=2, end=0.1),
            lambda o: torch_lr.CosineAnnealingWarmRestarts(o, 3, 2, eta_min=0.05),
        ),
        (S("cosine", 23, warmup_steps=6.2, warmup="cosine", start=0.04, end=4e-6), one_cycle),
        (
            S(
                "joined",
                parts=[
                    S("linear", 10, warmup_steps=5, start=0.04, end=0.04),
                    S("linear", 13, peak=0.04, end=4e-6),
                ],
                boundaries=[10],
            ),
            lambda o: one_cycle(o, pct_start=0.25, anneal_strategy="linear", three_phase=True),
        ),
        (WSD, lambda o: sequential(o, [10], rise, fall)),
        (
            S("joined", parts=[S("linear", 10), WARM_UP], boundaries=[6]),
            lambda o: sequential(o, [6], fall, rise),
        ),
    ],
)
def test_torch(schedule, scheduler_for):
    scheduler = scheduler_for(sgd())
    assert_allclose(ours(schedule), in_torch(scheduler), rtol=1e-11, atol=1e-16)
    assert schedule_of(scheduler) == (LR, schedule)


def test_torch_counts_its_cosine_from_the_warm_up_and_climbs_back_after_the_end():
    scheduler = sequential(sgd(), [4], rise, lambda o: torch_lr.CosineAnnealingLR(o, 6, LR / 8))
    lrs, stock = ours(WARM_COSINE, 14), in_torch(scheduler, 14)
    assert_allclose(lrs[:11], stock[:11], rtol=1e-13)
    assert_allclose(lrs[11:], LR / 8, rtol=1e-13)
    assert_allclose(stock[11:], stock[9:6:-1], rtol=1e-13)
    assert schedule_of(scheduler) == (LR, WARM_COSINE)


@pytest.mark.parametrize("warmup", [0, 5])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("constant", {}),
        ("constant_with_warmup", {}),
        ("linear", {}),
        ("cosine", {}),
        ("cosine_with_restarts", {"num_cycles": 5}),
        ("cosine_with_min_lr", {"min_lr": 0.05}),
        ("cosine_with_min_lr", {"min_lr_rate": 0.2}),
        ("cosine_warmup_with_min_lr", {"min_lr_rate": 0.2}),
        ("cosine_warmup_with_min_lr", {"min_lr": 0.2, "warmup_lr_rate": 0.1}),
        ("polynomial", {}),
        ("polynomial", {"power": 2.5, "lr_end": 0.01}),
        ("inverse_sqrt", {}),
        ("inverse_sqrt", {"timescale": 3}),
        ("warmup_stable_decay", {"num_decay_steps": 8}),
        ("warmup_stable_decay", {"num_decay_steps": 0, "num_stable_steps": 3}),
        *(
            (
                "warmup_stable_decay",
                {"num_decay_steps": 8, "num_stable_steps": 3, "min_lr_ratio": 0.1}
                | {"warmup_type": shape, "decay_type": shape},
            )
            for shape in ("linear", "cosine", "1-sqrt")
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:Both num_training_steps and num_stable_steps")
def test_transformers(name, options, warmup):
    warmup = max(warmup, 2 * (name == "cosine_warmup_with_min_lr"))
    scheduler = transformers.get_scheduler(name, sgd(), warmup, STEPS, options)
    lr, schedule = from_transformers(name, LR, warmup, STEPS, options)
    assert_allclose(ours(schedule), in_torch(scheduler), rtol=1e-12, atol=1e-16)
    assert schedule_of(scheduler) == (lr, schedule)


SGDR = [
    {"init_value": 0.0, "peak_value": peak, "warmup_steps": 2, "decay_steps": steps}
    for peak, steps in ((LR, 6), (LR / 2, 12))
]


@pytest.mark.parametrize(
    ("schedule", "stock"),
    [
        (S(), optax.constant_schedule(LR)),
        (WARM_UP, optax.warmup_constant_schedule(LR / 4, LR, 4)),
        (COSINE, optax.cosine_decay_schedule(LR, 10, alpha=0.125)),
        (COSINE, optax.warmup_cosine_decay_schedule(0, LR, 0, 10, end_value=LR / 8)),
        (S("cosine", 30, power=2), optax.cosine_decay_schedule(LR, 30, exponent=2)),
        (WARM_COSINE, optax.warmup_cosine_decay_schedule(LR / 4, LR, 4, 10, end_value=LR / 8)),
        (LINEAR, optax.linear_schedule(LR, LR / 8, 10)),
        (PIECEWISE, optax.piecewise_constant_schedule(LR, {3: 0.5, 7: 0.5})),
        (STAIRCASE, optax.exponential_decay(LR, 5, 0.5, staircase=True)),
        (
            S("exponential", warmup_steps=4, stable_steps=2, rate=0.5, timescale=5, end=0.2),
            optax.warmup_exponential_decay_schedule(0, LR, 4, 5, 0.5, 2, end_value=0.1),
        ),
        (
            S("polynomial", 20, stable_steps=3, power=2, end=0.2),
            optax.polynomial_schedule(LR, 0.1, 2, 17, transition_begin=3),
        ),
        (
            WSD,
            optax.join_schedules(
                [
                    optax.linear_schedule(LR / 4, LR, 4),
                    optax.constant_schedule(LR),
                    optax.linear_schedule(LR, 0, 10),
                ],
                [4, 10],
            ),
        ),
        (
            S("cosine", 20, warmup_steps=6, warmup="cosine", start=0.04, end=4e-6),
            optax.cosine_onecycle_schedule(20, LR),
        ),
        (
            S(
                "joined",
                parts=[
                    S("linear", 17, warmup_steps=6, start=0.04, end=0.04),
                    S("linear", 3, peak=0.04, end=4e-6),
                ],
                boundaries=[17],
            ),
            optax.linear_onecycle_schedule(20, LR),
        ),
        (
            S(
                "joined",
                parts=[S("cosine", 6, warmup_steps=2), S("cosine", 12, warmup_steps=2, peak=0.5)],
                boundaries=[6],
            ),
            optax.sgdr_schedule(SGDR),
        ),
    ],
)
def test_optax(schedule, stock):
    # optax divides an int32 count, which gives a float32. Its differences cancel near an lr of 0.
    lrs = ours(schedule)
    assert_allclose(lrs, in_optax(stock), rtol=5e-7, atol=LR * 2.0**-24 * (min(lrs) < LR / 10))
    assert from_optax(stock) == (LR, schedule)


@pytest.mark.parametrize(
    ("schedule", "stock"),
    [
        (COSINE, schedules.CosineDecay(LR, 10, alpha=0.125)),
        (WARM_COSINE, schedules.CosineDecay(LR / 4, 6, 0.125, warmup_target=LR, warmup_steps=4)),
        (LINEAR, schedules.PolynomialDecay(LR, 10, end_learning_rate=LR / 8)),
        (S("polynomial", 9, power=0.5, end=0.2), schedules.PolynomialDecay(LR, 9, 0.1, 0.5)),
        (PIECEWISE, schedules.PiecewiseConstantDecay([3 - 1, 7 - 1], [LR, LR / 2, LR / 4])),
        (STAIRCASE, schedules.ExponentialDecay(LR, 5, 0.5, staircase=True)),
        (S("exponential", rate=0.5, timescale=5), schedules.ExponentialDecay(LR, 5, 0.5)),
        (
            S("cosine", 4, restart_growth=2, rate=0.5, end=0.25),
            schedules.CosineDecayRestarts(LR, 4, m_mul=0.5, alpha=0.25),
        ),
    ],
)
def test_keras(schedule, stock):
    # Keras computes schedules in float32.
    assert_allclose(ours(schedule), in_keras(stock), rtol=5e-7)
    assert from_keras(schedules.serialize(stock)) == (LR, schedule)


class Halved(torch_lr.StepLR):
    def get_lr(self):
        return [lr / 2 for lr in super().get_lr()]


@pytest.mark.parametrize(
    ("read", "cause"),
    [
        (lambda: schedule_of(torch_lr.LambdaLR(sgd(), lambda step: 1)), "not one of transformers"),
        (lambda: schedule_of(torch_lr.ReduceLROnPlateau(sgd())), "follows a metric"),
        (lambda: schedule_of(torch_lr.CyclicLR(sgd(), 0.1, 1)), "CyclicLR"),
        (lambda: schedule_of(torch_lr.ChainedScheduler([rise(sgd())])), "ChainedScheduler"),
        (lambda: schedule_of(Halved(sgd(), 3)), "Halved is not made of torch's own"),
        (lambda: schedule_of(one_cycle(sgd(), three_phase=True)), "ends at step 12.4"),
        (lambda: from_transformers("cosine", LR, 0, 9, {"num_cycles": 2}), "num_cycles=2"),
        (lambda: from_transformers("linear", LR, 0, 9, {"slope": 2}), "option slope"),
        (lambda: from_transformers("greedy", LR, 0, 9), "greedy"),
        (lambda: from_transformers("warmup_stable_decay", LR, 0, 9), "num_decay_steps"),
        (lambda: from_optax(lambda count: 1.0), "not made by one of optax's"),
        (lambda: from_optax(optax.exponential_decay(1, 5, 2)), "rate must be at most 1"),
        (lambda: from_keras(schedules.serialize(schedules.InverseTimeDecay(1, 2, 3))), "Inverse"),
        (
            lambda: from_keras(schedules.serialize(schedules.PolynomialDecay(1, 2, cycle=1))),
            "cycle",
        ),
    ],
)
def test_what_has_no_equal_is_refused_by_name(read, cause):
    with pytest.raises(ValueError, match=cause):
        read()
