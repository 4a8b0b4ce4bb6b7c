"""`jax.jit` for tests that are not about the compiler. Compiling is most of their time."""

from functools import cache

import jax

_OPTIONS = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_parallel_codegen_split_count": 1,
}


def quick_jit(function):
    options = {name: value for name, value in _OPTIONS.items() if _is_known(name)}
    return jax.jit(function, compiler_options=options)


@cache
def _is_known(name):
    """XLA's options come and go."""
    try:
        jax.jit(abs).lower(1.0).compile({name: _OPTIONS[name]})
    except jax.errors.JaxRuntimeError:
        return False
    return True
