"""What optax's wrappers around a transformation need of it, where 16 bits are in their way.

They tell it nothing, and would go wrong later or name no remedy, so this looks for them on the
stack. Only 16-bit parameters and `tree_map_params` lead here.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType
from typing import Any

import jax

from lion_core._backend import Rule

#: Each has a `lax.cond` whose other branch returns the gradients, or zeros like them.
_CONDITIONALS = ("apply_if_finite", "conditionally_mask", "conditionally_transform")


def in_conditional() -> bool:
    return _optax_frame(*_CONDITIONALS) is not None


def later_members() -> Iterator[tuple[Any, Callable[[Any], Any]]]:
    """For each of optax's chains that goes on after this call: some updates, and what it does."""
    for frame in _optax_frames("chain", "named_chain"):
        if "updates" not in (given := dict(frame.f_locals)):
            continue  # It is the chain's `init`.
        if "update_fns" in given:
            members = list(zip(given["update_fns"], given["state"], strict=True))
        else:
            members = [(tx.update, given["state"][name]) for name, tx in given["transforms"]]
        if later := members[len(given["new_state"]) + 1 :]:
            yield given["updates"], partial(_through, later, given["params"], given["extra_args"])


def mapped_state() -> Any:
    """What `tree_map_params` was given. It calls `init` on a stand-in, which shows no dtype."""
    frame = _optax_frame("tree_map_params")
    return frame and frame.f_locals.get("state")


def check_updates_may_widen() -> None:
    """Before float32 updates are returned for 16-bit gradients."""
    if frame := _optax_frame(*_CONDITIONALS):
        raise TypeError(
            f"optax.{_owner(frame)} needs updates of the gradients' dtype, but with a carry those "
            "of 16-bit parameters are float32: pass kahan=False, or give it float32 gradients"
        )


def check_state_may_widen() -> None:
    """`MultiSteps` casts the new state to the dtypes of the old."""
    if _optax_frame("MultiSteps"):
        raise TypeError(
            "optax.MultiSteps would keep this state's second moments in 16 bits, which cannot hold "
            "them: load it into optimizer.init(params) with optax.tree.cast_like, or pass "
            'rounding="nearest"'
        )


def mapped_slots(rule: Rule) -> list[str] | None:
    """The rule's slots in `mapped_state`, which the tensors' dtypes and shapes have decided."""
    if not (frame := _optax_frame("tree_map_params")):
        return None
    given = frame.f_locals
    nodes = jax.tree.leaves(given.get("state"), is_leaf=lambda node: hasattr(node, "rule_name"))
    found = [x.slots for x in nodes if rule._name in getattr(x, "rule_name", ())]
    if len({"carry" in slots for slots in found}) > 1:
        raise ValueError(
            f"tree_map_params cannot tell this state's {rule._name}s apart, and only some have a "
            "carry: pass kahan=False, or map over each tree in their slots"
        )
    rest, is_leaf = given.get("rest", ()), given.get("is_leaf")
    for name, tree in (pair for slots in found for pair in slots.items()):
        if _has_holes_against(tree, rest, is_leaf):
            raise ValueError(
                f"the slot {name!r} has None for each parameter without one: give tree_map_params "
                "is_leaf=lambda x: x is None and a function that keeps None"
            )
    return list(dict.fromkeys(name for slots in found for name in slots))


def _has_holes_against(slot: Any, rest: Any, is_leaf: Any) -> bool:
    def fits(is_leaf: Any) -> bool:
        try:
            jax.tree.map(lambda *_: 0, slot, *rest, is_leaf=is_leaf)
        except ValueError:
            return False
        return True

    return not fits(is_leaf) and fits(lambda node: node is None)


def _through(members: list[Any], params: Any, extra_args: Any, updates: Any) -> Any:
    for update, state in members:
        updates, _ = update(updates, state, params, **extra_args)
    return updates


def _optax_frame(*functions: str) -> FrameType | None:
    return next(_optax_frames(*functions), None)


def _optax_frames(*functions: str) -> Iterator[FrameType]:
    """From the innermost, the calls of those of optax's functions, or of ones that they define."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if _owner(frame) in functions and frame.f_globals["__name__"].startswith("optax."):
            yield frame


def _owner(frame: FrameType) -> str:
    return frame.f_code.co_qualname.partition(".")[0]
