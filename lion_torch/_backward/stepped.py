"""Seeing what code does with a parameter that has stepped, until `optimizer.step()`."""

import warnings
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from lion_engines.torch.private import is_in_backward, without_subclasses

_GRAD, _DATA = (vars(Tensor.__mro__[1])[name] for name in ("grad", "data"))
_WRITES = (_GRAD.__set__, _DATA.__set__, Tensor.__setitem__)


class Stepped(nn.Parameter):
    """A parameter's class from its step until `optimizer.step()`."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _WRITES:
            raise too_late("a weight or its gradient cannot be set")
        with without_subclasses():
            result = func(*args, **kwargs or {})
        if func == _GRAD.__get__:
            if cls is not InTrainer and not is_in_backward():
                warnings.warn(
                    "this code reads a gradient that step_in_backward has already used and freed, "
                    "so it finds None. To read or change one, use the parameter's register_hook",
                    stacklevel=2,
                )
        elif _has_tensor(result) and func is not Tensor.requires_grad_:
            if not is_in_backward():
                raise too_late("a weight cannot be used between backward() and step()")
            raise RuntimeError(
                "the backward pass reads a weight that step_in_backward has already stepped, and "
                "would get another value than the forward pass. If checkpointed functions share "
                "it, pass use_reentrant=False; if one detaches it, pass it in as an argument"
            )
        return result


class InTrainer(Stepped):
    """A trainer's settings have been checked, and it reads the gradients to log their norm."""


def too_late(what: str) -> RuntimeError:
    return RuntimeError(
        f"{what}: step_in_backward has already changed the weights. Call step() first"
    )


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
