"""A state_dict's tensors, in the forms that every loader takes for what they are."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from lion_core._backend import Rule
from lion_engines.torch.codes import recoded
from lion_engines.torch.int8_slot import Int8Slot, unwrapped, wrap
from lion_engines.torch.private import is_flattened
from lion_engines.torch.sharding import placement

from . import checkpoints
from .groups import Group, rule_of


def export(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """8-bit slots become their values, and a sharded carry a float32: wrappers take no int16."""
    checkpoints.fit_templates()
    params = (param for group in optimizer.param_groups for param in group["params"])
    is_flat = any(map(is_flattened, params))
    for key, state in saved["state"].items():
        if not isinstance(state, dict):
            continue
        new = {name: _values(x) for name, x in state.items() if isinstance(x, Int8Slot)}
        carry = state.get("carry")
        if isinstance(carry, Tensor) and carry.dtype == torch.int16:
            new |= {"carry": carry.float()} if is_flat or placement(carry) else {}
        if new:
            saved["state"][key] = state | new


def hide_codes(kind: type[Rule], groups: Iterable[Group], state: Mapping[Any, Any]) -> None:
    """Version 0.1 had bare codes in the state, as its pickles still do."""
    for group in groups:
        slots = rule_of(kind, group)._all_slots
        for own in (state[param] for param in group["params"] if param in state):
            wrap(own, [x for x in slots if getattr(own.get(x), "dtype", None) == torch.int8])


def _values(slot: Int8Slot) -> Tensor:
    plain = unwrapped(slot)
    return recoded(plain, torch.bfloat16) if plain.dtype == torch.int8 else plain
