"""Code that would find no gradients after the backward pass, and do nothing without a word.

torch and accelerate have no hooks for it, so their functions are wrapped. The wrappers only hand
calls on, unless a step has begun in a backward pass.
"""

import math
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from lion_engines.torch.private import CLIPS, after_backward, mapped

from .refusals import CLIP_ADVICE

#: All that have hooks on parameters. Each has the tensors that it has `stepped`, by their ids.
ACTIVE: WeakSet[Any] = WeakSet()
_scaled: list[None] = []  # Not empty during the backward pass of a loss that a GradScaler scaled.


def install() -> None:
    """From now on, for the libraries that are loaded."""
    _wrap(torch.amp.GradScaler, "scale", _marking)
    _wrap(torch.nn.Module, "zero_grad", _telling)
    for owner, name in CLIPS:
        _wrap(owner, name, lambda clip: _checking(clip, 0))
    if accelerator := getattr(sys.modules.get("accelerate.accelerator"), "Accelerator", None):
        for name in ("clip_grad_norm_", "clip_grad_value_"):
            _wrap(accelerator, name, lambda clip: _checking(clip, 1))


def check_unscaled() -> None:
    if _scaled:
        _scaled.clear()
        raise RuntimeError(
            "step_in_backward cannot follow a GradScaler, which needs all gradients to decide "
            "whether to skip the step. bfloat16 needs no scaler"
        )


def _wrap(owner: Any, name: str, around: Callable[[Any], Any]) -> None:
    if (function := getattr(owner, name, None)) and not hasattr(function, "guards_backward"):
        wrapper = wraps(function)(around(function))
        wrapper.guards_backward = True  # type: ignore[attr-defined]
        setattr(owner, name, wrapper)


def _marking(scale: Any) -> Any:
    def mark(_: Tensor) -> None:
        _scaled.append(None)
        after_backward(_scaled.clear)

    def marking(self: Any, outputs: Any) -> Any:
        scaled = scale(self, outputs)
        if ACTIVE and self.is_enabled():
            mapped(Tensor, lambda x: x.requires_grad and x.register_hook(mark), scaled)
        return scaled

    return marking


def _telling(zero_grad: Any) -> Any:
    def telling(self: Any, set_to_none: bool = True) -> None:
        if ACTIVE:
            _tell(self, set_to_none)
        zero_grad(self, set_to_none)

    return telling


@torch.compiler.disable
def _tell(module: Any, set_to_none: bool) -> None:
    for hooks in list(ACTIVE):
        hooks.zero_grad_of(module, set_to_none)


def _checking(clip: Any, first: int) -> Any:
    """Its arguments from the `first` on are the parameters and the limit."""

    def checking(*args: Any, **kwargs: Any) -> Any:
        if not (ACTIVE and (begun := [x.stepped for x in ACTIVE if x.stepped])):
            return clip(*args, **kwargs)
        names = "parameters", "max_norm", "clip_value"
        params, limit, *rest = *args[first:], *(kwargs.pop(x) for x in names if x in kwargs)
        params = [params] if isinstance(params, Tensor) else list(params)
        if not any(id(param) in stepped for stepped in begun for param in params):
            return clip(*args[:first], params, limit, *rest, **kwargs)
        if limit == math.inf:  # It only asks for the norm, which is not known.
            return torch.tensor(math.nan)
        raise RuntimeError(
            "these gradients cannot be clipped: step_in_backward has already used them, "
            f"unclipped, and freed them. {CLIP_ADVICE}"
        )

    return checking
