"""The optimizer for any rule."""

from typing import Any

import torch
from torch.optim.optimizer import ParamsT

import lion_core
from lion_core._rule import check_rule

from ._optim.base import RuleOptimizer


def from_rule(
    rule: lion_core.Rule,
    params: ParamsT,
    *,
    foreach: bool | None = None,
    fused: bool | None = None,
    capturable: bool = False,
) -> torch.optim.Optimizer:
    """The optimizer that follows a rule.

    Args:
        rule: Such as `lion_core.Lion(lr=1e-4)`.
        params: Tensors, pairs of a name and a tensor, or groups, as for any torch optimizer.
        foreach: Use plain operations: on small tensors joined if true, else on one at a time.
        fused: Require the fused kernel if true, and avoid it if false. With neither argument it
            runs on CPU tensors. On CUDA, true chooses the Triton kernel.
        capturable: With `fused=True`, keep the step counts on the device, for CUDA graphs.
    """
    classes: list[Any] = RuleOptimizer.__subclasses__()
    optimizer = next(each for each in classes if each._kind._id == check_rule(rule)._id)
    how = {"foreach": foreach, "fused": fused, "capturable": capturable}
    return optimizer(params, **rule._arguments(), **how)
