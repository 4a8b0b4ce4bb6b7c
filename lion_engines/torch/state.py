"""A parameter's state: its slots, the "step" count of its updates, and what others put there."""

import copy
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from lion_core import SGD, Rule
from lion_core._backend import NUMPY, Program
from lion_core._frontend import (
    check_slot_shape,
    constant_codes,
    program_for,
    reads_shapes,
    slot_shape,
)
from lion_core._util.checks import whole_number
from lion_core._util.dtypes import HALF, SUPPORTED, check_parameter, name_of

from .checks import State, check_slots, form_of
from .codes import are_cast_codes, is_recoded, recoded
from .counts import count_tensor
from .int8_slot import unwrapped, wrap
from .runners.addresses import check_storage
from .sharding import full_tensor, placed_like, placement
from .unsupported import Unsupported, unsupported


def completed(
    path: str, param: Tensor, rule: Rule, state: Mapping[str, Any], hypers: Any = None
) -> State:
    """A copy of the state, with what it lacks at its starting value. 8-bit slots are codes.

    A running optimizer's `hypers` may have moved on from the rule's.
    """
    program = program_of(path, param, rule)
    # torch's SGD keeps no count, but has a buffer only after its first step.
    step = state.get("step", int(state.get("momentum_buffer") is not None))
    with unsupported():
        result = {**state, "step": whole_number(f"the step of {path!r}", step)}
    if missing := [name for name in program.slots if state.get(name) is None]:
        initial = _starts(
            program.generic, *(float((hypers or rule._hypers)[x]) for x in program.initial.inputs)
        )
        for name in missing:
            dtype, start = getattr(torch, program.slots[name]), initial[name]
            start = complex(start, start) if dtype.is_complex else start
            if name in program.axes:
                shape = slot_shape(program.axes[name], param.shape)
                result[name] = torch.full(shape, start, dtype=dtype, device=param.device)
            elif name in program.coded and start:
                codes = constant_codes(tuple(param.shape), initial[name])
                result[name] = placed_like(torch.from_numpy(codes), param)
            else:
                result[name] = torch.full_like(param, start, dtype=dtype, requires_grad=False)
        if "momentum_buffer" in missing and isinstance(rule._alone(), SGD):
            result["step"] = 0  # As in torch.optim, a new buffer starts without dampening.
    # A script may have replaced, cast or sharded one. All ranks gather them in one order.
    for name in sorted(program.slots.keys() - {"carry"}):
        slot = result[name] = (full_tensor if name in program.axes else unwrapped)(result[name])
        dtype = getattr(torch, program.slots[name])
        if not isinstance(slot, Tensor) or slot.dtype == dtype:
            continue
        is_wider = slot.dtype == torch.float32 and name_of(dtype) in HALF
        if is_wider or slot.dtype == param.dtype or is_recoded(slot, dtype):
            check_storage(f"slot {name!r} of {path!r}", slot)
            result[name] = _stored_as(slot, dtype)
    return result


@torch.inference_mode(False)  # Later steps write to the state.
@torch.no_grad()
def loaded(path: str, param: Tensor, rule: Rule, saved: Mapping[str, Any]) -> State:
    """Saved state, checked, on the parameter's device and in the rule's dtypes.

    As in torch.optim, a tensor that is so already is not copied.
    """
    program = program_of(path, param, rule)
    slots = {name: saved[name] for name in program.slots if saved.get(name) is not None}
    # A carry that this parameter has no use for is in the units of a 16-bit one.
    ours = {*program.slots, "step", "carry"}
    others = {name: _moved(x, param) for name, x in saved.items() if name not in ours}
    for name, slot in slots.items():
        if not isinstance(slot, Tensor):
            raise TypeError(f"slot {name!r} of {path!r} is a {type(slot).__name__}, not a tensor")
        check_slot_shape(rule, name, path, slot.shape, param.shape)
        dtype = getattr(torch, program.slots[name])
        if name in program.axes:
            slots[name] = loaded_slot(path, name, slot, dtype).to(param.device, copy=True)
        elif placement(slot := unwrapped(slot)) == placement(param):  # Else `check_slots` refuses.
            slot = loaded_slot(path, name, slot, dtype)
            is_alike = (slot.device, slot.stride()) == (param.device, param.stride())
            slots[name] = slot if is_alike else placed_like(slot, param)

    step = saved.get("step", int(bool(slots)))
    state = completed(path, param, rule, {**slots, **others, "step": step})
    check_slots(path, param, rule, state, program)
    wrap(state, program.coded)
    return {**state, "step": count_tensor(state["step"])}


def loaded_slot(path: str, name: str, slot: Tensor, dtype: torch.dtype) -> Tensor:
    """A saved slot, dense and in this dtype. Version 0.1 saved an 8-bit one as its codes."""
    check_storage(f"slot {name!r} of {path!r}", slot := unwrapped(slot))
    kinds = {(x.is_complex, x.is_floating_point, x == torch.int8) for x in (slot.dtype, dtype)}
    if len(kinds) > 1 and not (is_carry(slot) if name == "carry" else is_recoded(slot, dtype)):
        raise TypeError(f"slot {name!r} of {path!r} has dtype {slot.dtype}, not {dtype}")
    slot = slot.detach() if slot.layout == torch.strided else slot.detach().to_dense()
    if dtype == torch.int8 and are_cast_codes(slot):
        return slot.to(dtype)
    return _stored_as(slot.clone() if slot.is_inference() else slot, dtype)


def is_carry(saved: Any) -> bool:
    """One that torch.optim has loaded has the weight's dtype, and has been left behind."""
    return isinstance(saved, Tensor) and saved.dtype in (torch.int16, torch.float32)


def without_ones(state: Mapping[str, Any], param: Tensor, rule: Rule) -> State:
    """torch.optim gives a slot a length of 1 along the axes that it lacks."""
    found = dict(state)
    for name, slot in rule._slots_of(param.shape).items():
        if slot.axes and isinstance(held := state.get(name), Tensor):
            upright = held.shape == rule._slot_shape(name, param.shape, keepdims=True)
            found[name] = held.reshape(rule._slot_shape(name, param.shape)) if upright else held
    return found


@lru_cache(maxsize=64)
def _starts(program: Program, *inputs: float) -> dict[str, Any]:
    hypers = dict(zip(program.initial.inputs, inputs, strict=True))
    return {name: x.item() for name, x in program.initial_values(NUMPY, hypers).items()}


def _stored_as(slot: Tensor, dtype: torch.dtype) -> Tensor:
    return recoded(slot, dtype) if is_recoded(slot, dtype) else slot.to(dtype)


def _moved(value: Any, param: Tensor) -> Any:
    """An entry of a wrapper's, or an idle slot, with its tensors on the parameter's device."""
    if isinstance(value, Tensor):
        return value.detach().to(param.device)
    if type(value) is dict:
        return {key: _moved(each, param) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_moved(each, param) for each in value)
    return copy.deepcopy(value)


def program_of(path: str, param: Tensor, rule: Rule) -> Program:
    if (dtype := name_of(param.dtype)) not in SUPPORTED:
        with unsupported():
            check_parameter(path, dtype)
    if param.is_complex() and reads_shapes(rule):
        raise Unsupported(f"{rule._alone()._name} works along axes, so {path!r} cannot be {dtype}")
    return program_for(rule, dtype, form=form_of(path, param))
