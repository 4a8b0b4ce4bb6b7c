"""A step that reads and writes variables inside XLA, which can then reuse their memory."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import tensorflow as tf

from lion_core._backend import Function, Job, Program, ordered, shared_inputs

from .._tf_private import in_xla
from .ops import TF, compile_once
from .tensors import as_reals, from_reals


class Update(NamedTuple):
    """One tensor's program and gradient, with the `tf.Variable` of its "param" and each slot."""

    program: Program
    grad: Any
    variables: dict[str, Any]


class _Kernel(NamedTuple):
    """All that decides the code for one tensor.

    Attributes:
        stored: The name and dtype of each variable.
        late: The slots whose old value the new parameter needs, as Lion's needs its momentum.
        spread: For each slot that is read along some axes: its name, its operand and those axes.
    """

    function: Function
    stored: tuple[tuple[str, str], ...]
    late: tuple[str, ...]
    spread: tuple[tuple[str, str, tuple[int, ...]], ...]


def apply_updates(updates: Sequence[Update], hypers: Mapping[str, Any], count: Any) -> None:
    """Take the step after `count` earlier ones. A replica changes its own copy of each variable."""
    jobs = [Job(update.program, {"grad": as_reals(update.grad)}) for update in updates]
    shared = shared_inputs(TF, jobs, hypers, count)
    inside_xla = in_xla()
    for (program, _, variables), job in zip(updates, jobs, strict=True):
        kernel = _kernel(program, variables["param"].dtype.name)
        handles = {name: variable.handle for name, variable in variables.items()}
        values = {**shared[program], **job.operands, **handles}
        if inside_xla:  # Calls on values all share one copy of the function.
            _update(kernel, partial(TF.call, kernel.function), values)
        else:
            _compiled(kernel)(values)


@cache
def _kernel(program: Program, dtype: str) -> _Kernel:
    before_param = set(ordered([program.outputs["param"]]))
    floats = [name for name in program.slots if name != "carry" and name not in program.axes]
    late = tuple(name for name in floats if program.outputs[name] not in before_param)
    stored = (("param", dtype), *program.slots.items())
    spread = tuple((name, key, program.axes[name]) for name, key in program.spread.items())
    return _Kernel(program.dense(TF.guarded), stored, late, spread)


@cache
def _compiled(kernel: _Kernel) -> Callable:
    dtypes = {**kernel.function.inputs, **{name: "resource" for name, _ in kernel.stored}}
    for _, key, _ in kernel.spread:
        del dtypes[key]
    return compile_once(partial(_update, kernel, partial(kernel.function, TF)), dtypes)


def _update(kernel: _Kernel, step: Callable, values: Mapping[str, Any]) -> None:
    """Replace the contents of the handles among `values` with what `step` makes of them."""
    read = {k: tf.raw_ops.ReadVariableOp(resource=values[k], dtype=x) for k, x in kernel.stored}
    old = {name: as_reals(tensor) for name, tensor in read.items()}
    old |= {key: _spread(read[name], axes, read["param"]) for name, key, axes in kernel.spread}
    new = step({**values, **old})
    for name, dtype in kernel.stored:
        value = _after(new["param"], new[name]) if name in kernel.late else new[name]
        tf.raw_ops.AssignVariableOp(resource=values[name], value=from_reals(value, dtype))


def _spread(slot: Any, axes: tuple[int, ...], param: Any) -> Any:
    """The slot, repeated for each of the parameter's reals. Only XLA will know the rank."""
    rank = tf.rank(param)
    at = tf.range(rank)[:, None]
    kept = tf.reduce_any(tf.equal(at, axes) | tf.equal(at - rank, axes), axis=1)
    upright = tf.reshape(slot, tf.where(kept, tf.shape(param), 1))
    return tf.broadcast_to(upright, tf.shape(as_reals(param)))


def _after(first: Any, value: Any) -> Any:
    """`value`, made to depend on `first`. Without that order XLA copies the whole slot."""
    either_is_a_number = tf.equal(first, first) | tf.equal(value, value)
    return tf.where(either_is_a_number, value, tf.cast(float("nan"), value.dtype))
