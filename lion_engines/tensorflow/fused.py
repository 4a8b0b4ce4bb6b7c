"""A whole step as one XLA function, whose work is done by the fused CPU kernels.

A graph may be saved, and then run by a process that lacks the kernels. So there the function also
has the step in XLA's own operations, and a marker chooses. XLA compiles only the chosen branch.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import tensorflow as tf

from lion_core._backend import Function, Job, Program, step_numbers
from lion_core._frontend import slot_shape
from lion_core._util.checks import MAX_COUNT

from .. import kernels
from . import custom_calls, in_place, private
from .custom_calls import XLA
from .in_place import Results, Update
from .ops import TF, as_reals, compile_once, from_reals

_LOCAL_CPU = "/job:localhost/replica:0/task:0/device:CPU:"


class _Tensor(NamedTuple):
    """All that decides the code for one tensor. The dtypes may be complex."""

    program: Program
    shape: tuple[int, ...]
    dtype: str
    grad_dtype: str

    @property
    def stored(self) -> dict[str, str]:
        slots, small = self.program.slots, self.program.axes
        return {"param": self.dtype} | {k: x for k, x in slots.items() if k not in small}

    @property
    def given(self) -> dict[str, str]:
        return {"grad": self.grad_dtype} | {k: self.program.slots[k] for k in self.program.axes}


class _Variable(NamedTuple):
    """As much of one as a step needs, within the function."""

    handle: Any
    dtype: Any
    shape: tuple[int, ...]

    def read(self) -> Any:
        value = tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=self.dtype)
        value.set_shape(self.shape)
        return value


def can_fuse(updates: Sequence[Update]) -> bool:
    """Each variable must be on this process's CPU, and be listed once."""
    params = [x.variables["param"] for x in updates]
    return (
        TF.platform == "cpu"
        and (tf.executing_eagerly() or private.can_capture())
        and all(x.device.startswith(_LOCAL_CPU) for x in params)
        and len({*map(id, params)}) == len(params)
        and custom_calls.can_run({x.program for x in updates})
    )


def apply_updates(
    updates: Sequence[Update], hypers: Mapping[str, Any], count: Any, advance: Function
) -> Results:
    tensors = tuple(
        _Tensor(program, tuple(held["param"].shape), held["param"].dtype.name, grad.dtype.name)
        for program, grad, held, _ in updates
    )
    live = {name: x for name, x in {**hypers, "count": count}.items() if tf.is_tensor(x)}
    numbers = {name: x for name, x in hypers.items() if name not in live}
    values: dict[Any, Any] = {"_numbers": tf.constant([*numbers.values()], tf.float64), **live}
    if not tf.executing_eagerly():
        values["_marker"] = private.captured(_marker(0), elsewhere=_marker(1))
    dtypes = tuple((name, x.dtype.name) for name, x in values.items())
    for at, (_, grad, variables, small) in enumerate(updates):
        values |= {(at, name): x.handle for name, x in variables.items()}
        values |= {(at, name): x for name, x in small.items()} | {(at, "grad"): grad}
    return _compiled(tensors, advance, tuple(numbers), dtypes)(values)


@lru_cache
def _marker(branch: int) -> Any:
    """Its length is the branch, since XLA knows that when it compiles."""
    with tf.init_scope():
        return tf.zeros(branch, tf.int32)


@lru_cache(maxsize=32)
def _compiled(
    tensors: tuple[_Tensor, ...], advance: Function, numbers: tuple[str, ...], scalars: Any
) -> Callable:
    dtypes = dict(scalars)
    for at, tensor in enumerate(tensors):
        own = dict.fromkeys(tensor.stored, "resource") | tensor.given
        dtypes |= {(at, name): dtype for name, dtype in own.items()}
    return compile_once(partial(_traced, tensors, advance, numbers), dtypes)


def _traced(
    tensors: Sequence[_Tensor], advance: Function, numbers: Sequence[str], values: dict[Any, Any]
) -> Any:
    hypers = values | dict(zip(numbers, tf.unstack(values["_numbers"], len(numbers)), strict=True))
    updates = []
    for at, tensor in enumerate(tensors):
        given = {name: values[at, name] for name in tensor.given}
        for name, x in given.items():
            x.set_shape(slot_shape(tensor.program.axes.get(name), tensor.shape))
        stored = tensor.stored.items()
        held = {k: _Variable(values[at, k], tf.as_dtype(x), tensor.shape) for k, x in stored}
        updates.append(Update(tensor.program, given.pop("grad"), held, given))
    step = updates, hypers, values["count"], advance
    if "_marker" not in values:
        return _by_kernels(*step)
    fused, spare = partial(_by_kernels, *step), partial(in_place.apply_updates, *step, True)
    return tf.switch_case(tf.size(values["_marker"]), [fused, spare])


def _by_kernels(
    updates: Sequence[Update], hypers: Mapping[str, Any], count: Any, advance: Function
) -> Results:
    jobs = []
    for program, grad, variables, small in updates:
        operands = {name: x.read() for name, x in variables.items()} | small | {"grad": grad}
        jobs.append(Job(program, {name: as_reals(x) for name, x in operands.items()}))
    numbers = step_numbers(
        TF, jobs, hypers, tf.minimum(count, MAX_COUNT), partial(kernels.measure, XLA)
    )
    results = _run(jobs, numbers)
    for update, new in zip(updates, results, strict=True):
        for name, (handle, dtype, _) in update.variables.items():
            tf.raw_ops.AssignVariableOp(resource=handle, value=from_reals(new[name], dtype.name))
    values = [{k: new[k] for k in x.values} for x, new in zip(updates, results, strict=True)]
    return values, kernels.outputs(XLA, advance, numbers)


def _run(jobs: Sequence[Job], numbers: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Each job's operands after the step."""
    batches, results = defaultdict(list), dict[int, Any]()
    for at in sorted(range(len(jobs)), key=lambda at: jobs[at].program.shape):
        program = jobs[at].program
        batches[program.generic, program.schedule(kernels.target(program))].append(at)
    scalars = {}
    for (program, schedule), places in batches.items():
        if program not in scalars:
            scalars[program] = kernels.scalars(XLA, program.scalars, numbers)
        new = kernels.step(XLA, schedule, scalars[program], [jobs[at].operands for at in places])
        results |= zip(places, new, strict=True)
    return [job.operands | results[at] for at, job in enumerate(jobs)]
