"""The step of torch's own class, for what ours cannot do."""

from typing import Any

from torch import Tensor

from .._torch_private import gathers_otherwise, is_recording_a_graph, step_without_hooks


def take(optimizer: Any, stock: Any) -> None:
    """The step without its hooks, which have run around ours."""
    for group in optimizer.param_groups:
        for param in group["params"] if group.get("fused") else ():
            state = optimizer.state.get(param, {})
            if isinstance(state.get("step"), Tensor):  # Ours is on the host.
                state["step"] = state["step"].to(param.device)
    step_without_hooks(stock)(optimizer)


def check_replaceable(optimizer: Any, stock: Any) -> None:
    """Refuse an optimizer that has been given something which only torch's step reads."""
    if gathers_otherwise(type(optimizer), stock):
        raise ValueError(f"{type(optimizer).__name__} has its own _init_group")
    if is_recording_a_graph():
        raise ValueError("a graph is being traced")
    for name in ("grad_scale", "found_inf"):
        if getattr(optimizer, name, None) is not None:
            raise ValueError(f"{name} is set on the optimizer")
