"""What optax's wrappers around a transformation need of it, where a carry is in their way.

They tell it nothing, and would fail later with an error that names no remedy, so this looks for
them on the stack. If optax moves them, only the advice is lost.
"""

import inspect
from types import FrameType
from typing import Any

import jax

from lion_core._backend import Rule

#: Each has a `lax.cond` whose other branch returns the gradients, or zeros like them.
_CONDITIONALS = ("apply_if_finite", "conditionally_mask", "conditionally_transform")


def check_updates_may_widen() -> None:
    """Before float32 updates are returned for 16-bit gradients."""
    if frame := _optax_frame(*_CONDITIONALS):
        raise TypeError(
            f"optax.{_owner(frame)} needs updates of the gradients' dtype, but with a carry those "
            "of 16-bit parameters are float32: pass kahan=False, or give it float32 gradients"
        )


def mapped_state_has_carry(rule: Rule) -> bool:
    """`tree_map_params` calls `init` on an empty stand-in, which shows no dtype."""
    if not (frame := _optax_frame("tree_map_params")):
        return False
    given = frame.f_locals
    nodes = jax.tree.leaves(given.get("state"), is_leaf=lambda node: hasattr(node, "rule_name"))
    carries = [x.slots.get("carry") for x in nodes if rule._name in getattr(x, "rule_name", ())]
    if all(carry is None for carry in carries):
        return False
    if any(carry is None for carry in carries):
        raise ValueError(
            f"tree_map_params cannot tell this state's {rule._name}s apart, and only some have a "
            "carry: pass kahan=False, or map over each tree in their slots"
        )
    rest, is_leaf = given.get("rest", ()), given.get("is_leaf")
    if any(_has_holes_against(carry, rest, is_leaf) for carry in carries):
        raise ValueError(
            "the carry has None for each parameter of more than 16 bits: give tree_map_params "
            "is_leaf=lambda x: x is None and a function that keeps None, or pass kahan=False"
        )
    return True


def _has_holes_against(carry: Any, rest: Any, is_leaf: Any) -> bool:
    def fits(is_leaf: Any) -> bool:
        try:
            jax.tree.map(lambda *_: 0, carry, *rest, is_leaf=is_leaf)
        except ValueError:
            return False
        return True

    return not fits(is_leaf) and fits(lambda node: node is None)


def _optax_frame(*functions: str) -> FrameType | None:
    """The innermost call of one of optax's functions, or of one that it defines."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if _owner(frame) in functions and frame.f_globals["__name__"].startswith("optax."):
            return frame
    return None


def _owner(frame: FrameType) -> str:
    return frame.f_code.co_qualname.partition(".")[0]
