"""A schedule's loops as custom calls of the CPU kernels, which write where their operands were.

XLA first copies an operand that was not donated, or that something else still reads. It computes
the products itself, between the calls.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from lion_core import _backend
from lion_core._backend import (
    EXTENTS,
    SCALAR,
    SCALARS,
    SUMS,
    WORKSPACE,
    Call,
    Exchange,
    Formats,
    Function,
    Gradient,
    KernelSchedule,
    Layout,
    Program,
    Shard,
    Target,
    norm_schedule,
    waves,
)

from .ops import JAX

#: By name, an array for each tensor.
Operands = dict[str, list[Array]]

#: XLA's time to compile a call grows faster than the square of its number of tensors.
_PER_CALL = 64
#: From so many elements, times the loops, handing a step to another thread costs little.
_LEAST_IN_BACKGROUND = 2**20


def obstacle(programs: Iterable[Program]) -> str | None:
    """Why the kernels cannot run in this process, if they cannot."""
    try:
        if reason := _backend.obstacle([x.generic.dense(False) for x in programs]):
            return reason
        _register(_backend.handler(None))
    except (ImportError, OSError) as error:
        return f"it needs llvmlite, from lion-suite's 'jax' extra ({error})"
    except jax.errors.JaxRuntimeError as error:
        return f"XLA has refused it ({error})"
    return None


def target(program: Program, output: str = "param") -> Target:
    """XLA has no product on a CPU that is faster than the kernels' own."""
    is_own = program.multiplies and _backend.has_int16_products()
    return Target(output, products=Formats("int16", long="int16") if is_own else Formats())


def scalars(function: Function, numbers: Mapping[str, Array]) -> dict[str, Array]:
    """A step's scalars as one array. XLA would run a loop, and dozens of operations, for them."""
    dtype = next(iter(function.outputs.values()), "float32")
    name = _register(_backend.scalar_handler(function))
    call = jax.ffi.ffi_call(name, jax.ShapeDtypeStruct((len(function.outputs),), dtype))
    return {SCALARS: call(*(numbers[x] for x in function.inputs))}


def unpacked(shared: dict[str, Array]) -> dict[str, Array]:
    """With a name for each of those."""
    return shared | {f"{SCALAR}{at}": x for at, x in enumerate(shared.get(SCALARS, ()))}


def step(
    schedule: KernelSchedule, shared: Mapping[str, Array], tensors: list[dict[str, Array]]
) -> list[dict[str, Array]]:
    """Each tensor's operands after the schedule. The waves pass one workspace on, so go in turn."""
    found = _waves(schedule, {name: [x[name] for x in tensors] for name in tensors[0]}, shared)
    workspace = jnp.empty(max(wave.layout.sizes[WORKSPACE] for wave in found), "uint8")
    if len(schedule.loops) * sum(x["grad"].size for x in tensors) >= _LEAST_IN_BACKGROUND:
        found[0].buffers[SUMS][0] += _costly_zero()
    for wave in found:
        wave.buffers[WORKSPACE] = [workspace]
        for segment in schedule.segments:
            wave.run(segment)
        (workspace,) = wave.buffers[WORKSPACE]
    return [
        {name: wave.buffers[name][at] for name in schedule.operands}
        for wave in found
        for at in range(wave.layout.count)
    ]


def norm(ops: Any, gradients: Sequence[Gradient], work: str) -> Array:
    """In place of `norm_in`."""
    found = []
    for dtype in dict.fromkeys(x[1] for x in gradients):
        grads = [grad for grad, own, _ in gradients if own == dtype]
        found += _waves(norm_schedule(dtype, work, speculate=False), {"grad": grads}, {})
    for segments in zip(*(wave.layout.schedule.segments for wave in found), strict=True):
        if not isinstance(segments[0], Exchange):
            for wave, segment in zip(found, segments, strict=True):
                wave.run(segment)
            continue
        for name, kind in zip(*segments[0], strict=True):
            parts = jnp.concatenate([wave.buffers[name][0] for wave in found])
            total = (jnp.sum if kind == "reduce_sum" else jnp.max)(parts, keepdims=True)
            for wave in found:
                wave.buffers[name] = [total]
    return found[0].buffers["grad_norm"][0][0]


def _costly_zero() -> Array:
    """XLA counts no work for a custom call, and blocks the caller for under 1,000 operations."""
    return jnp.max(jax.lax.optimization_barrier(jnp.zeros(2048, "uint8")))


def _waves(schedule: KernelSchedule, operands: Operands, shared: Any) -> list["_Wave"]:
    shapes = [x.shape if schedule.rank else (x.size,) for x in operands["grad"]]
    parts = [
        slice(at, min(at + _PER_CALL, wave.stop))
        for wave in waves(schedule, shapes, by_elements=bool(schedule.rank))
        for at in range(wave.start, wave.stop, _PER_CALL)
    ]
    return [
        _Wave(schedule, shapes[part], {name: x[part] for name, x in operands.items()}, shared)
        for part in parts
    ]


class _Wave:
    """What XLA itself reads or writes is an array of its own.

    Attributes:
        buffers: By name, the latest value of each operand's tensors, or else of one array.
    """

    def __init__(
        self, schedule: KernelSchedule, shapes: Any, operands: Operands, shared: Any
    ) -> None:
        others = [step for step in schedule.segments if isinstance(step, Call | Exchange)]
        apart = {*schedule.results, *(name for step in others for name in step.arrays)}
        self.layout = Layout(schedule, list(map(Shard.whole, shapes)), apart)
        self.buffers: dict[str, list[Any]] = operands | {name: [x] for name, x in shared.items()}
        self.buffers[EXTENTS] = [self.layout.extents]
        self.buffers[SUMS] = [jnp.zeros(self.layout.sizes[SUMS], "uint8")]
        for name in (x for x in schedule.arrays if x in apart and schedule.arrays[x].role == "sum"):
            self.buffers[name] = [jnp.zeros(x.shape, x.dtype) for x in self._types(name)]

    def run(self, segment: Any) -> None:
        layout, buffers = self.layout, self.buffers
        if isinstance(segment, Call):
            args = [buffers[name][0] for name in segment.arrays[:-1]]
            buffers[segment.arrays[-1]] = [segment.run(JAX, args, layout.shards)]
            return
        tasks = _backend.TaskList(layout, segment, os.cpu_count() or 1)
        buffers[_backend.COPIES] = [jnp.zeros(tasks.copies, "uint8")]
        inputs = [(name, x) for name in tasks.inputs for x in buffers[name]]
        results = [(name, x) for name in tasks.created for x in self._types(name)]
        aliases = {}
        for at, (name, x) in enumerate(inputs, 2):
            if name in tasks.overwritten:
                aliases[at] = len(results)
                results.append((name, jax.ShapeDtypeStruct(x.shape, x.dtype)))
        head = _backend.frame_of(tasks)
        frame = jax.ShapeDtypeStruct((len(head) + len(inputs) + len(results) + 1,), head.dtype)
        types, name = [*(x for _, x in results), frame], _register(_backend.handler(tasks))
        call = jax.ffi.ffi_call(name, types, input_output_aliases=aliases)
        arrays = call(head, tasks.table, *(x for _, x in inputs))
        buffers |= {name: [] for name, _ in results}
        for (name, _), array in zip(results, arrays, strict=False):
            buffers[name].append(array)

    def _types(self, name: str) -> list[Any]:
        array = self.layout.schedule.arrays[name]
        if array.role == "operand":
            like = self.buffers.get(name, self.buffers["grad"])
            return [jax.ShapeDtypeStruct(x.shape, array.dtype) for x in like]
        length = 1 if array.is_shared else int(self.layout.lengths(name).sum())
        return [jax.ShapeDtypeStruct((length,), array.dtype)]


@cache
def _register(handler: Any) -> Any:
    jax.ffi.register_ffi_target(handler.name, jax.ffi.pycapsule(handler.address), platform="cpu")
    return handler.name
