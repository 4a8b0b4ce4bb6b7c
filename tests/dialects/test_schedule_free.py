"""Schedule-Free's weights to evaluate, its saved state and its drop-ins, against each library's."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import schedulefree
import torch

import lion_jax
import lion_jax.optax
import lion_torch
from lion_core import Schedule, ScheduleFreeAdamW
from tests.support.identical import assert_identical

START, *GRADS = np.random.default_rng(0).normal(size=(9, 300))
SETTINGS = {"lr": 0.1, "weight_decay": 0.1, "warmup_steps": 6, "r": 0.5}


def in_torch(kind, start=START, **settings):
    param = torch.tensor(start, requires_grad=True)
    return param, kind([param], foreach=False, **settings)


def stepped(param, optimizer, grads):
    optimizer.train()
    for grad in grads:
        param.grad = torch.tensor(grad)
        optimizer.step()
    optimizer.eval()
    return param.detach().numpy().copy()


@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize("order", [1, -1])
def test_the_authors_run_and_ours_go_on_from_each_other(mode, order):
    first, second = (schedulefree.AdamWScheduleFree, lion_torch.ScheduleFreeAdamW)[::order]
    expected = stepped(*in_torch(first, **SETTINGS), GRADS)
    param, optimizer = in_torch(first, **SETTINGS)
    for at, kind in enumerate([second, first]):
        stepped(param, optimizer, GRADS[2 * at : 2 * at + 2])
        getattr(optimizer, mode)()
        saved = copy.deepcopy(optimizer.state_dict())
        param, optimizer = in_torch(kind, param.detach().numpy())
        optimizer.load_state_dict(saved)
    np.testing.assert_allclose(stepped(param, optimizer, GRADS[4:]), expected, rtol=0, atol=1e-13)


def test_a_tensor_whose_first_gradient_is_late_starts_from_its_weights():
    rule, params = ScheduleFreeAdamW(0.1), {"early": START, "late": START}
    state = rule.init(params)
    tensors = {name: torch.tensor(x, requires_grad=True) for name, x in params.items()}
    theirs = schedulefree.AdamWScheduleFree(tensors.values(), 0.1)
    theirs.train()
    for at, grad in enumerate(GRADS):
        grads = {"early": grad, "late": grad if at > 3 else None}
        params, state = rule.step(params, grads, state)
        for name, x in grads.items():
            tensors[name].grad = None if x is None else torch.tensor(x)
        theirs.step()
        if at == 3:
            assert_identical(rule.eval_params(state, params)["late"], START)
    theirs.eval()
    found = rule.eval_params(state, params)["late"]
    np.testing.assert_allclose(found, tensors["late"].detach(), rtol=0, atol=1e-13)


def test_a_late_group_and_a_late_tensor_average_as_the_authors_do():
    def run(kind):
        early, thawed, late = (torch.tensor(START, requires_grad=True) for _ in range(3))
        optimizer = kind([early, thawed], betas=(0.9, 0.0), **SETTINGS)  # No bias to correct.
        optimizer.train()
        for at, grad in enumerate(GRADS):
            if at == 3:
                optimizer.add_param_group({"params": [late], "train_mode": True})
            for param in (early, thawed, late) if at >= 3 else (early,):
                param.grad = torch.tensor(grad)
            optimizer.step()
        optimizer.eval()
        return torch.stack([early, thawed, late]).detach()

    found, expected = map(run, (lion_torch.ScheduleFreeAdamW, schedulefree.AdamWScheduleFree))
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-13)


def test_what_cannot_work_is_refused_and_int8_spares_z():
    with pytest.raises(ValueError, match=r"betas\[0\] must be above 0"):
        ScheduleFreeAdamW(betas=(0.0, 0.999))
    falling = Schedule("linear", 10, peak=0.9, end=0.5)
    ScheduleFreeAdamW(betas=(0.9, falling)).init(START)
    with pytest.raises(ValueError, match="beta1 cannot be a Schedule: the weights to evaluate"):
        ScheduleFreeAdamW(betas=(falling, 0.999)).init(START)
    with pytest.raises(ValueError, match="z holds weights"):
        ScheduleFreeAdamW(slot_dtype={"z": "int8"})
    slots = ScheduleFreeAdamW(slot_dtype="int8").init(np.float32(START)).slots
    assert (slots["z"].dtype, slots["exp_avg_sq"].dtype) == ("float32", "int8")


def in_jax(tx, dtype="float32"):
    params = {"w": jnp.asarray(START, dtype)}
    state, step = tx.init(params), jax.jit(lambda *x: lion_jax.step(tx, *x))
    for grad in GRADS:
        params, state = step({"w": jnp.asarray(grad, dtype)}, state, params)
    return state, params


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "arguments",
    [
        {"learning_rate": optax.linear_schedule(0.01, 0.1, 5), "b1": 0.8},
        pytest.param({"learning_rate": 0.1, "warmup_steps": 5}, marks=pytest.mark.slow),
        pytest.param({"learning_rate": 0.1, "weight_lr_power": 0.0}, marks=pytest.mark.slow),
    ],
)
def test_the_drop_in_has_optaxs_state_and_its_weights_to_evaluate(arguments):
    arguments = arguments | {"b2": 0.875}  # In float32, optax's 1 - 0.999**t has five digits.
    modules = optax.contrib, lion_jax.optax.contrib
    stock, ours = (in_jax(x.schedule_free_adamw(**arguments)) for x in modules)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5, 1e-6), ours, stock)
    expected = optax.contrib.schedule_free_eval_params(*stock)["w"]
    for evaluate in (lion_jax.optax.contrib.schedule_free_eval_params, lion_jax.eval_params):
        np.testing.assert_allclose(evaluate(*ours)["w"], expected, atol=2e-6)
    own = in_jax(lion_jax.schedule_free_adamw(like="optax", **arguments))
    assert_identical(own[1]["w"], ours[1]["w"])


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"kahan": True, "slot_dtype": "int8"}, {}])
def test_the_drop_in_in_16_bits_evaluates_as_our_own_factory(options):
    tx = lion_jax.optax.contrib.schedule_free_adamw(0.1, **options)
    start = {"w": jnp.asarray(START, "bfloat16")}
    assert_identical(tx.init(start).z["w"].astype("bfloat16"), start["w"])
    state, params = in_jax(tx, "bfloat16")
    stored = {"z": "bfloat16", "exp_avg_sq": options.get("slot_dtype", "bfloat16")}
    own = lion_jax.schedule_free_adamw(0.1, like="optax", kahan=bool(options), slot_dtype=stored)
    expected = lion_jax.eval_params(*in_jax(own, "bfloat16"))["w"]
    assert_identical(lion_jax.eval_params(state, params)["w"], expected)
    found = optax.contrib.schedule_free_eval_params(state, params)["w"]
    np.testing.assert_allclose(np.float32(found), np.float32(expected), 2**-5, 2**-7)
