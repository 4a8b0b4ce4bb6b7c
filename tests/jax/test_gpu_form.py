"""The program that a GPU gets, run on the CPU. `tests/cuda_ptx` reads what XLA makes of it."""

import re
from functools import partial

import jax
import numpy as np
import optax
import pytest
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

import lion_jax
from lion_core import Adam, Clip, Lamb
from lion_engines.jax import gpu
from tests.support.identical import assert_identical

from .helpers import assert_same_run, reference, step, train
from .test_identical import wide_problem


def lowered_for(platform, function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,))


@pytest.mark.parametrize(
    ("rule", "platform"),
    [
        (Adam(0.01), "cuda"),
        pytest.param(Lamb(0.01, clip=Clip(global_norm=1.0)), "rocm", marks=pytest.mark.slow),
    ],
)
def test_it_has_the_same_values_with_no_loop_and_no_narrow_quotient_or_root(rule, platform):
    tx = lion_jax.from_rule(rule)
    params, stream = wide_problem("float32", extremes=isinstance(rule, Adam))
    arguments = partial(step, tx), params, tx.init(params), stream[0]
    on_gpu, on_others = lowered_for(platform, *arguments), lowered_for("tpu", *arguments)
    unwanted = re.compile(r"stablehlo\.(while)|stablehlo\.(divide|sqrt) .*f32>")
    assert len(set(unwanted.findall(on_others.as_text()))) == 3
    assert "f64" not in on_others.as_text()
    assert not unwanted.findall(on_gpu.as_text())
    actual = train(tx, params, stream, lambda _: on_gpu.compile())
    assert_same_run(actual, reference(rule, params, stream))


def test_rounding_twice_gives_the_nearest_quotient_and_root():
    a, b = np.random.default_rng(0).integers(2**23, 2**31 - 2**23, (2, 10**6), "int32").view("f4")
    both = lowered_for("cuda", lambda a, b: (gpu.divide(a, b), gpu.sqrt(a)), a, b).compile()
    quotient, root = map(np.asarray, both(a, b))
    with np.errstate(all="ignore"):
        normal = a / b > 2.0**-126
        assert_identical(quotient[normal], (a / b)[normal], "quotient")
    assert_identical(root, np.sqrt(a), "root")


@pytest.mark.parametrize("tx", [lion_jax.sgd(1.0), optax.sgd(1.0)], ids=["ours", "optax's"])
def test_step_flushes_its_sum_where_the_device_keeps_subnormals(tx):
    """StableHLO's own interpreter keeps them, as a GPU does."""
    p, g = np.float32([1e-40, 1.5e-38, 3]), np.float32([0, 1.4e-38, 1])
    lowered = lowered_for("cuda", lambda p, g: lion_jax.step(tx, g, tx.init(p), p)[0], p, g)
    module = lowered.compiler_ir()
    with module.context:
        (new,) = stablehlo.eval_module(module, [ir.DenseElementsAttr.get(x) for x in (p, g)])
        assert np.asarray(ir.DenseElementsAttr(new)).tolist() == [0, 0, 2]
