"""`snapshot` and `restore`, for our optimizers and the stock ones."""

from collections.abc import Collection, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lion_core import Clip, Rule
from lion_core._compile.program import Program
from lion_core._compile.tracing import program_for
from lion_core._files.container import StrPath
from lion_core._ir.dtypes import name_of
from lion_core._ir.shapes import Form
from lion_porting.snapshot import (
    Forecast,
    Other,
    Plan,
    Snapshot,
    Target,
    check_snapshot,
    is_statistic,
    warn,
    with_torch_clip,
)
from lion_torch._engine.arrays import to_array, to_tensor
from lion_torch._engine.counts import count_tensor
from lion_torch._engine.int8_slot import wrap
from lion_torch._engine.sharding import placed_like

from .. import codec
from . import schedulers
from . import stock as _stock
from .model import Model, buffers, named_in_groups, parameter_names
from .stock import Stock, stock_of, unwrapped


class _Trained(NamedTuple):
    param: Tensor
    group: int
    rule: Rule


def snapshot(
    optimizer: Optimizer,
    model: Model,
    scheduler: LRScheduler | None = None,
    *,
    clip: Clip | None = None,
) -> Snapshot:
    """A copy of the optimizer's rule, counts and slots, and of the weights that it trains.

    Sharded tensors are gathered: every rank must call this, and each gets the whole snapshot.

    Args:
        optimizer: One of ours, or a stock optimizer of torch.optim, timm or lion-pytorch.
        model: A module, or tensors by name. It gives the optimizer's parameters their names.
        scheduler: The lr scheduler, if there is one. Stock SGD and Lion keep no count, so there
            its steps stand for the count of updates.
        clip: What the loop does before each step, such as `Clip(global_norm=1.0)` for
            `clip_grad_norm_`. It becomes part of the snapshot's rules.
    """
    optimizer = unwrapped(optimizer)
    trained = _trained(optimizer, parameter_names(model), clip)
    scheduler = schedulers.checked(scheduler, optimizer)
    run = codec.decode(
        list(zip(_stock.groups_of(optimizer), _stock.rules_of(optimizer), strict=True)),
        {name: _stock.trained_of(optimizer, *each) for name, each in trained.items()},
        scheduler and schedulers.state_of(scheduler),
        lambda number, _: schedulers.schedule_of(scheduler, number),
    )
    ahead, statistics = schedulers.forecasts(scheduler), buffers(model).items()
    run = run._replace(untrained={n: to_array(x) for n, x in statistics if is_statistic(n)})
    forecasts = {name: ahead[each.param] for name, each in trained.items() if ahead}
    return run.snapshot(with_torch_clip(_stock.main_rule(optimizer), clip), forecasts, copy=True)


def restore(
    snap: Snapshot,
    optimizer: Optimizer,
    model: Model,
    scheduler: LRScheduler | None = None,
    mapping: Mapping[str, Any] | StrPath | None = None,
    weights: bool = False,
    *,
    accept: Collection[str] = (),
    clip: Clip | None = None,
) -> None:
    """Give the optimizer the slots and counts of a snapshot from any framework.

    Tensors are matched by their values, and then by name. If that is ambiguous, or the formula
    would change, it raises ValueError and changes nothing. Hyperparameters that differ are
    reported in a warning, and stay as they are.

    Args:
        snap: From any adapter's `snapshot`, or from `Snapshot.load`.
        optimizer: One of ours, or a stock optimizer of torch.optim, timm or lion-pytorch.
        model: A module, or tensors by name.
        scheduler: It is stepped up to where the snapshot's run was.
        mapping: By the model's names: the snapshot's name; `(name, function)` or
            `(names, function)`, where the function makes this tensor of those NumPy arrays; or
            None to leave the tensor alone. Names may be patterns, and the dict a JSON file.
        weights: Also set the weights, and batch-norm statistics.
            Otherwise the model must have the snapshot's already.
        accept: Options that may differ, such as "bias_correction".
        clip: As in `snapshot`.
    """
    optimizer = unwrapped(optimizer)
    stock, scheduler = stock_of(optimizer), schedulers.checked(scheduler, optimizer)
    with schedulers.advanced(scheduler, check_snapshot(snap)):
        names = parameter_names(model)
        trained, attached = _trained(optimizer, names, clip), schedulers.is_attached(optimizer)
        ahead = schedulers.forecasts(scheduler)
        targets = {name: _target(t, stock, ahead.get(t.param)) for name, t in trained.items()}
        others = {n: p for p, n in names.items() if n not in trained} | buffers(model)
        plan = Plan(
            snap,
            "torch",
            targets,
            mapping=mapping,
            weights=weights,
            accept=accept,
            scheduled=attached,
            others={n: _other(x, x in names or is_statistic(n)) for n, x in others.items()},
            scheduler=scheduler and codec.counters_of(schedulers.state_of(scheduler)),
        )
        shared = plan.shared_step(False) if stock and stock.counts == "group" else None
        forgotten = attached and scheduler is None
        warn(plan, ["the lr scheduler was not passed, so it stays where it is"] * forgotten)
        states = {x: _state(plan, x, trained[x], optimizer, stock) for x in plan.names()}

    for name, state in states.items():
        param = trained[name].param
        optimizer.state[param] = state
        if weights:
            with torch.no_grad():
                param.copy_(placed_like(to_tensor(plan.weight(name)), param))
    with torch.no_grad():
        for name, array in plan.untrained():
            others[name].copy_(placed_like(to_tensor(array), others[name]))
    counts_updates = _stock.counts_updates(optimizer)
    for group in optimizer.param_groups:
        if counts_updates:
            group["updates"] = snap.count
        elif shared is not None:
            group["step"] = torch.tensor(float(shared))


def _trained(optimizer: Any, names: Mapping[Tensor, str], clip: Clip | None) -> dict[str, _Trained]:
    """The optimizer's parameters, by the model's names."""
    rules, found = _stock.tensor_rules_of(optimizer), named_in_groups(optimizer, names)
    clipped = cache(partial(with_torch_clip, clip=clip))
    return {n: _Trained(param, group, clipped(rules[param])) for n, (param, group) in found.items()}


def _program(trained: _Trained) -> Program:
    param = trained.param
    return program_for(trained.rule, name_of(param.dtype), form=Form(tuple(param.shape)))


def _target(trained: _Trained, stock: Stock | None, forecast: Forecast | None) -> Target:
    param, _, rule = trained
    dtype = name_of(param.dtype)
    program, names = _program(trained), rule._slots_of(param.shape)
    in_stock = {name: program.work if name in program.axes else dtype for name in names}
    slots = in_stock if stock and not stock.is_ours else program.slots
    return Target(rule, dtype, slots, partial(to_array, param), forecast)


def _other(tensor: Tensor, is_weight: bool) -> Other:
    return Other(tensor.requires_grad, name_of(tensor.dtype), partial(to_array, tensor), is_weight)


def _state(
    plan: Plan, name: str, trained: _Trained, optimizer: Any, stock: Stock | None
) -> dict[str, Any]:
    param, number, rule = trained
    group, step = optimizer.param_groups[number], plan.step(name)
    if stock and stock.counts is None and step == 0:
        return {}  # torch's SGD tells its first step by the lack of a buffer.
    on_device = stock is None or group.get("capturable") or group.get("fused")
    device = param.device if on_device else "cpu"  # torch.optim's place for counts and scalars.
    small = _program(trained).axes
    state: dict[str, Any] = {}
    for slot, array in plan.slots(name).items():
        whole = to_tensor(np.asarray(array))
        if slot not in small:
            state[slot] = placed_like(whole, param)
        elif stock and small[slot]:
            upright = rule._slot_shape(slot, param.shape, keepdims=True)
            is_wide = stock.is_ours and rule.rounding == "stochastic"
            dtype = whole.dtype if is_wide else param.dtype
            state[slot] = whole.to(param.device, dtype, copy=True).view(upright)
        else:
            state[slot] = whole.to(device, copy=True)
    wrap(state, [slot for slot, x in state.items() if x.dtype == torch.int8])
    if stock is None:
        state["step"] = count_tensor(step)
    elif stock.counts == "state" or (stock.is_ours and optimizer._storage.keeps_count(group, rule)):
        state["step"] = torch.tensor(step, dtype=torch.float32, device=device)
    return state
