"""Seeing what code does with a parameter that has stepped, in a loop's first step."""

import warnings
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from lion_engines.torch.private import is_in_backward, without_subclasses

_GET_GRAD = vars(Tensor.__mro__[1])["grad"].__get__


class Stepped(nn.Parameter):
    """A parameter's class from its step until `optimizer.step()`."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_subclasses():
            result = func(*args, **kwargs or {})
        if func == _GET_GRAD:
            if cls is not InTrainer and not is_in_backward():
                warnings.warn(
                    "this code reads a gradient that step_in_backward has already used and freed, "
                    "so it finds None. To read or change one, use the parameter's register_hook",
                    stacklevel=2,
                )
        elif is_in_backward() and _has_tensor(result):
            raise RuntimeError(
                "the backward pass reads a weight that step_in_backward has already stepped, and "
                "would get another value than the forward pass. If checkpointed functions share "
                "it, pass use_reentrant=False; if one detaches it, pass it in as an argument"
            )
        return result


class InTrainer(Stepped):
    """A trainer's settings have been checked, and it reads the gradients to log their norm."""


def mark(params: Iterable[Tensor], in_trainer: bool) -> None:
    _recast(params, (nn.Parameter,), InTrainer if in_trainer else Stepped)


def unmark(params: Iterable[Tensor]) -> None:
    _recast(params, (Stepped, InTrainer), nn.Parameter)


def _recast(params: Iterable[Tensor], old: tuple[type, ...], new: type) -> None:
    for param in params:
        if type(param) in old:
            param.__class__ = new


def _has_tensor(result: Any) -> bool:
    return any(isinstance(x, Tensor) for x in (result if type(result) is tuple else [result]))
