"""A parameter's state: its slots, and the "step" count of its updates."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lion_core import Rule
from lion_core._dtypes import check_parameter, name_of
from lion_core._mismatch import check_shape
from lion_core._numpy_ops import NUMPY
from lion_core._program import Program, program_for
from lion_core._settings import whole_number

from ._plan import State, check_slots
from ._sharding import placement


def completed(path: str, param: Tensor, rule: Rule, state: Mapping[str, Any]) -> State:
    """A copy of the state, with what it lacks at its starting value."""
    program = _program(path, param, rule)
    result = {**state, "step": whole_number(f"the step of {path!r}", state.get("step", 0))}
    if missing := [name for name in program.slots if state.get(name) is None]:
        initial = program.initial_values(NUMPY, rule._hypers)
        for name in missing:
            dtype, start = getattr(torch, program.slots[name]), initial[name].item()
            start = complex(start, start) if dtype.is_complex else start
            result[name] = torch.full_like(param, start, dtype=dtype, requires_grad=False)
    return result


def loaded(path: str, param: Tensor, rule: Rule, saved: Mapping[str, Any]) -> State:
    """Saved state, checked and copied to the parameter's device in the rule's dtypes."""
    program = _program(path, param, rule)
    slots = {name: x for name, x in saved.items() if name != "step" and x is not None}
    # A buffer may lie idle while a scheduler holds the momentum at 0, and starts when it rises.
    optional = {"carry", "momentum_buffer"} if hasattr(rule, "momentum") else {"carry"}
    if slots and set(slots) - optional != set(program.slots) - optional:
        raise ValueError(
            f"the saved state of {path!r} has the slots {sorted(slots)}, "
            f"but this {rule._name} needs {sorted(program.slots)}"
        )
    for name, slot in slots.items():
        if not isinstance(slot, Tensor):
            raise TypeError(f"slot {name!r} of {path!r} is a {type(slot).__name__}, not a tensor")
        check_shape(f"slot {name!r}", path, slot.shape, param.shape)
        dtype = getattr(torch, program.slots.get(name, name_of(slot.dtype)))
        if (slot.is_complex(), slot.is_floating_point()) != (
            dtype.is_complex,
            dtype.is_floating_point,
        ):
            raise TypeError(f"slot {name!r} of {path!r} has dtype {slot.dtype}, not {dtype}")
        slots[name] = _placed(slot, param, dtype)
    if "carry" not in program.slots:
        slots.pop("carry", None)  # Its unit is that of a 16-bit parameter.

    # torch's SGD keeps no count, but has a buffer only after its first step.
    state = completed(path, param, rule, {**slots, "step": saved.get("step", int(bool(slots)))})
    check_slots(path, param, state, program)
    return state


def _placed(slot: Tensor, param: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy with the parameter's device and strides."""
    slot = slot if slot.layout == torch.strided else slot.to_dense()
    if placement(slot) != placement(param):
        return slot  # `check_slots` refuses it.
    return torch.empty_like(param, dtype=dtype, requires_grad=False).copy_(slot.detach())


def _program(path: str, param: Tensor, rule: Rule) -> Program:
    check_parameter(path, name_of(param.dtype))
    return program_for(rule, name_of(param.dtype))
