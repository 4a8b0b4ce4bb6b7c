"""Our schedules against each library's own, as the lr that its optimizer really uses."""

import jax
import keras
import numpy as np
import optax
import pytest
import torch
from keras.optimizers import schedules
from torch.optim import lr_scheduler

from lion_core import SGD, Schedule

STEPS = 14


def steps_of(positions):
    """The lr of each step, from the positions of a weight whose gradient is -1."""
    return np.diff([0.0, *positions])


def ours(schedule):
    rule, p, positions = SGD(lr=1.0, schedule=schedule), np.zeros(()), []
    state = rule.init(p)
    for _ in range(STEPS):
        p, state = rule.step(p, -np.ones(()), state)
        positions.append(p)
    return steps_of(positions)


def in_torch(scheduler_for):
    p, positions = torch.zeros((), dtype=torch.float64, requires_grad=True), []
    optimizer = torch.optim.SGD([p], lr=1.0)
    scheduler = scheduler_for(optimizer)
    for _ in range(STEPS):
        p.grad = -torch.ones_like(p)
        optimizer.step()
        scheduler.step()
        positions.append(p.item())
    return steps_of(positions)


def in_optax(schedule):
    with jax.enable_x64():
        optimizer, lrs = optax.sgd(schedule), []
        state = optimizer.init(np.zeros(()))
        for _ in range(STEPS):
            update, state = optimizer.update(-np.ones(()), state)
            lrs.append(float(update))
    return np.array(lrs)


def in_keras(schedule):
    p, positions = keras.Variable(np.zeros(()), dtype="float64"), []
    optimizer = keras.optimizers.SGD(schedule)
    for _ in range(STEPS):
        optimizer.apply([keras.ops.convert_to_tensor(-np.ones(()))], [p])
        positions.append(p.numpy())
    return steps_of(positions)


WARM_UP = Schedule(warmup_steps=4, start=0.25)
COSINE = Schedule("cosine", 10, end=0.125)
WARM_COSINE = Schedule("cosine", 10, warmup_steps=4, start=0.25, end=0.125)
LINEAR = Schedule("linear", 10, end=0.125)
PIECEWISE = Schedule("piecewise", boundaries=(3, 7), factors=(0.5, 0.25))


@pytest.mark.parametrize(
    ("schedule", "scheduler_for"),
    [
        (WARM_UP, lambda o: lr_scheduler.LinearLR(o, 0.25, 1.0, total_iters=4)),
        (LINEAR, lambda o: lr_scheduler.LinearLR(o, 1.0, 0.125, total_iters=10)),
        (PIECEWISE, lambda o: lr_scheduler.MultiStepLR(o, [3, 7], gamma=0.5)),
    ],
)
def test_torch(schedule, scheduler_for):
    np.testing.assert_allclose(ours(schedule), in_torch(scheduler_for), rtol=1e-13)


def test_torch_counts_its_cosine_from_the_warm_up_and_climbs_back_after_the_end():
    def scheduler_for(optimizer):
        warm_up = lr_scheduler.LinearLR(optimizer, 0.25, 1.0, total_iters=4)
        cosine = lr_scheduler.CosineAnnealingLR(optimizer, T_max=10 - 4, eta_min=0.125)
        return lr_scheduler.SequentialLR(optimizer, [warm_up, cosine], milestones=[4])

    lrs, stock = ours(WARM_COSINE), in_torch(scheduler_for)
    np.testing.assert_allclose(lrs[:11], stock[:11], rtol=1e-13)
    np.testing.assert_allclose(lrs[11:], 0.125, rtol=1e-13)
    np.testing.assert_allclose(stock[11:], stock[9:6:-1], rtol=1e-13)


@pytest.mark.parametrize(
    ("schedule", "stock"),
    [
        (WARM_UP, optax.warmup_constant_schedule(0.25, 1.0, 4)),
        (COSINE, optax.cosine_decay_schedule(1.0, 10, alpha=0.125)),
        (WARM_COSINE, optax.warmup_cosine_decay_schedule(0.25, 1.0, 4, 10, end_value=0.125)),
        (LINEAR, optax.linear_schedule(1.0, 0.125, 10)),
        (PIECEWISE, optax.piecewise_constant_schedule(1.0, {3: 0.5, 7: 0.5})),
    ],
)
def test_optax(schedule, stock):
    # optax divides an int32 count, which gives a float32.
    np.testing.assert_allclose(ours(schedule), in_optax(stock), rtol=5e-7)


@pytest.mark.parametrize(
    ("schedule", "stock"),
    [
        (COSINE, schedules.CosineDecay(1.0, 10, alpha=0.125)),
        (WARM_COSINE, schedules.CosineDecay(0.25, 6, 0.125, warmup_target=1.0, warmup_steps=4)),
        (LINEAR, schedules.PolynomialDecay(1.0, 10, end_learning_rate=0.125)),
        (PIECEWISE, schedules.PiecewiseConstantDecay([3 - 1, 7 - 1], [1.0, 0.5, 0.25])),
    ],
)
def test_keras(schedule, stock):
    # Keras computes schedules in float32.
    np.testing.assert_allclose(ours(schedule), in_keras(stock), rtol=5e-7)
