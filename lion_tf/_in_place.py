"""A step that reads and writes variables inside XLA, which can then reuse their memory."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import tensorflow as tf

from lion_core._graph import Function
from lion_core._program import Program
from lion_core._whole import Job, shared_inputs

from ._ops import TF, compile_once
from ._tensors import as_reals, from_reals


class Update(NamedTuple):
    """One tensor's program and gradient, with the `tf.Variable` of its "param" and each slot."""

    program: Program
    grad: Any
    variables: dict[str, Any]


def apply_updates(updates: Sequence[Update], hypers: Mapping[str, Any], count: Any) -> None:
    """Take the step after `count` earlier ones. A replica changes its own copy of each variable."""
    jobs = [Job(update.program, {"grad": as_reals(update.grad)}) for update in updates]
    shared = shared_inputs(TF, jobs, hypers, count)
    for (program, _, variables), job in zip(updates, jobs, strict=True):
        dtypes = tuple((name, variable.dtype.name) for name, variable in variables.items())
        handles = {name: variable.handle for name, variable in variables.items()}
        _kernel(program.whole(TF.guarded), dtypes)({**shared[program], **job.operands, **handles})


@cache
def _kernel(function: Function, stored: tuple[tuple[str, str], ...]) -> Callable:
    """`function` on the handles of variables, whose names and dtypes are `stored`."""

    def step(values: dict[str, Any]) -> None:
        old = {
            name: as_reals(tf.raw_ops.ReadVariableOp(resource=values[name], dtype=dtype))
            for name, dtype in stored
        }
        new = function(TF, {**values, **old})
        for name, dtype in stored:
            tf.raw_ops.AssignVariableOp(resource=values[name], value=from_reals(new[name], dtype))

    return compile_once(step, {**function.inputs, **{name: "resource" for name, _ in stored}})
