"""The Triton kernel: its values, and the PTX that it compiles to for an H100."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import lion_core
from lion_core._backends import triton_source
from lion_core._compile.layout import Layout
from lion_core._compile.program import norm_program
from lion_core._compile.tracing import program_for
from lion_core._define.registry import BUILT_IN
from tests.support.own_rules import Everything, NovoGrad
from tests.torch.support import RECIPE

triton = pytest.importorskip("triton", reason="Triton has no build for this platform")

from triton.backends.compiler import GPUTarget  # noqa: E402

from lion_torch._runners.triton import jit  # noqa: E402

INEXACT = re.compile(r"\bfma\.|\.approx|div\.full|\b(add|sub|mul)\.f(32|64)")
NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("interpret", ["1", pytest.param("0", marks=NO_GPU)])
def test_values(interpret):
    """In a new process, since Triton chooses its interpreter when it is imported."""
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("kernels.py")],
        env={**os.environ, "TRITON_INTERPRET": interpret},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr


def ptx(source, types, **options):
    signature = {name: types.get(name, "*i64") for name in source.arguments}
    compiled = triton.compile(
        triton.compiler.ASTSource(jit(source), signature),
        target=GPUTarget("cuda", 90, 32),
        options={**triton_source.OPTIONS, **options},
    )
    return compiled.asm["ptx"]


def pass_ptx(sweep, **options):
    scalars = dict.fromkeys(Layout.of(sweep).scalars, "*fp64")
    return ptx(triton_source.pass_source(sweep), scalars, **options)


def scalar_ptx(function):
    source = triton_source.scalar_source(function)
    return ptx(source, dict.fromkeys(source.arguments, "*fp64"))


@pytest.mark.parametrize(
    ("rule", "dtype"),
    [
        *((kind(weight_decay=0.1), "float32") for kind in BUILT_IN.values()),
        (lion_core.Lion(caution=True), "bfloat16"),
        (lion_core.SGD(**RECIPE), "float16"),
        (lion_core.Lamb(), "float64"),
        (NovoGrad(), "float32"),
        (Everything(), "float32"),
    ],
    ids=lambda x: x if isinstance(x, str) else type(x).__name__,
)
def test_ptx_rounds_every_operation_once(rule, dtype):
    program = program_for(rule, dtype)
    for code in [scalar_ptx(program.scalars), *map(pass_ptx, program.passes)]:
        assert not INEXACT.search(code)


def test_the_global_norm_and_the_upload_compile():
    program = norm_program("float32", "float32")
    for code in [scalar_ptx(program.finish), *map(pass_ptx, program.passes)]:
        assert not INEXACT.search(code)
    upload = triton_source.upload_source(16)
    assert "st.global" in ptx(upload, dict.fromkeys(upload.arguments[1:], "i64"))


def test_the_ptx_check_can_fail():
    sweep = program_for(lion_core.Adagrad(), "float32").passes[0]
    assert INEXACT.search(pass_ptx(sweep, enable_fp_fusion=True))
