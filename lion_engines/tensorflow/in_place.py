"""A step in XLA's own operations, which read and write each variable and so reuse its memory."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import tensorflow as tf

from lion_core._backend import (
    VAST,
    Function,
    Job,
    Program,
    call_on_scalars,
    measure,
    ordered,
    step_numbers,
    step_scalars,
)
from lion_core._util.checks import MAX_COUNT

from .ops import TF, as_reals, compile_once, evaluate, from_reals
from .private import in_xla
from .rows import Rows


class Update(NamedTuple):
    """One tensor's part in a step.

    Attributes:
        grad: A dense tensor, or `IndexedSlices` if the program leaves the other rows alone.
        variables: The "param" and the slots that the step overwrites.
        values: The other slots, which are small. The step returns their new values.
    """

    program: Program
    grad: Any
    variables: dict[str, Any]
    values: dict[str, Any]


#: Each update's new `values`, and the shared slots that have changed.
Results = tuple[list[dict[str, Any]], dict[str, Any]]


class _Kernel(NamedTuple):
    """All that decides the code for one tensor.

    Attributes:
        stored: The name and dtype of each variable.
        small: The name and dtype of each slot that comes and goes as a value.
        late: The slots whose old value the new parameter needs, as Lion's needs its momentum.
    """

    function: Function
    stored: tuple[tuple[str, str], ...]
    small: tuple[tuple[str, str], ...]
    late: tuple[str, ...]


def apply_updates(
    updates: Sequence[Update],
    hypers: Mapping[str, Any],
    count: Any,
    advance: Function | None = None,
    is_spare: bool = False,
) -> Results:
    """Each tensor has a call of its own, which XLA compiles once for each shape.

    A step that `is_spare` will hardly ever run, and is traced in the quickest way.
    """
    count = tf.minimum(count, MAX_COUNT)
    jobs = [
        Job(x.program, {} if isinstance(x.grad, tf.IndexedSlices) else {"grad": as_reals(x.grad)})
        for x in updates
    ]
    how = partial(
        measure, is_vast=sum(math.prod(x.variables["param"].shape) for x in updates) >= VAST
    )
    numbers = step_numbers(TF, list(map(_measured, updates, jobs)), hypers, count, how)
    shared = step_scalars(TF, jobs, numbers)
    inside_xla, results = in_xla() and not is_spare, []
    for (program, grad, variables, small), job in zip(updates, jobs, strict=True):
        # A product is faster, and on an accelerator only possible, with its sizes.
        traced = program if program.multiplies and not is_spare else program.generic
        kernel = _kernel(traced, variables["param"].dtype.name)
        values = {**shared[program], **job.operands, **small}
        step = partial(TF.call, kernel.function)
        if isinstance(grad, tf.IndexedSlices):
            results.append(_update_rows(kernel, step, values, Rows(grad), variables))
            continue
        values |= {name: variable.handle for name, variable in variables.items()}
        if inside_xla:  # Calls on values all share one copy of the function.
            results.append(_update(kernel, step, values))
        else:
            results.append(_compiled(kernel, TF.platform)(values))
    return results, call_on_scalars(TF, advance, numbers) if advance and advance.code else {}


def _measured(update: Update, job: Job) -> Job:
    """With all that its terms of the totals read."""
    names = {name for own in job.program.rounds.values() for name in own.operands}
    operands = job.operands | update.values
    for name, x in update.variables.items():
        if name in names:
            operands[name] = as_reals(tf.raw_ops.ReadVariableOp(resource=x.handle, dtype=x.dtype))
    return Job(job.program, operands)


@cache
def _kernel(program: Program, dtype: str) -> _Kernel:
    before_param = set(ordered([program.outputs["param"]]))
    full = {name: x for name, x in program.slots.items() if name not in program.axes}
    return _Kernel(
        program.dense(TF.guarded),
        stored=(("param", dtype), *full.items()),
        small=tuple((name, program.slots[name]) for name in program.axes),
        late=tuple(x for x in full if x != "carry" and program.outputs[x] not in before_param),
    )


@cache
def _compiled(kernel: _Kernel, platform: str | None) -> Callable:
    dtypes = kernel.function.inputs | dict(kernel.small)
    dtypes |= {name: "resource" for name, _ in kernel.stored}
    return compile_once(partial(_update, kernel, partial(evaluate, kernel.function)), dtypes)


def _update(kernel: _Kernel, step: Callable, values: Mapping[str, Any]) -> dict[str, Any]:
    """Replace the contents of the handles among `values`. Returns the new small slots."""
    old = {k: tf.raw_ops.ReadVariableOp(resource=values[k], dtype=x) for k, x in kernel.stored}
    new = _stepped(kernel, step, {**values, **old})
    for name, _ in kernel.stored:
        tf.raw_ops.AssignVariableOp(resource=values[name], value=new[name])
    return {name: new[name] for name, _ in kernel.small}


def _update_rows(
    kernel: _Kernel,
    step: Callable,
    values: Mapping[str, Any],
    rows: Rows,
    variables: Mapping[str, Any],
) -> dict[str, Any]:
    """A rule that leaves the other rows alone has no small slots, and needs no order of writes."""
    old = {name: rows.read(variable) for name, variable in variables.items()}
    new = _stepped(kernel._replace(late=()), step, {**values, **old, "grad": as_reals(rows.grad)})
    for name, variable in variables.items():
        rows.write(variable, new[name])
    return {}


def _stepped(kernel: _Kernel, step: Callable, values: Mapping[str, Any]) -> dict[str, Any]:
    """From the parameter and slots as they are stored to their new values, in the same form."""
    old = {k: as_reals(values[k]) for k, _ in kernel.stored}
    reals = step({**values, **old})
    new = {name: reals[name] for name, _ in kernel.small}
    for name, dtype in kernel.stored:
        value = _after(reals["param"], reals[name]) if name in kernel.late else reals[name]
        new[name] = from_reals(value, dtype)
    return new


def _after(first: Any, value: Any) -> Any:
    """`value`, made to depend on `first`. Without that order XLA copies the whole slot."""
    either_is_a_number = tf.equal(first, first) | tf.equal(value, value)
    return tf.where(either_is_a_number, value, tf.cast(float("nan"), value.dtype))
