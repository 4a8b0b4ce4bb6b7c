"""A parameter with its gradient and state, and the checks that they fit together."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lion_core import Rule
from lion_core._backend import Program
from lion_core._frontend import (
    Form,
    check_shape,
    check_slot_dtype,
    check_slot_shape,
    program_for,
    slot_shape,
)
from lion_core._util.dtypes import check_gradient, check_parameter, name_of

from . import sharding
from .runners.addresses import check_storage
from .unsupported import Unsupported, unsupported

State = dict[str, Any]


class Entry(NamedTuple):
    """A parameter with a gradient, its complete state, and the rule that applies to it.

    Attributes:
        group: Tensors share their hyperparameters if they have the same.
        by_rows: Only the rows that its sparse gradient has are to be stepped.
        stock_slots: A small slot may have axes of length 1, and another precision or device.
    """

    path: str
    rule: Rule
    param: Tensor
    grad: Tensor
    state: State
    output_axis: int = 0
    group: int = 0
    by_rows: bool = False
    stock_slots: bool = False


def checked_program(entry: Entry) -> Program:
    path, rule, param, grad, state = entry[:5]
    dtype, grad_dtype = name_of(param.dtype), name_of(grad.dtype)
    check_parameter(path, dtype)
    _check_writable("the data", path, param)
    with unsupported():
        check_gradient(path, grad_dtype, dtype)
    check_shape("the gradient", path, grad.shape, param.shape)
    _check_device("the gradient", path, grad, param)
    check_storage(f"the gradient of {path!r}", grad)
    program = program_for(rule, dtype, grad_dtype, form_of(path, param, entry.output_axis))
    check_slots(path, param, rule, state, program, entry.stock_slots)
    return program


def form_of(path: str, param: Tensor, output_axis: int = 0) -> Form:
    return Form(tuple(param.shape), output_axis, path)


def check_slots(
    path: str, param: Tensor, rule: Rule, state: State, program: Program, stock: bool = False
) -> None:
    """For `stock`, see `Entry.stock_slots`."""
    for name, dtype in program.slots.items():
        slot, what = state[name], f"slot {name!r}"
        if not isinstance(slot, Tensor):
            raise TypeError(f"{what} of {path!r} must be a tensor, got {type(slot).__name__}")
        _check_writable(what, path, slot)
        is_upright = stock and name in program.axes and slot.is_floating_point()
        if is_upright and slot.shape == stock_shape(program.axes[name], param):
            continue
        if slot.shape != slot_shape(program.axes.get(name), param.shape):
            check_slot_shape(rule, name, path, slot.shape, param.shape)
        check_slot_dtype(name, path, name_of(slot.dtype), dtype)
        if name not in program.axes and sharding.placement(slot) != sharding.placement(param):
            raise ValueError(f"{what} of {path!r} is not sharded as the parameter is")
        _check_device(what, path, slot, param)


def stock_shape(axes: tuple[int, ...], param: Tensor) -> tuple[int, ...]:
    """torch.optim keeps a small slot as a scalar, or with a length of 1 in the axes it lacks."""
    return slot_shape(axes, param.shape, keepdims=True) if axes else ()


def check_shards(entry: Entry, program: Program, with_grad: bool, is_placed: bool) -> None:
    """A kernel would run past the end of a shorter one."""
    held = tuple(sharding.local(entry.param).shape)
    tensors = {name: entry.state[name] for name in program.slots if name not in program.axes}
    for name, x in ({"grad": entry.grad, **tensors} if with_grad else tensors).items():
        if (own := tuple(sharding.local(x).shape)) != held:
            raise ValueError(f"this rank holds {held} of a parameter, but {own} of its {name!r}")
    if is_placed and (due := sharding.shard_of(entry.param).sizes) != held:
        raise ValueError(f"this rank holds {held} of {entry.path!r}, but its placements say {due}")


def _check_device(what: str, path: str, tensor: Tensor, param: Tensor) -> None:
    if tensor.device != param.device:
        raise ValueError(
            f"{what} of {path!r} is on {tensor.device}, but the parameter is on {param.device}"
        )


def _check_writable(what: str, path: str, tensor: Tensor) -> None:
    if tensor.layout != torch.strided:
        raise Unsupported(f"{what} of {path!r} has the layout {tensor.layout}; it must be dense")
    check_storage(f"{what} of {path!r}", tensor)
    repeats = (n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    if tensor.numel() and any(repeats):
        raise ValueError(f"{what} of {path!r} is expanded, so its elements share memory: clone it")
