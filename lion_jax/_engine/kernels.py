"""The fused CPU kernels as custom calls, which write where their operands were.

XLA first copies an operand that was not donated, or that something else still reads.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from lion_core import _backend
from lion_core._backend import FORMATS, Layout, Pass, Program, call_on_scalars, norm_program

from .ops import JAX

#: By name, an array for each tensor.
Operands = dict[str, list[Array]]


def serves(program: Program) -> bool:
    """Whether the step can be cut into passes."""
    return not program.shape


def obstacle(passes: Sequence[Pass]) -> str | None:
    """Compiles the passes, or says why they cannot run in this process."""
    try:
        if reason := _backend.obstacle([sweep.body for sweep in passes]):
            return reason
        for sweep in passes:
            _target(sweep)
    except (ImportError, OSError) as error:
        return f"it needs llvmlite, from lion-suite's 'jax' extra ({error})"
    except jax.errors.JaxRuntimeError as error:
        return f"XLA has refused it ({error})"
    return None


def step(
    program: Program, passes: Sequence[Pass], shared: Mapping[str, Array], operands: Operands
) -> Operands:
    """The operands of tensors that share a program, after its passes."""
    new = dict(operands)
    inputs = {**shared, **{name: jnp.stack(operands[name]) for name in program.axes}}
    for sweep in passes:
        inputs |= _run(sweep, new, inputs)
    if program.axes:
        for name, values in call_on_scalars(JAX, program.small, inputs).items():
            new[name] = list(jnp.broadcast_to(values, len(operands[name])))
    return new


def norm(work: str, gradients: Mapping[str, list[Array]]) -> Array:
    """Over gradients, given by their dtype."""
    common, totals = norm_program(work, work), {}
    for stage, sweep in enumerate(common.passes):
        parts = [
            _run(norm_program(dtype, work).passes[stage], {"grad": grads}, totals)
            for dtype, grads in gradients.items()
        ]
        for name, kind in sweep.totals:
            reduce = jnp.sum if kind == "reduce_sum" else jnp.max
            totals[name] = reduce(jnp.concatenate([part[name] for part in parts]))
    return call_on_scalars(JAX, common.finish, totals)["norm"]


def _run(sweep: Pass, operands: Operands, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """Replaces the operands that the pass stores, and returns its totals for each tensor."""
    layout = Layout.of(sweep)
    sizes = [x.size for x in operands["grad"]]
    count = len(sizes)

    def column(name: str) -> Array:
        if name not in layout.earlier:
            return jnp.zeros(count, "int64")
        cells = jnp.broadcast_to(inputs[name], count)
        if sweep.setup.inputs[name] in FORMATS:
            return lax.bitcast_convert_type(cells.astype("float64"), "int64")
        return cells.astype("int64")

    table = jnp.stack([column(name) for name in layout.columns], 1)
    scalars = jnp.array([inputs[name].astype("float64") for name in layout.scalars], "float64")
    arguments, aliases = [_backend.agenda(sizes), table, scalars], {0: 0, 1: 1}
    results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arguments[:2]]
    stored = [name for name in layout.operands if name in sweep.body.outputs]
    for name in layout.operands:
        if name in stored and name in sweep.operands:
            aliases |= {len(arguments) + at: len(results) + at for at in range(count)}
        if name in stored:
            dtype = sweep.body.outputs[name]
            results += [jax.ShapeDtypeStruct(x.shape, dtype) for x in operands["grad"]]
        if name in sweep.operands:
            arguments += operands[name]
    call = jax.ffi.ffi_call(_target(sweep), results, input_output_aliases=aliases)
    _, table, *tensors = call(*arguments)
    for at, name in enumerate(stored):
        operands[name] = tensors[at * count : (at + 1) * count]
    return {name: table[:, layout.columns.index(name)] for name in layout.totals}


@cache
def _target(sweep: Pass) -> Any:
    name, address = _backend.handler(sweep)
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(address), platform="cpu")
    return name
