"""Lion as a function of tensors, for callers that keep the state themselves."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

import lion_core
from lion_core._util.checks import MAX_COUNT, whole_number
from lion_core._util.dtypes import HALF, name_of
from lion_engines.torch.checks import Entry
from lion_engines.torch.modes import Choice
from lion_engines.torch.plan import plan
from lion_engines.torch.runners.addresses import has_memory, is_tracing, refuse_real
from lion_engines.torch.sharding import local
from lion_engines.torch.step import Work, take_step

from .groups import checked_lr
from .pieces import check_marks

#: The steps of each `exp_avg`, by its storage and offset: a caller may pass a new view each time.
_calls: WeakKeyDictionary[torch.UntypedStorage, dict[int, int]] = WeakKeyDictionary()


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
    rounding: str = "stochastic",
    step: int | None = None,
) -> None:
    """One step of Lion, in place on `params` and `exp_avgs`, with the arguments of timm's `lion`.

    Args:
        foreach: True or False chooses plain operations. None runs fused where that applies.
        max_lr: Scale the decay by `lr**2 / max_lr`, not by `lr`.
        rounding: How 16-bit tensors are rounded: "stochastic", or "nearest" as in timm.
        step: The number of earlier steps, which varies that rounding. By default each `exp_avg`'s
            calls are counted, so pass it only for a resumed run to be exact.
    """
    if not len(params) == len(grads) == len(exp_avgs):
        raise ValueError(
            "params, grads and exp_avgs must have one length, "
            f"got {len(params)}, {len(grads)} and {len(exp_avgs)}"
        )
    if is_tracing():
        refuse_real(params)
    lr = checked_lr(lr)
    rule = lion_core.Lion(
        abs(lr),
        (beta1, beta2),
        weight_decay,
        maximize=maximize,
        caution=caution,
        decay_scale="lr" if max_lr is None else "squared",
        reference_lr=max_lr,
        kahan=False,
        rounding=rounding,  # type: ignore[arg-type]
    )
    narrow = {
        d: rule.replace(slot_dtype=d) for d in {m.dtype for m in exp_avgs} if name_of(d) in HALF
    }
    step = None if step is None else whole_number("step", step)
    entries, counters = [], []
    for at, (param, grad, m) in enumerate(zip(params, grads, exp_avgs, strict=True)):
        if grad is None:
            continue
        check_marks(f"params[{at}]", param, rule)
        state = {"exp_avg": m, "step": step or 0}
        if step is None and 2 in (param.itemsize, m.itemsize):
            counts, place = _counter(m)
            state["step"] = counts.get(place, 0)
            counters.append((counts, place))
        entries.append(Entry(f"params[{at}]", narrow.get(m.dtype, rule), param, grad, state))
    hypers = {**rule._hypers, "lr": lr, "index": 0}
    inputs = [{**hypers, "count": entry.state["step"]} for entry in entries]
    planned = plan(entries, Choice(foreach).mode)
    take_step([Work(x, selected, [inputs[at] for at in x.leaders]) for x, selected in planned])
    for counts, place in counters:
        counts[place] = (counts.get(place, 0) + 1) % MAX_COUNT


def _counter(exp_avg: Tensor) -> tuple[dict[int, int], int]:
    memory = local(exp_avg)
    if not has_memory(memory):
        return vars(exp_avg).setdefault("_lion_steps", {}), 0
    return _calls.setdefault(memory.untyped_storage(), {}), int(memory.storage_offset())
