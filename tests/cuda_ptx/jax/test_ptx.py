"""What XLA compiles for an H100, read from its PTX. This needs JAX's CUDA plugin, but no GPU."""

from functools import partial

import jax
import numpy as np
import optax
import pytest

import lion_jax
from lion_core import AdamW, Clip, Lamb, Lion, Schedule
from tests.cuda_ptx.conftest import INEXACT, assert_exact
from tests.support.rules import ANY_SHAPE

RECIPE = {"schedule": Schedule("cosine", 100, warmup_steps=10), "clip": Clip(global_norm=1.0)}


def by_update(tx, params, state, grads):
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def by_step(tx, params, state, grads):
    return lion_jax.step(tx, grads, state, params)


def problem(tx, dtype="float32", shapes=((768, 3072), (768,))):
    params = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    return params, jax.eval_shape(tx.init, params), params


def test_optax_shows_that_the_search_finds_approximations(compile_for_h100):
    tx = optax.adamw(0.1)
    _, ptx = compile_for_h100(partial(by_update, tx), *problem(tx))
    assert {"div.full.f32", "sqrt.approx.f32"} <= set(INEXACT.findall(ptx))


@pytest.mark.parametrize("name", ANY_SHAPE)
def test_each_rule(name, compile_for_h100):
    tx = lion_jax.from_rule(ANY_SHAPE[name](0.01, weight_decay=0.1))
    assert_exact(*compile_for_h100(partial(by_update, tx), *problem(tx)))


def test_muon(compile_for_h100):
    tx = lion_jax.muon(0.01, ns_steps=1)
    assert_exact(*compile_for_h100(partial(by_update, tx), *problem(tx, shapes=[(768, 3072)])))


@pytest.mark.parametrize("step", [by_update, by_step])
@pytest.mark.parametrize(
    ("kind", "dtype"), [(Lamb, "float32"), (Lion, "bfloat16"), (AdamW, "float64")]
)
def test_schedules_clipping_and_other_dtypes(kind, dtype, step, compile_for_h100):
    tx = lion_jax.from_rule(kind(0.01, weight_decay=0.1, **RECIPE))
    with jax.enable_x64(dtype == "float64"):
        hlo, ptx = compile_for_h100(partial(step, tx), *problem(tx, dtype))
    assert_exact(hlo, ptx)
    assert "div.rn.f64" in ptx


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_stochastic_rounding(dtype, compile_for_h100):
    tx = lion_jax.from_rule(AdamW(0.01, kahan=False, slot_dtype=dtype))
    assert_exact(*compile_for_h100(partial(by_update, tx), *problem(tx, dtype)))


def test_under_vmap(compile_for_h100):
    def step(lr, b2, *run):
        return by_step(lion_jax.adam(lr, b2=b2), *run)

    numbers = np.float32([0.1, 0.9])
    mapped = jax.vmap(step, (0, 0, None, None, None))
    assert_exact(*compile_for_h100(mapped, numbers, numbers, *problem(lion_jax.adam())))


def test_bias_correction_takes_few_kernels(compile_for_h100):
    tx = lion_jax.adamw()
    hlo, _ = compile_for_h100(partial(by_update, tx), *problem(tx))
    kernels = hlo[hlo.index("\nENTRY") :].count(" fusion(")
    assert 0 < kernels <= 10
