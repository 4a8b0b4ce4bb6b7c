"""The CPU kernels as custom calls in a TensorFlow graph, which only XLA can run.

TensorFlow has no Python for this. Handlers are registered through the C interface of its XLA, and a
call is a module of StableHLO in the operation `XlaCallModule`.
"""

import ctypes
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import tensorflow as tf

from lion_core._backend import SCALARS, Function, Level, Program, symbol
from lion_core._backends import cpu

from ..kernels import Type, Xla, scalars
from .ops import TF, compile_once
from .private import call_module

_TYPES = {"float16": "f16", "bfloat16": "bf16", "float32": "f32", "float64": "f64", "uint8": "ui8"}
_TYPES |= {f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)}

# XLA's c_api.h, in 64-bit words. A handler has had its present form since this minor version.
_VERSION, _REGISTER, _OLDEST_MINOR = 4, 9, 3


def can_run(programs: Iterable[Program]) -> bool:
    functions = [program.generic.dense(False) for program in programs]
    return bool(call_module()) and _is_usable() and not cpu.obstacle(functions)


class _TensorFlow(Xla):
    ops = TF

    def zeros(self, shape: tuple[int, ...], dtype: str) -> Any:
        return tf.fill(shape, TF.constant(0, dtype))

    def call(
        self, handler: Any, inputs: Sequence[Any], types: Sequence[Type], aliases: Mapping[int, int]
    ) -> Sequence[Any]:
        inputs = list(map(tf.convert_to_tensor, inputs))
        given = [_type(x.shape, x.dtype.name) for x in inputs]
        names, made = [f"%x{at}" for at in range(len(inputs))], [_type(*x) for x in types]
        aliased = (
            f"#stablehlo.output_operand_alias<output_tuple_indices=[{result if types[1:] else ''}],"
            f" operand_index={operand}, operand_tuple_indices=[]>"
            for operand, result in aliases.items()
        )
        join = ", ".join
        arguments = join(map("{}: {}".format, names, given))
        module = f"""func.func @main({arguments}) -> ({join(made)}) {{
          %y:{len(made)} = "stablehlo.custom_call"({join(names)}) {{
            call_target_name = "{_register(handler)}", api_version = 4 : i32, backend_config = {{}},
            output_operand_aliases = [{join(aliased)}]
          }} : ({join(given)}) -> ({join(made)})
          return {join(f"%y#{at}" for at in range(len(made)))} : {join(made)}
        }}"""
        shapes, dtypes = zip(*types, strict=True)
        return call_module()(inputs, 9, module, Sout=shapes, Tout=dtypes, platforms=["CPU"])


XLA = _TensorFlow()


def _type(shape: Iterable[int], dtype: str) -> str:
    return f"tensor<{''.join(f'{n}x' for n in shape)}{_TYPES[dtype]}>"


@cache
def _is_usable() -> bool:
    """Whether llvmlite is there, and a trial of this TensorFlow's XLA gives the right result."""
    with suppress(ImportError, OSError, tf.errors.OpError), tf.init_scope(), tf.device("CPU"):
        if _api() and not cpu.obstacle([]):
            negation = Function.cut({"y": (-symbol("x", "float32", Level.STEP)).node})

            def trial(values: Mapping[str, Any]) -> Any:
                return scalars(XLA, negation, {"x": tf.reshape(values["x"], ())})[SCALARS]

            return bool(compile_once(trial, {"x": "float32"})({"x": tf.ones(())})[0] == -1)
    return False


@cache
def _api() -> Any:
    """From the library that is loaded. A wheel may hold copies of it, which must stay unloaded."""
    for path in Path(tf.sysconfig.get_lib()).glob("libtensorflow_framework.*"):
        with suppress(OSError, AttributeError):
            get = ctypes.CDLL(str(path), os.RTLD_NOLOAD).XLA_FFI_GetApi
            get.restype = ctypes.POINTER(ctypes.c_int64)
            minor, major = divmod(get()[_VERSION], 2**32)
            return get() if major == 0 and minor >= _OLDEST_MINOR else None
    return None


@cache
def _register(handler: Any) -> Any:
    """The struct has its size, an extension, two strings, and a handler for each stage."""
    strings: Any = handler.name.encode(), b"Host"
    spans: Any = (n for x in strings for n in (ctypes.cast(x, ctypes.c_void_p).value, len(x)))
    struct = (ctypes.c_int64 * 12)(8 * 12, 0, *spans, 0, 0, 0, handler.address)
    if ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(_api()[_REGISTER])(struct):
        raise OSError("TensorFlow's XLA has refused the kernel")
    return handler.name
