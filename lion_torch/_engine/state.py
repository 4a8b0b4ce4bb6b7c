"""A parameter's state: its slots, the "step" count of its updates, and what others put there."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lion_core._backend import (
    BLOCK,
    HALF,
    NUMPY,
    SGD,
    Program,
    Rule,
    check_parameter,
    check_slot_shape,
    constant_codes,
    converted,
    name_of,
    program_for,
    reads_shapes,
    whole_number,
)

from .._porting.arrays import to_array, to_tensor
from .._runners.addresses import check_storage
from .._unsupported import Unsupported, unsupported
from .counts import count_tensor
from .plan import State, check_slots, form_of
from .sharding import placed_like, placement


def completed(path: str, param: Tensor, rule: Rule, state: Mapping[str, Any]) -> State:
    """A copy of the state, with what it lacks at its starting value."""
    program = program_of(path, param, rule)
    # torch's SGD keeps no count, but has a buffer only after its first step.
    step = state.get("step", int(state.get("momentum_buffer") is not None))
    with unsupported():
        result = {**state, "step": whole_number(f"the step of {path!r}", step)}
    if missing := [name for name in program.slots if state.get(name) is None]:
        initial = program.initial_values(NUMPY, rule._hypers)
        for name in missing:
            dtype, start = getattr(torch, program.slots[name]), initial[name].item()
            start = complex(start, start) if dtype.is_complex else start
            if name in program.axes:
                shape = rule._slot_shape(name, param.shape)
                result[name] = torch.full(shape, start, dtype=dtype, device=param.device)
            elif name in program.coded and start:
                codes = constant_codes(tuple(param.shape), initial[name].item())
                result[name] = placed_like(torch.from_numpy(codes), param)
            else:
                result[name] = torch.full_like(param, start, dtype=dtype, requires_grad=False)
        if "momentum_buffer" in missing and isinstance(rule._alone(), SGD):
            result["step"] = 0  # As in torch.optim, a new buffer starts without dampening.
    for name in program.slots.keys() - {"carry"}:  # A script may have replaced or cast it.
        slot, dtype = result[name], getattr(torch, program.slots[name])
        if not isinstance(slot, Tensor) or slot.dtype == dtype:
            continue
        is_wider = slot.dtype == torch.float32 and name_of(dtype) in HALF
        if is_wider or slot.dtype == param.dtype or _is_recoded(slot, dtype):
            check_storage(f"slot {name!r} of {path!r}", slot)
            result[name] = stored_as(slot, dtype)
    return result


def loaded(path: str, param: Tensor, rule: Rule, saved: Mapping[str, Any]) -> State:
    """Saved state, checked and copied to the parameter's device. Slots get the rule's dtypes."""
    program = program_of(path, param, rule)
    slots = {name: saved[name] for name in program.slots if saved.get(name) is not None}
    # A carry that this parameter has no use for is in the units of a 16-bit one.
    ours = {*program.slots, "step", "carry"}
    others = {name: _copied(x, param) for name, x in saved.items() if name not in ours}
    for name, slot in slots.items():
        if not isinstance(slot, Tensor):
            raise TypeError(f"slot {name!r} of {path!r} is a {type(slot).__name__}, not a tensor")
        check_slot_shape(rule, name, path, slot.shape, param.shape)
        check_storage(f"slot {name!r} of {path!r}", slot)
        dtype = getattr(torch, program.slots[name])
        kinds = {(x.is_complex, x.is_floating_point, x == torch.int8) for x in (slot.dtype, dtype)}
        if len(kinds) > 1 and not _is_recoded(slot, dtype):
            raise TypeError(f"slot {name!r} of {path!r} has dtype {slot.dtype}, not {dtype}")
        slot = slot.detach() if slot.layout == torch.strided else slot.detach().to_dense()
        if name in program.axes:
            slots[name] = slot.to(param.device, dtype, copy=True)
        elif placement(slot) == placement(param):  # Else `check_slots` refuses it.
            slots[name] = placed_like(stored_as(slot, dtype), param)

    # torch's SGD keeps no count, but has a buffer only after its first step.
    step = saved.get("step", int(bool(slots)))
    state = completed(path, param, rule, {**slots, **others, "step": step})
    check_slots(path, param, rule, state, program)
    return {**state, "step": count_tensor(state["step"])}


def without_ones(state: Mapping[str, Any], param: Tensor, rule: Rule) -> State:
    """torch.optim gives a slot a length of 1 along the axes that it lacks."""
    found = dict(state)
    for name, slot in rule._slots_of(param.shape).items():
        if slot.axes and isinstance(held := state.get(name), Tensor):
            upright = held.shape == rule._slot_shape(name, param.shape, keepdims=True)
            found[name] = held.reshape(rule._slot_shape(name, param.shape)) if upright else held
    return found


def stored_as(slot: Tensor, dtype: torch.dtype) -> Tensor:
    """The slot's values in another dtype. For 8-bit codes, every rank must ask."""
    if not _is_recoded(slot, dtype):
        return slot.to(dtype)
    return placed_like(to_tensor(converted(to_array(slot), name_of(dtype))), slot)


def _is_recoded(slot: Tensor, dtype: torch.dtype) -> bool:
    """Whether it goes from floats to 8-bit codes, or back."""
    has_floats = slot.dtype.is_floating_point or dtype.is_floating_point
    return torch.int8 in (slot.dtype, dtype) and has_floats and slot.numel() >= BLOCK


def _copied(value: Any, param: Tensor) -> Any:
    """An entry of a wrapper's, or an idle slot, with its tensors on the parameter's device."""
    if isinstance(value, Tensor):
        return value.detach().to(param.device, copy=True)
    if type(value) is dict:
        return {key: _copied(each, param) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_copied(each, param) for each in value)
    return copy.deepcopy(value)


def program_of(path: str, param: Tensor, rule: Rule) -> Program:
    with unsupported():
        check_parameter(path, name_of(param.dtype))
    if param.is_complex() and reads_shapes(rule):
        raise Unsupported(
            f"{rule._alone()._name} works along axes, so {path!r} cannot be {name_of(param.dtype)}"
        )
    return program_for(rule, name_of(param.dtype), form=form_of(path, param))
