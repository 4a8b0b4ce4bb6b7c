"""Lion as a function of tensors, for callers that keep the state themselves."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lion_core._backend import HALF, name_of, rules

from .._engine.modes import Choice
from .._engine.plan import Entry, plan
from .._engine.step import Work, take_step
from .._runners.addresses import is_tracing, refuse_real
from .groups import checked_lr


@torch.compiler.disable
def lion(
    params: Sequence[Tensor],
    grads: Sequence[Tensor | None],
    exp_avgs: Sequence[Tensor],
    maximize: bool = False,
    foreach: bool | None = None,
    *,
    beta1: float,
    beta2: float,
    lr: float | Tensor,
    weight_decay: float,
    caution: bool = False,
    max_lr: float | None = None,
) -> None:
    """One step of Lion, in place on `params` and `exp_avgs`, with the arguments of timm's `lion`.

    It has no state for the rounding error of 16-bit parameters; the `Lion` class carries that.

    Args:
        foreach: True or False chooses plain operations. None runs fused where that applies.
        max_lr: Scale the decay by `lr**2 / max_lr`, not by `lr`.
    """
    if not len(params) == len(grads) == len(exp_avgs):
        raise ValueError(
            "params, grads and exp_avgs must have one length, "
            f"got {len(params)}, {len(grads)} and {len(exp_avgs)}"
        )
    if is_tracing():
        refuse_real(params)
    lr = checked_lr(lr)
    rule = rules.Lion(
        abs(lr),
        (beta1, beta2),
        weight_decay,
        maximize=maximize,
        caution=caution,
        decay_scale="lr" if max_lr is None else "squared",
        reference_lr=max_lr,
        kahan=False,
    )
    narrow = {
        d: rule._with(slot_dtype=d) for d in {m.dtype for m in exp_avgs} if name_of(d) in HALF
    }
    entries = [
        Entry(f"params[{at}]", narrow.get(m.dtype, rule), param, grad, {"exp_avg": m})
        for at, (param, grad, m) in enumerate(zip(params, grads, exp_avgs, strict=True))
        if grad is not None
    ]
    with torch.no_grad():
        planned = plan(entries, Choice(foreach).mode)
        hypers = {**rule._hypers, "lr": lr}
        take_step([Work(batch, operands, hypers, 0, 0) for batch, operands in planned])
