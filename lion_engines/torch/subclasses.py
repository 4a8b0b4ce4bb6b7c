"""Parameters that are no dense tensors: other layouts, and subclasses that wrap their data."""

import torch
from torch import Tensor

from lion_core import Rule

from .checks import Entry
from .plan import plan
from .runners.addresses import is_wrapper
from .sharding import arrived, local
from .state import completed, program_of
from .step import Work, take_step
from .unsupported import Unsupported

_passed: set[tuple[object, ...]] = set()


def check_dense(path: str, param: Tensor) -> None:
    if param.is_nested or param.layout != torch.strided:
        form = "is nested" if param.is_nested else f"has the layout {param.layout}"
        raise Unsupported(f"the data of {path!r} {form}; it must be dense")


def check_wrapper(path: str, rule: Rule, param: Tensor, grad: Tensor) -> None:
    """A subclass may lack an operation, or lose what is written to a view. A trial shows that."""
    data = local(param)
    grad = arrived(grad, data)
    if not (is_wrapper(data) or is_wrapper(grad)) or not data.numel() or data.is_meta:
        return
    key = type(data), type(grad), program_of(path, param, rule)
    if key in _passed:
        return
    rule = rule._alone().replace(lr=0.5, schedule=None, no_decay=None)
    plain = torch.empty(data.shape, dtype=data.dtype, device=data.device)
    expected = _trial(rule, plain, plain.to(grad.dtype))
    try:
        if not (_trial(rule, data, grad if grad.shape == data.shape else data) == expected).all():
            raise ValueError("a trial step gave other values than a plain tensor's")
    except Exception as error:  # It is the subclass's code that runs.
        what, x = ("data", data) if is_wrapper(data) else ("gradient", grad)
        raise Unsupported(
            f"the {what} of {path!r} is a {type(x).__name__}, which does not take the operations "
            f"of our step ({type(error).__name__}: {error})"
        ) from error
    _passed.add(key)


def _trial(rule: Rule, like: Tensor, like_grad: Tensor) -> Tensor:
    ones = torch.ones(like.shape, dtype=like.dtype, device=like.device)
    param, grad = (x.detach().clone().copy_(ones) for x in (like, like_grad))
    entry = Entry("scratch", rule, param, grad, completed("scratch", param, rule, {}))
    planned = plan([entry], lambda *_: "per tensor")
    take_step([Work(*x, [rule._hypers | {"count": 0, "index": 0}]) for x in planned])
    return param
