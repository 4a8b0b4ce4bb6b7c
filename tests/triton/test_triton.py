"""The Triton kernel: its values, its launches, and the code that it compiles to for GPUs."""

import math
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.flop_counter import FlopCounterMode

import lion_core
import lion_torch
from lion_core._backend import Layout, Target
from lion_core._backend import Shard as Box
from lion_core._compile.scheduler import Options, schedule
from lion_core._frontend import Form, program_for
from lion_core._ir.graph import Level
from lion_core._ir.value import symbol
from lion_engines.torch import capture, modes, self_check
from lion_engines.torch.runners import products
from lion_torch import optim
from tests.support.own_rules import Everything, NovoGrad
from tests.torch.devices import warm_optimizer, watched
from tests.torch.support import LAMB, RECIPE, Twin

pytest.importorskip("triton", reason="Triton has no build for this platform")

from lion_engines.torch.runners.triton import TritonRunner, written
from tests.support.rules import SHAPELESS

from .compiling import TARGETS, launches

LION, ADAMW = lion_core.Lion(weight_decay=0.1), lion_core.AdamW(weight_decay=0.1)
ADAFACTOR = lion_core.Adafactor()
SWEEP = [
    *((kind(weight_decay=0.1), "float32") for kind in SHAPELESS.values()),
    (lion_core.Lion(caution=True), "bfloat16"),
    (lion_core.AdamW(slot_dtype="bfloat16"), "bfloat16"),
    (lion_core.SGD(clip=RECIPE["clip"], kahan=False), "float16"),
    (lion_core.Lamb(), "float64"),
    (lion_core.AdamW(slot_dtype="int8"), "float32"),
    (lion_core.Lion(slot_dtype="int8"), "bfloat16"),
    (NovoGrad(), "float32"),
    (Everything(), "float32"),
]
INEXACT_PTX = re.compile(r"\bfma\.|\.approx|div\.full|\.ftz|\b(add|sub|mul)\.f(32|64)")
INEXACT_LLVM = re.compile(
    r"\b(fast|contract|afn|arcp|reassoc)\b|fmuladd|llvm\.fma|amdgcn\.(sqrt|rcp|rsq|fdiv)|!fpmath"
)
# `v_fma_mix` also widens a float16. With a factor of 1 or a term of -0, it fuses nothing.
FUSED_AMD = re.compile(r"v_(pk_)?(fma|mad|mac)\w*_f(?!32 \S+ \S+ (1\.0,|\S+ neg\(0\)))")
WIDE_LOAD = re.compile(r"ld\.global\.v(?:4\.b32|2\.b64)|global_load_dwordx4")
#: A thread of a nest takes four elements at a time, which in 16 bits is half as wide.
LOAD_OF_FOUR = re.compile(rf"{WIDE_LOAD.pattern}|ld\.global\.v2\.b32|global_load_dwordx2")
WIDE_STORE = re.compile(r"st\.global\.v(?:4\.b32|2\.b64)|global_store_dwordx4")
NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
@pytest.mark.parametrize("interpret", ["1", pytest.param("0", marks=NO_GPU)])
def test_values(interpret, marks):
    """In a new process, since Triton chooses its interpreter when it is imported."""
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-qm", marks, Path(__file__).with_name("kernels.py")],
        env={**os.environ, "TRITON_INTERPRET": interpret},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr


def compiled(rule, dtype, target, mode=None, **options):
    """All that a step launches."""
    with launches(target, **options) as seen:
        warm_optimizer(rule, [(16, 16)], getattr(torch, dtype), **mode or {})
    return seen


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def name(x):
    return x if isinstance(x, str) else type(x).__name__


def assert_exact_and_wide(kernels, load=WIDE_LOAD):
    for kernel in kernels:
        if "ptx" in kernel.asm:
            assert not INEXACT_PTX.search(kernel.code)
        else:  # There, exact division is spelled out in fused and approximate instructions.
            assert not INEXACT_LLVM.search(kernel.asm["llir"])
            roots = re.findall(r"v_sqrt_f32", kernel.code)  # Each is corrected by two of these:
            assert len(re.findall(r"v_fma_f32 \w+, -", kernel.code)) >= 2 * len(roots)
            assert kernel.code.count("v_rcp_f") == kernel.code.count("v_div_fixup_f")
        assert kernel.resources()[1] == 0
    passes = [kernel for kernel in kernels if kernel.is_pass and kernel.is_long]
    assert all(load.search(kernel.code) for kernel in passes)
    assert WIDE_STORE.search(passes[-1].code)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", slow("float16")])
@pytest.mark.parametrize(("rule", "slots"), [(LION, 1), (ADAMW, 2)], ids=["Lion", "AdamW"])
def test_lion_and_adamw_are_exact_wide_and_small(rule, slots, dtype, target):
    _, kernel = kernels = compiled(rule, dtype, target)
    assert_exact_and_wide(kernels)
    has_wide_root = target == "gfx942" and "sqrt.f64" in kernel.asm["llir"]  # Before Triton 3.9.
    assert kernel.resources()[0] <= (66 if has_wide_root else 64)
    wide = [len(access.findall(kernel.code)) for access in (WIDE_LOAD, WIDE_STORE)]
    assert wide == ([slots + 2, slots + 1] if dtype == "float32" else [slots, slots])
    assert not re.search(r"bar\.sync|s_barrier", kernel.code)
    assert rule is ADAMW or not FUSED_AMD.search(kernel.code)


@pytest.mark.parametrize("target", ["sm_90", "gfx942", slow("sm_80")])
@pytest.mark.parametrize(
    ("rule", "dtype", "moved"),
    [
        (ADAMW, "bfloat16", 14),
        slow(ADAMW, "float16", 18),
        slow(LION, "bfloat16", 10),
        slow(LION, "float16", 10),
    ],
    ids=lambda x: name(x) if not isinstance(x, int) else "",
)
def test_stochastic_rounding_takes_no_launch_and_no_byte_more(rule, dtype, moved, target):
    rule = rule.replace(kahan=False, slot_dtype=dtype)
    _, kernel = kernels = compiled(rule, dtype, target)
    assert_exact_and_wide(kernels)
    assert kernel.resources()[0] <= 96
    assert bytes_for_each_element(rule, dtype) == moved


def bytes_for_each_element(rule, dtype):
    """Read and written, of the arrays that have the parameter's size."""
    steps = program_for(rule, dtype, form=Form((16, 16))).schedule(Target())
    return sum(
        getattr(torch, kind).itemsize
        for loop in steps.loops
        for name, kind in [*loop.kernel.reads.items(), *loop.kernel.body.outputs.items()]
        if steps.arrays[loop.names[name]].is_local
    )


@pytest.mark.parametrize(
    ("rule", "dtype", "target"),
    [
        (LAMB.replace(no_decay=None), "float32", "sm_90"),
        (lion_core.SGD(clip=RECIPE["clip"]), "float64", "gfx942"),
        *(slow(rule, dtype, target) for rule, dtype in SWEEP for target in TARGETS),
    ],
    ids=name,
)
def test_other_kernels_are_exact_and_wide(rule, dtype, target):
    assert_exact_and_wide(compiled(rule, dtype, target, {"capturable": True}))


MATRICES = [(64, 64), (64, 8)]
KERNELS = [(8, 8, 64, 64), (8, 8, 64, 8), (8, 8, 3, 3)]


@pytest.mark.parametrize(
    ("rule", "dtype", "shapes", "target"),
    [
        (ADAFACTOR, "float32", MATRICES[:1], "sm_90"),
        *(
            slow(rule, dtype, shapes, target)
            for target in TARGETS
            for rule, dtype, shapes in [
                (ADAFACTOR, "float32", MATRICES + KERNELS),
                (ADAFACTOR.replace(momentum=0.9, kahan=False), "bfloat16", MATRICES + KERNELS),
                (lion_core.Muon(), "float32", MATRICES),
            ]
        ),
    ],
    ids=lambda x: name(x) if not isinstance(x, list) else "",
)
def test_rules_along_axes_are_exact_and_wide(rule, dtype, shapes, target):
    with launches(target) as seen:
        warm_optimizer(rule, shapes, getattr(torch, dtype))
    kernels = list({id(kernel.asm): kernel for kernel in seen}.values())
    assert_exact_and_wide(kernels, WIDE_LOAD if dtype == "float32" else LOAD_OF_FOUR)


def muons_work(build, shapes):
    """The launches of a warm step, its products, and all that it asks of torch."""
    params = [torch.empty(x, device="meta", requires_grad=True) for x in shapes]
    for param in params:
        param.grad = torch.empty_like(param)
    with launches() as seen:
        watched((optimizer := build(params)).step)
        seen.clear()
        watch = watched(optimizer.step)
    return len(seen) + len(watch.calls), [x for x in watch.calls if "mm" in x.name], watch


@pytest.fixture
def tensor_cores(monkeypatch):
    monkeypatch.setattr(products, "has_tensor_cores", lambda device: True)
    products.formats_on.cache_clear()
    yield
    products.formats_on.cache_clear()


def test_muon_takes_bfloat16_products_and_fewer_launches_than_stock(tensor_cores):
    shapes = [(768, 3072)] * 12
    ours, own, watch = muons_work(optim.Muon, shapes)
    assert not watch.faults
    assert [[x[1] for x in call.inputs + call.outputs] for call in own] == [
        [torch.bfloat16, torch.bfloat16, torch.float32]
    ] * 15
    assert all(x[1] != torch.float64 for call in watch.calls for x in call.inputs + call.outputs)
    assert ours == muons_work(optim.Muon, shapes[:1])[0] <= 100
    assert ours < muons_work(torch.optim.Muon, shapes)[0] / 2.5


def test_muon_skips_a_quarter_of_a_large_symmetric_product():
    with launches(), FlopCounterMode(display=False) as counter:
        warm_optimizer(lion_core.Muon(ns_steps=1), [(4096, 4096)])
    assert counter.get_total_flops() == 2 * 4096**3 * (0.75 + 0.75 + 1)


def test_adafactor_takes_the_same_launches_for_any_matrices_and_little_memory():
    work = []
    for shapes in ([(128256, 4096)], [(4096, 4096 + 4 * n) for n in range(40)]):
        with launches() as seen:
            optimizer = warm_optimizer(ADAFACTOR, shapes)
            seen.clear()
            watch = watched(optimizer.step)
        assert not watch.faults
        assert watch.peak < 0.01 * 4 * sum(map(math.prod, shapes))
        work.append((len(seen), len(watch.calls)))
    assert work == [(14, 1)] * 2
    assert bytes_for_each_element(ADAFACTOR, "float32") == 36


@pytest.mark.parametrize("target", ["sm_90", slow("sm_80"), slow("gfx942")])
def test_a_captures_upload_compiles_once_for_any_addresses(target):
    with launches(target) as seen:
        for word in (0, 1, 16, 2**31, 2**47):
            written(np.full(3, word), torch.device("meta"))
    assert [id(kernel.asm) for kernel in seen] == [id(seen[0].asm)] * 5


@pytest.mark.parametrize(
    ("target", "pattern"), [("sm_90", INEXACT_PTX), ("gfx942", FUSED_AMD)], ids=["PTX", "AMD"]
)
def test_the_checks_can_fail(target, pattern):
    with launches(target, enable_fp_fusion=True) as seen:
        list(unguarded_runner(1).run({}, {}, dict.fromkeys(("param", "grad"), np.zeros(1, int))))
    assert re.search(pattern, seen[0].code)


def unguarded_runner(tensors):
    x, y = (symbol(name, "float32", Level.ELEMENT) for name in ("param", "grad"))
    graph = (("param", x.raw("multiply", x).raw("add", x.raw("add", y)).node),)
    layout = Layout(schedule((graph,), Options()), [Box.whole((5,))] * tensors)
    return TritonRunner(layout, torch.device("meta"))


@pytest.mark.parametrize("capturable", [False, True])
@pytest.mark.parametrize(
    ("rule", "kernels"),
    [
        (LION, 2),
        (ADAMW.replace(clip=RECIPE["clip"]), 5),
        (lion_core.Lamb(), 4),
        (lion_core.Prodigy(), 7),
        (lion_core.ScheduleFreeAdamW(), 3),
    ],
    ids=name,
)
def test_a_step_never_waits_and_more_tensors_take_no_more_launches(rule, kernels, capturable):
    work = []
    for tensors in (2, 140):
        with launches() as seen:
            optimizer = warm_optimizer(rule, [(n,) for n in range(tensors)], capturable=capturable)
            optimizer.param_groups[0]["lr"] = torch.empty((), device="meta")
            seen.clear()
            watch = watched(optimizer.step)
        assert len(seen) == kernels
        assert not watch.faults
        work.append([(call.name, len(call.inputs)) for call in watch.calls])
    assert work[0] == work[1]


def test_more_groups_take_one_copy_and_no_launch_more():
    params = [param for _ in range(50) for param in on_meta()]
    with launches() as seen:
        optimizer = optim.AdamW([{"params": [x], "lr": 1 / n} for n, x in enumerate(params, 2)])
        watched(optimizer.step)
        seen.clear()
        watch = watched(optimizer.step)
    assert ([call.name for call in watch.calls], len(seen)) == (["_to_copy"], 2)


def on_meta(dtype=torch.float32, mesh=None):
    def tensor():
        x = torch.empty(4, 6, dtype=dtype, device="meta")
        return DTensor.from_local(x, mesh, [Shard(0)]) if mesh else x

    params = [tensor().requires_grad_() for _ in range(3)]
    for param in params:
        param.grad = tensor()
    return params


@pytest.mark.filterwarnings("error:torch.optim")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", [optim.SGD, optim.Muon])
def test_a_drop_in_without_capturable_is_captured(kind, dtype, monkeypatch):
    """Only stochastic rounding reads a count, which each replay must then advance."""
    with launches() as seen:
        optimizer = kind(on_meta(dtype), momentum=0.9)
        watched(optimizer.step)
        seen.clear()
        monkeypatch.setattr(capture, "is_capturing", lambda: True)
        watch = watched(optimizer.step)
    assert not watch.faults
    assert seen
    is_counted = any(call.name == "_foreach_clamp_max_" for call in watch.calls)
    assert is_counted == (dtype == torch.bfloat16)


def test_a_capture_that_we_refuse_is_left_to_torch(monkeypatch):
    optimizer = optim.SGD(on_meta())
    monkeypatch.setattr(capture, "is_capturing", lambda: True)
    with launches() as seen, pytest.warns(UserWarning, match="after an ordinary step"):
        watch = watched(optimizer.step)
    assert ([call.name for call in watch.calls], seen) == (["add_"] * 3, [])


@pytest.mark.filterwarnings("error:torch.optim")
@pytest.mark.parametrize("module", [lion_torch, optim], ids=lambda x: x.__name__)
def test_dtensors_are_captured_with_no_read(module, monkeypatch):
    """A capture refuses a new plan, and a `meta` tensor a read."""
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        params = on_meta(mesh=(mesh := init_device_mesh("cpu", (2,))))
        with launches() as seen:
            optimizer = module.AdamW(params, capturable=True)
            watched(optimizer.step)
            seen.clear()
            for param, new in zip(params, on_meta(mesh=mesh), strict=True):
                param.grad = new.grad
            monkeypatch.setattr(capture, "is_capturing", lambda: True)
            watch = watched(optimizer.step)
    finally:
        torch.distributed.destroy_process_group()
    assert (len(seen), watch.faults) == (2, set())


def test_new_gradients_take_one_copy_and_no_launch_more():
    with launches() as seen:
        runner = unguarded_runner(300)
        same, old, new = (np.arange(300) + start for start in range(3))
        list(runner.run({}, {}, {"param": same, "grad": old}))
        watch = watched(lambda: list(runner.run({}, {}, {"param": same, "grad": new})))
    assert ([call.name for call in watch.calls], len(seen)) == (["_to_copy"], 2)


@pytest.mark.parametrize("mode", [{"fused": False}, {"foreach": True}, {"foreach": False}], ids=str)
def test_plain_operations_can_be_asked_for(mode):
    assert not compiled(LION, "float32", None, mode)


@pytest.mark.parametrize("compiler", [None, "absent-cc", "/bin/false"])
def test_without_a_c_compiler_the_warning_names_that_cause(compiler, monkeypatch, tmp_path):
    """Triton builds a module for the driver before its first launch."""
    from triton.backends.nvidia.driver import CudaUtils

    for variable in ("PATH", "TRITON_CACHE_DIR", "TRITON_LIBCUDA_PATH"):
        monkeypatch.setenv(variable, str(tmp_path))
    monkeypatch.setenv("CC", compiler) if compiler else monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr("lion_engines.torch.runners.triton.launch", lambda *_: CudaUtils())
    monkeypatch.setattr(modes, "TRITON_DEVICES", {"cpu"})
    monkeypatch.setattr(self_check, "_verdicts", {})
    with pytest.warns(RuntimeWarning, match="Triton needs a working C compiler") as warned:
        Twin(LION).run(2)
    assert len(warned) == 1
