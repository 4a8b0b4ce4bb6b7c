"""A schedule's loops as custom calls of the CPU kernels, which write where their operands were.

XLA first copies an operand that was not donated, or that something else still reads. It computes
the products itself, between the calls. JAX and TensorFlow each give their own way to it, an `Xla`.
"""

import math
import os
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lion_core._backend import (
    EXTENTS,
    SCALARS,
    SUMS,
    VAST,
    WORKSPACE,
    Call,
    Exchange,
    Formats,
    Function,
    KernelSchedule,
    Layout,
    Ops,
    Program,
    Shard,
    Target,
    Terms,
    waves,
)
from lion_core._backends import cpu
from lion_core._util.dtypes import name_of

Array = Any
#: By name, an array for each tensor.
Operands = dict[str, list[Array]]

#: XLA's time to compile a call grows faster than the square of its number of tensors.
_PER_CALL = 64
#: A call needs all its gradients at once. Between calls, XLA can free some before it makes others.
_ELEMENTS_PER_CALL = 2**19
#: Fewer elements stay in a cache, and then a wrong guess costs more than a right one saves.
_LEAST_TO_SPECULATE = 2**23


class Type(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


class Xla(ABC):
    """A framework's way to build XLA's operations."""

    ops: Ops

    @abstractmethod
    def zeros(self, shape: tuple[int, ...], dtype: str) -> Array: ...

    @abstractmethod
    def call(
        self, handler: Any, inputs: Sequence[Any], types: Sequence[Type], aliases: Mapping[int, int]
    ) -> Sequence[Array]:
        """A custom call. `aliases` has the result that each overwritten input becomes."""

    def announced(self, sums: Array, work: int) -> Array:
        """The first call's zeros, where calls over so many elements in all are to follow."""
        return sums


def target(program: Program, output: str = "param") -> Target:
    """XLA has no product on a CPU that is faster than the kernels' own."""
    is_own = program.multiplies and cpu.has_int16_products()
    return Target(output, products=Formats("int16", "bfloat16", "int16") if is_own else Formats())


def scalars(xla: Xla, function: Function, numbers: Mapping[str, Any]) -> dict[str, Array]:
    """A step's scalars as one array. XLA would run a loop, and dozens of operations, for them."""
    ops, dtype = xla.ops, next(iter(function.outputs.values()), "float32")
    inputs = [ops.reshape(ops.constant(numbers[k], x), ()) for k, x in function.inputs.items()]
    types = [Type((len(function.outputs),), dtype)]
    return {SCALARS: xla.call(cpu.scalar_handler(function), inputs, types, {})[0]}


def outputs(xla: Xla, function: Function, numbers: Mapping[str, Any]) -> dict[str, Array]:
    """Those of a function of scalars, each by its name."""
    array = scalars(xla, function, numbers)[SCALARS] if function.code else ()
    return {name: array[at] for at, name in enumerate(function.outputs)}


def step(
    xla: Xla, schedule: KernelSchedule, shared: Mapping[str, Array], tensors: list[dict[str, Array]]
) -> list[dict[str, Array]]:
    """Each tensor's operands after the schedule. The waves pass one workspace on, so go in turn."""
    found = _waves(xla, schedule, {name: [x[name] for x in tensors] for name in tensors[0]}, shared)
    workspace = xla.zeros((max(wave.layout.sizes[WORKSPACE] for wave in found),), "uint8")
    work = len(schedule.loops) * sum(math.prod(x["grad"].shape) for x in tensors)
    found[0].buffers[SUMS] = [xla.announced(found[0].buffers[SUMS][0], work)]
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


def measure(xla: Xla, ops: Any, batches: Sequence[Terms]) -> dict[str, Array]:
    """In place of the dense `measure`. A batch is one wave: XLA compiles reads quickly."""
    read = [{k: [x[k] for x in tensors] for k in own.operands} for own, _, tensors in batches]
    sizes = [math.prod(x.shape) for each in read for tensors in each.values() for x in tensors]
    found, guesses = [], _Guesses(xla, sizes, read[0]["grad"][0])
    for (own, numbers, _), operands in zip(batches, read, strict=True):
        schedule = own.schedule(sum(sizes) >= _LEAST_TO_SPECULATE, is_vast=sum(sizes) >= VAST)
        if len(batches) == 1:  # There is no one to exchange with, and one call runs all loops.
            schedule = replace(schedule, steps=tuple(schedule.loops))
        shared = scalars(xla, own.scalars, numbers) if own.scalars.code else {}
        shared |= guesses.recalled(schedule)
        found.append(_Wave(xla, schedule, _shapes(schedule, operands), operands, shared))
    runs = [(wave, iter(wave.layout.schedule.segments)) for wave in found]
    while due := [(wave, x) for wave, rest in runs if (x := wave.run_to_exchange(rest))]:
        for name, kind in {k: x for _, step in due for k, x in zip(*step, strict=True)}.items():
            sharing = [wave for wave, step in due if name in step.arrays]
            parts = ops.concatenate([wave.buffers[name][0] for wave in sharing])
            total = (ops.sum_along if kind == "reduce_sum" else ops.max_along)(parts, (0,))
            for wave in sharing:
                wave.buffers[name] = [total]
    arrays = {name: x[0] for wave in found for name, x in wave.buffers.items()}
    totals = {name: arrays[name] for wave in found for name in wave.layout.schedule.results}
    return {name: x[0] for name, x in guesses.kept(arrays, totals).items()}


class _Guesses:
    """The last step's maxima, which mostly spare a pass. No state has them, so the process does.

    XLA takes a call for pure. It would hoist one that reads no `gradient` out of a loop, and drop
    one that no total has passed through.
    """

    def __init__(self, xla: Xla, sizes: list[int], gradient: Array) -> None:
        self._xla, self._model, self._gradient = xla, str(sizes), gradient
        self._last: dict[str, Array] = {}

    def recalled(self, schedule: KernelSchedule) -> dict[str, Array]:
        for name in (x for x in schedule.guesses.values() if x not in self._last):
            zero = self._xla.zeros((1,), schedule.arrays[name].dtype)
            (self._last[name],) = self._swap(name, zero, [self._gradient], {})
        return {guess: self._last[name] for guess, name in schedule.guesses.items()}

    def kept(self, maxima: Mapping[str, Array], totals: dict[str, Array]) -> dict[str, Array]:
        for name in self._last:
            through = {at + 2: at + 1 for at in range(len(totals))}
            _, *passed = self._swap(name, maxima[name], [*totals.values()], through)
            totals = dict(zip(totals, passed, strict=True))
        return totals

    def _swap(self, name: str, new: Array, others: list[Array], aliases: dict[int, int]) -> Any:
        place = np.array([zlib.crc32((name + self._model).encode()) % cpu.PLACES], "int64")
        types = [Type((1,), name_of(x.dtype)) for x in [new, *others][: 1 + len(aliases)]]
        return self._xla.call(
            cpu.swap_handler(types[0].dtype), [place, new, *others], types, aliases
        )


def _shapes(schedule: KernelSchedule, operands: Operands) -> list[tuple[int, ...]]:
    return [tuple(x.shape) if schedule.rank else (math.prod(x.shape),) for x in operands["grad"]]


def _waves(xla: Xla, schedule: KernelSchedule, operands: Operands, shared: Any) -> list["_Wave"]:
    shapes = _shapes(schedule, operands)
    parts = [
        part
        for wave in waves(schedule, shapes, by_elements=bool(schedule.rank))
        for part in _calls(schedule, shapes, wave)
    ]
    return [
        _Wave(xla, schedule, shapes[part], {name: x[part] for name, x in operands.items()}, shared)
        for part in parts
    ]


def _calls(schedule: KernelSchedule, shapes: Sequence[Any], wave: slice) -> Iterator[slice]:
    start, total = wave.start, 0
    for at in range(wave.start, wave.stop):
        total += 0 if schedule.rank else shapes[at][0]  # The others' waves are small already.
        if total >= _ELEMENTS_PER_CALL or at + 1 in (start + _PER_CALL, wave.stop):
            yield slice(start, at + 1)
            start, total = at + 1, 0


class _Wave:
    """What XLA itself reads or writes is an array of its own.

    Attributes:
        buffers: By name, the latest value of each operand's tensors, or else of one array.
    """

    def __init__(
        self, xla: Xla, schedule: KernelSchedule, shapes: Any, operands: Operands, shared: Any
    ) -> None:
        others = [step for step in schedule.segments if isinstance(step, Call | Exchange)]
        apart = {*schedule.results, *(name for step in others for name in step.arrays)}
        apart |= {*schedule.guesses.values()}
        self.xla, self.layout = xla, Layout(schedule, list(map(Shard.whole, shapes)), apart)
        self.buffers: dict[str, list[Any]] = operands | {name: [x] for name, x in shared.items()}
        self.buffers[EXTENTS] = [self.layout.extents]
        self.buffers[SUMS] = [xla.zeros((self.layout.sizes[SUMS],), "uint8")]
        for name in (x for x in schedule.arrays if x in apart and schedule.arrays[x].role == "sum"):
            self.buffers[name] = [xla.zeros(*x) for x in self._types(name)]

    def run_to_exchange(self, segments: Iterator[Any]) -> Exchange | None:
        for segment in segments:
            if isinstance(segment, Exchange):
                return segment
            self.run(segment)
        return None

    def run(self, segment: Any) -> None:
        layout, buffers = self.layout, self.buffers
        if isinstance(segment, Call):
            args = [buffers[name][0] for name in segment.arrays[:-1]]
            buffers[segment.arrays[-1]] = [segment.run(self.xla.ops, args, layout.shards)]
            return
        tasks = cpu.TaskList(layout, segment, os.cpu_count() or 1)
        buffers[cpu.COPIES] = [self.xla.zeros((tasks.copies,), "uint8")]
        inputs = [(name, x) for name in tasks.inputs for x in buffers[name]]
        results = [(name, x) for name in tasks.created for x in self._types(name)]
        aliases = {}
        for at, (name, x) in enumerate(inputs, 2):
            if name in tasks.overwritten:
                aliases[at] = len(results)
                results.append((name, Type(tuple(x.shape), name_of(x.dtype))))
        head = cpu.frame_of(tasks)
        frame = Type((len(head) + len(inputs) + len(results) + 1,), "int64")
        operands = [head, tasks.table, *(x for _, x in inputs)]
        types = [*(x for _, x in results), frame]
        arrays = self.xla.call(cpu.handler(tasks), operands, types, aliases)
        buffers |= {name: [] for name, _ in results}
        for (name, _), array in zip(results, arrays, strict=False):
            buffers[name].append(array)

    def _types(self, name: str) -> list[Type]:
        array = self.layout.schedule.arrays[name]
        if array.role == "operand":
            like = self.buffers.get(name, self.buffers["grad"])
            return [Type(tuple(x.shape), array.dtype) for x in like]
        length = 1 if array.is_shared else int(self.layout.lengths(name).sum())
        return [Type((length,), array.dtype)]
