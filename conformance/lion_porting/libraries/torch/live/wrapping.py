"""Calling back around an optimizer's `step`, for a while."""

from collections.abc import Callable
from functools import partial, wraps
from types import MethodType
from typing import Any
from weakref import WeakSet

import torch

_closed: WeakSet[Any] = WeakSet()  # The wrappers of `step` that have been taken off.


def around_step(
    optimizer: Any, before: Callable[[], None], after: Callable[[], None], name: str = "step"
) -> Callable[[], None]:
    """Returns what undoes it. A closure makes the gradients, so `before` follows its first call."""
    step = getattr(optimizer, name)
    before, after = torch.compiler.disable(before), torch.compiler.disable(after)

    # Step hooks would run twice for a subclass that calls its parent's step.
    @wraps(step)
    def watched(self: Any, *args: Any, **kwargs: Any) -> Any:
        if watched in _closed:
            return step(*args, **kwargs)
        if args and callable(args[0]):
            args = (_followed_once(args[0], before), *args[1:])
        elif callable(kwargs.get("closure")):
            kwargs["closure"] = _followed_once(kwargs["closure"], before)
        else:
            before()
        loss = step(*args, **kwargs)
        after()
        return loss

    # An lr scheduler wraps `step` in turn, and needs a bound method for that.
    setattr(optimizer, name, MethodType(watched, optimizer))
    return partial(unwrap, optimizer, watched, name)


def keep_gradients(optimizer: Any, when: Callable[[], bool]) -> Callable[[], None]:
    """Have `step_in_backward` leave them for `step`. Returns what undoes it."""
    watchers = getattr(optimizer, "_watchers", [])
    watchers.append(when)
    return partial(watchers.remove, when)


def unwrap(optimizer: Any, wrapper: Callable[..., Any], name: str = "step") -> None:
    """A wrapper that another has wrapped since only hands calls on, until that one goes too."""
    _closed.add(wrapper)
    while getattr(step := getattr(optimizer, name), "__func__", None) in _closed:
        setattr(optimizer, name, step.__wrapped__)
        if step.__wrapped__ == MethodType(type(optimizer).step, optimizer):
            del optimizer.step


def _followed_once(closure: Callable[[], Any], then: Callable[[], None]) -> Callable[[], Any]:
    pending = [then]

    def followed() -> Any:
        loss = closure()
        if pending:
            pending.pop()()
        return loss

    return followed
