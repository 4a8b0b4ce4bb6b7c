"""Prodigy in JAX: the drop-in beside optax's own, on a problem where `d` grows."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lion_jax
from lion_jax import optax as drop_in

pytestmark = pytest.mark.filterwarnings("error")  # As when optax's code takes the step.
START, GOAL = (
    {"w": jnp.linspace(*ends, 64).astype("bfloat16").astype("float32"), "b": jnp.full(3, ends[0])}
    for ends in ((1.0, 2.0), (-1.0, 0.5))
)


def train(optimizer, steps=30, params=START, state=None):
    def step(run, _):
        params, state = run
        grads = jax.tree.map(lambda x, goal: (x - goal).astype(x.dtype), params, GOAL)
        updates, state = optimizer.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), None

    state = optimizer.init(params) if state is None else state
    return jax.lax.scan(step, (params, state), length=steps)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.contrib.prodigy(weight_decay=0.1, weight_decay_mask={"w": True, "b": False}),
        lambda x: x.inject_hyperparams(x.contrib.prodigy)(0.5, beta3=0.9),
        lambda x: x.chain(
            x.clip_by_global_norm(1.0), x.contrib.prodigy(safeguard_warmup=True, estim_lr_coef=8.0)
        ),
    ],
)
def test_the_drop_in_goes_on_from_optaxs_state_as_optax_does(make):
    start = train(make(optax), 10)
    with jax.enable_x64():
        start = jax.tree.map(lambda x: x.astype(float) if x.dtype == "float32" else x, start)
        ours, theirs = (train(make(x), 50, *start) for x in (drop_in, optax))
        assert optax.tree.get(theirs[1], "estim_lr") > 1e-3
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-7, 1e-12), ours, theirs)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("kahan", [False, True])
def test_the_drop_in_trains_16_bit_weights(dtype, kahan):
    params = {"w": jnp.tile(START["w"], (256, 1)).astype(dtype), "b": START["b"].astype(dtype)}
    schedule = optax.cosine_decay_schedule(1.0, 200)
    params, _ = train(
        drop_in.contrib.prodigy(schedule, **{"kahan": True} if kahan else {}), 200, params
    )
    assert abs(params["w"] - GOAL["w"]).max() < 0.05


def test_a_zeroed_state_starts_from_the_weights_of_then():
    optimizer = lion_jax.prodigy()
    zeroed = jax.tree.map(jnp.zeros_like, optimizer.init(START))
    jax.tree.map(np.testing.assert_array_equal, train(optimizer, state=zeroed), train(optimizer))


def test_the_drop_ins_scalars_are_no_parameters():
    optimizer = drop_in.contrib.prodigy()
    marked = optax.tree_map_params(optimizer, lambda x: "param", optimizer.init(START))
    assert marked.params0 == {"w": "param", "b": "param"}
    assert marked.estim_lr.shape == marked.count.shape == ()
