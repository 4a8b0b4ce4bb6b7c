"""Compiling for an H100 with JAX's CUDA plugin, which needs no GPU for that."""

import re
from functools import partial

import jax
import pytest
from jax.experimental.topologies import get_topology_desc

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


@pytest.fixture
def compile_for_h100(tmp_path):
    """From a function and its arguments' shapes to the optimised HLO and the PTX."""
    (device,) = get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x1").devices
    there = partial(jax.ShapeDtypeStruct, sharding=jax.sharding.SingleDeviceSharding(device))

    def run(function, *arguments):
        shapes = jax.tree.map(lambda x: there(x.shape, x.dtype), arguments)
        dump = {"xla_dump_to": str(tmp_path), "xla_dump_emitter_re": "ptx"}
        compiled = jax.jit(function).lower(*shapes).compile(dump)
        ptx = "".join(path.read_text() for path in tmp_path.glob("*.ptx"))
        assert ".target sm_90" in ptx
        return compiled.as_text(), ptx

    return run


def assert_exact(hlo, ptx):
    assert not INEXACT.findall(ptx)
    assert " while(" not in hlo
