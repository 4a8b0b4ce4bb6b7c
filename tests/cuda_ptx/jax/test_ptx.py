"""What XLA compiles for an H100, read from its PTX. This needs JAX's CUDA plugin, but no GPU."""

import re
from functools import partial

import jax
import numpy as np
import optax
import pytest
from jax.experimental.topologies import get_topology_desc

import lion_jax
from lion_core import AdamW, Clip, Lamb, Lion, Schedule
from lion_core._define.registry import BUILT_IN

H100 = """
    platform_name: "CUDA"
    device_description_str: "NVIDIA H100"
    gpu_device_info {
        cuda_compute_capability { major: 9 }
        core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
        threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
        registers_per_block_limit: 65536  registers_per_core_limit: 65536
        block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
        shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
        shared_memory_per_core: 233472  l2_cache_size: 52428800
        device_memory_size: 85000000000  memory_bandwidth: 3350000000000
    }
"""
INEXACT = re.compile(r"\b(?:div\.full|\w+\.approx|fma\.\w+|mad\.\w+)[.\w]*\.f(?:32|64)\b")
RECIPE = {"schedule": Schedule("cosine", 100, warmup_steps=10), "clip": Clip(global_norm=1.0)}


@pytest.fixture
def compile_for_h100(tmp_path):
    """From a function and its arguments' shapes to the optimised HLO and the PTX."""
    (device,) = get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x1").devices
    there = partial(jax.ShapeDtypeStruct, sharding=jax.sharding.SingleDeviceSharding(device))

    def run(function, *arguments):
        shapes = jax.tree.map(lambda x: there(x.shape, x.dtype), arguments)
        compiled = jax.jit(function).lower(*shapes).compile({"xla_dump_to": str(tmp_path)})
        ptx = "".join(path.read_text() for path in tmp_path.glob("*.ptx"))
        assert ".target sm_90" in ptx
        return compiled.as_text(), ptx

    return run


def by_update(tx, params, state, grads):
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def by_step(tx, params, state, grads):
    return lion_jax.step(tx, grads, state, params)


def problem(tx, dtype="float32"):
    params = [jax.ShapeDtypeStruct(shape, dtype) for shape in [(768, 3072), (768,)]]
    return params, jax.eval_shape(tx.init, params), params


def assert_exact(hlo, ptx):
    assert not INEXACT.findall(ptx)
    assert " while(" not in hlo


def test_optax_shows_that_the_search_finds_approximations(compile_for_h100):
    tx = optax.adamw(0.1)
    _, ptx = compile_for_h100(partial(by_update, tx), *problem(tx))
    assert {"div.full.f32", "sqrt.approx.f32"} <= set(INEXACT.findall(ptx))


@pytest.mark.parametrize("name", BUILT_IN)
def test_each_rule(name, compile_for_h100):
    tx = lion_jax.from_rule(BUILT_IN[name](0.01, weight_decay=0.1))
    assert_exact(*compile_for_h100(partial(by_update, tx), *problem(tx)))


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
