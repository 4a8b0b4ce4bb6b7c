"""The step of torch's own class, for what ours cannot do."""

from typing import Any

import torch
from torch import Tensor

from lion_core._frontend import BUILT_IN
from lion_engines.torch.private import gathers_otherwise, is_recording_a_graph, step_without_hooks
from lion_engines.torch.unsupported import Unsupported

#: The slots that we may keep in float32 for a 16-bit parameter, which torch's step cannot.
_WIDE = {"max_exp_avg_sq"} | {
    name
    for kind in BUILT_IN.values()
    if "torch" in kind.dialects
    for name, slot in kind()._all_slots.items()
    if slot.axes or slot.second_moment
}


def take(optimizer: Any, stock: Any) -> None:
    """The step without its hooks, which have run around ours."""
    for group in optimizer.param_groups:
        for param in group["params"]:
            state = optimizer.state.get(param, {})
            is_on_device = group.get("fused") or group.get("capturable")
            if is_on_device and isinstance(step := state.get("step"), Tensor):
                state["step"] = step.to(
                    param.device, torch.promote_types(step.dtype, torch.float32)
                )
            for name in state.keys() & _WIDE if param.itemsize == 2 else ():
                state[name] = state[name].to(param.dtype)
    step_without_hooks(stock)(optimizer)


def check_replaceable(optimizer: Any, stock: Any) -> None:
    """Refuse an optimizer that has been given something which only torch's step reads."""
    if gathers_otherwise(type(optimizer), stock):
        raise Unsupported(f"{type(optimizer).__name__} has its own _init_group")
    if is_recording_a_graph():
        raise Unsupported("a graph is being traced")
    for name in ("grad_scale", "found_inf"):
        if getattr(optimizer, name, None) is not None:
            raise Unsupported(f"{name} is set on the optimizer")
