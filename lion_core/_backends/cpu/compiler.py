"""From generated LLVM instructions to a function that Python can call."""

import ctypes
import hashlib
import inspect
import threading
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any, NamedTuple

import llvmlite
from llvmlite import binding, ir

from ..._ir.graph import Function
from .disk_cache import cached

_engines: list[Any] = []  # An engine owns its code's memory.
_lock = threading.Lock()


class Compiled(NamedTuple):
    """A function of int64 arguments. The `digest` is the same in every process."""

    call: Callable[..., None]  # It releases the GIL.
    address: int
    digest: str


@cache
def compiled(emit: Callable[..., None], subject: Hashable = None) -> Compiled:
    """The function whose body `emit(builder, subject, *arguments)` writes."""
    text = source(emit, subject)
    address = load(text).get_function_address("kernel")
    call = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * _arguments(emit))(address)
    return Compiled(call, address, hashlib.sha256(text.encode()).hexdigest())


def load(text: str) -> Any:
    """An engine that holds a copy of the module's machine code."""

    def build() -> bytes:
        machine = target_machine()
        return machine.emit_object(optimised(text, machine))

    with _lock:
        code = cached(f"{llvmlite.__version__}{_host()}{text}", build)
        engine = binding.create_mcjit_compiler(binding.parse_assembly(""), target_machine())
        engine.add_object_file(binding.ObjectFileRef.from_data(code))
        engine.finalize_object()
        _engines.append(engine)
        return engine


def obstacle(functions: Sequence[Function]) -> str | None:
    """Why these functions cannot run here, if they cannot."""
    try:
        binding.check_jit_execution()
    except OSError as error:
        return f"this process may not run generated code ({error})"
    triple, _, features = _host()
    uses_float16 = any(step.dtype == "float16" for each in functions for step in each.code)
    has_float16 = "+f16c" in features or triple.startswith(("aarch64", "arm64"))
    return "this processor lacks float16" if uses_float16 and not has_float16 else None


def has_feature(name: str) -> bool:
    """Whether this processor has an instruction set, by LLVM's name for it."""
    return f"+{name}" in _host()[2].split(",")


def source(emit: Callable[..., None], subject: Hashable) -> str:
    builder = define(ir.Module(), "kernel", ir.VoidType(), _arguments(emit))
    emit(builder, subject, *builder.function.args)
    builder.ret_void()
    return str(builder.module)


def _arguments(emit: Callable[..., None]) -> int:
    return len(inspect.signature(emit).parameters) - 2


def define(module: Any, name: str, result: Any, addresses: int) -> Any:
    """The builder of a new function that takes so many addresses."""
    function = ir.Function(module, ir.FunctionType(result, [ir.IntType(64)] * addresses), name)
    function.attributes.add("nounwind")
    return ir.IRBuilder(function.append_basic_block())


def optimised(text: str, machine: Any) -> Any:
    module = binding.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    tuning = binding.create_pipeline_tuning_options(speed_level=3)
    tuning.loop_vectorization = tuning.loop_unrolling = False  # The vectors are spelled out.
    passes = binding.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return module


def target_machine() -> Any:
    """A new one each time, since an engine takes over the one that it is given."""
    triple, processor, features = _host()
    target = binding.Target.from_triple(triple)
    return target.create_target_machine(processor, features, opt=3, jit=True)


@cache
def _host() -> tuple[str, str, str]:
    """The platform, the processor and its instruction sets."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    try:
        features = binding.get_host_cpu_features().flatten()
    except RuntimeError:  # Not every platform tells.
        features = ""
    return binding.get_process_triple(), binding.get_host_cpu_name(), features
