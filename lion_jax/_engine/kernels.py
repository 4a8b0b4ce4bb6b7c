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

#: XLA's time to compile a call grows faster than the square of its number of tensors.
_PER_CALL = 64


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
    common = norm_program(work, work)
    totals: dict[str, Array] = {}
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
    layout, count = Layout.of(sweep), len(operands["grad"])

    def column(name: str) -> Array:
        if name not in layout.earlier:
            return jnp.zeros(count, "int64")
        cells = jnp.broadcast_to(inputs[name], count)
        if sweep.setup.inputs[name] in FORMATS:
            return lax.bitcast_convert_type(cells.astype("float64"), "int64")
        return cells.astype("int64")

    table = jnp.stack([column(name) for name in layout.columns], 1)
    scalars = jnp.array([inputs[name].astype("float64") for name in layout.scalars], "float64")
    parts = [slice(at, at + _PER_CALL) for at in range(0, count, _PER_CALL)]
    calls = [
        _call(sweep, table[part], scalars, {name: x[part] for name, x in operands.items()})
        for part in parts
    ]
    for name in calls[0][1]:
        operands[name] = [x for _, stored in calls for x in stored[name]]
    table = jnp.concatenate([rows for rows, _ in calls])
    return {name: table[:, layout.columns.index(name)] for name in layout.totals}


def _call(sweep: Pass, table: Array, scalars: Array, operands: Operands) -> tuple[Array, Operands]:
    """The table with the totals in it, and the operands that the pass stores."""
    names, grads = Layout.of(sweep).operands, operands["grad"]
    stored, count = [name for name in names if name in sweep.body.outputs], len(grads)
    arguments: list[Any] = [_backend.agenda([x.size for x in grads]), table, scalars]
    aliases = {0: 0, 1: 1}
    results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arguments[:2]]
    for name in names:
        if name in stored and name in sweep.operands:
            aliases |= {len(arguments) + at: len(results) + at for at in range(count)}
        if name in stored:
            results += [jax.ShapeDtypeStruct(x.shape, sweep.body.outputs[name]) for x in grads]
        if name in sweep.operands:
            arguments += operands[name]
    call = jax.ffi.ffi_call(_target(sweep), results, input_output_aliases=aliases)
    _, table, *tensors = call(*arguments)
    return table, {name: tensors[at * count : (at + 1) * count] for at, name in enumerate(stored)}


@cache
def _target(sweep: Pass) -> Any:
    name, address = _backend.handler(sweep)
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(address), platform="cpu")
    return name
