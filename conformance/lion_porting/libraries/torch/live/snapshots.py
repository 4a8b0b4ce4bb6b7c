"""`snapshot` and `restore`, for our optimizers and the stock ones."""

import warnings
from collections.abc import Collection, Mapping
from functools import cache, partial
from itertools import compress
from operator import not_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lion_core import Clip, Rule
from lion_core._backend import Program
from lion_core._files.container import StrPath
from lion_core._frontend import Form, foreign, program_for
from lion_core._util.dtypes import name_of
from lion_core._util.lists import listed
from lion_engines.torch.arrays import to_tensor
from lion_engines.torch.counts import count_tensor
from lion_engines.torch.int8_slot import wrap
from lion_engines.torch.sharding import placed_like
from lion_porting.snapshot import (
    RESTORE_IN_TRAIN_MODE,
    Forecast,
    Plan,
    Snapshot,
    Target,
    check_snapshot,
    warn,
    with_torch_clip,
)
from lion_porting.snapshot import Model as Restored
from lion_torch._optim.optimizer import unwrapped
from lion_torch._optim.shared import start as start_shared

from .. import codec
from . import companions, schedulers
from . import stock as _stock
from .model import Model, State, assign, named_in_groups, state_of, stored
from .stock import Stock, stock_of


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
    scaler: torch.amp.GradScaler | None = None,
    averaged: torch.nn.Module | None = None,
    out: StrPath | None = None,
) -> Snapshot:
    """A copy of the optimizer's rule, counts and slots, and of the model's parameters and buffers.

    Sharded tensors are gathered: every rank must call this, and each gets the whole snapshot.

    Args:
        optimizer: One of ours, or a stock optimizer of torch.optim, timm or lion-pytorch.
        model: A module, or tensors by name. It gives the optimizer's parameters their names.
        scheduler: The lr scheduler, if there is one. Stock SGD and Lion keep no count, so there
            its steps stand for the count of updates.
        clip: What the loop does before each step, such as `Clip(global_norm=1.0)` for
            `clip_grad_norm_`. It becomes part of the snapshot's rules.
        scaler: The loop's `GradScaler`. That of an optimizer from accelerate is found by itself.
        averaged: An `AveragedModel`, or another copy of the model that holds averaged weights.
        out: Write the snapshot to this file, one tensor at a time, instead of into memory.
    """
    scaler, optimizer = companions.scaler_of(optimizer, scaler), unwrapped(optimizer)
    state = state_of(model)
    trained = _trained(optimizer, state.names, clip)
    scheduler = schedulers.checked(scheduler, optimizer)
    run = codec.decode(
        list(zip(_stock.groups_of(optimizer), _stock.rules_of(optimizer), strict=True)),
        {name: _stock.trained_of(optimizer, *each) for name, each in trained.items()},
        scheduler and schedulers.state_of(scheduler),
        lambda number, _: schedulers.schedule_of(scheduler, number),
        loss_scale=companions.loss_scale_of(scaler),
    )
    for note in _left_out(state, trained):
        warnings.warn(note, stacklevel=2)
    averages = companions.averaged_tensors(averaged, state.tensors)
    run = run._replace(
        untrained={name: stored(x) for name, x in state.tensors.items() if name not in trained},
        transient=state.transient,
        known=state.known,
        averages=companions.averages_of(averaged, averages),
    )
    ahead = schedulers.forecasts(scheduler)
    forecasts = {name: ahead[each.param] for name, each in trained.items() if ahead}
    return run.taken(with_torch_clip(_stock.main_rule(optimizer), clip), forecasts, out)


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
    scaler: torch.amp.GradScaler | None = None,
    averaged: torch.nn.Module | None = None,
) -> None:
    """Give the optimizer the slots and counts of a snapshot from any framework.

    Tensors are matched by their values, and then by name. If that is ambiguous, or the formula
    would change, it raises ValueError and changes nothing. Hyperparameters that differ are
    reported in a warning, and stay as they are.

    The scheduler cannot go back, so pass a new one. `ReduceLROnPlateau` gets its counters, and an
    lr that it had lowered is reported for you to set.

    Args:
        snap: From any adapter's `snapshot`, or from `Snapshot.load`.
        optimizer: One of ours, or a stock optimizer of torch.optim, timm or lion-pytorch.
        model: A module, or tensors by name.
        scheduler: It is stepped up to where the snapshot's run was.
        mapping: By the model's names: the snapshot's name; `(name, function)` or
            `(names, function)`, where the function makes this tensor of those NumPy arrays; or
            None to leave the tensor alone. Names may be patterns, and the dict a JSON file.
        weights: Also set the parameters, frozen or not, and the buffers.
            Otherwise the model must have the snapshot's already.
        accept: Options that may differ, such as "bias_correction".
        clip: As in `snapshot`, and so are `scaler` and `averaged`.
    """
    scaler, optimizer = companions.scaler_of(optimizer, scaler), unwrapped(optimizer)
    stock, scheduler = stock_of(optimizer), schedulers.checked(scheduler, optimizer)
    if any(group.get("train_mode") is False for group in optimizer.param_groups):
        raise ValueError(RESTORE_IN_TRAIN_MODE)
    with schedulers.advanced(scheduler, check_snapshot(snap)):
        state = state_of(model)
        trained, attached = (
            _trained(optimizer, state.names, clip),
            schedulers.is_attached(optimizer),
        )
        ahead = schedulers.forecasts(scheduler)
        targets = {name: _target(t, stock, ahead.get(t.param)) for name, t in trained.items()}
        tensors = state.tensors | {name: each.param for name, each in trained.items()}
        present = {name: stored(x) for name, x in tensors.items()}
        trainable = [name for name, x in tensors.items() if x.requires_grad]
        averages = companions.averaged_tensors(averaged, state.tensors)
        plan = Plan(
            snap,
            Restored(state.known, present, trainable, state.transient),
            targets,
            mapping=mapping,
            weights=weights,
            accept=accept,
            scheduled=attached,
            loss_scale=companions.loss_scale_of(scaler),
            averages=companions.averages_of(averaged, averages),
            scheduler=scheduler and codec.counters_of(schedulers.state_of(scheduler)),
        )
        shared = plan.shared_step(False) if stock and stock.counts == "group" else None
        scalars = _shared_slots(plan, trained, len(optimizer.param_groups), stock)
        forgotten = attached and scheduler is None
        notes = ["the lr scheduler was not passed, so it stays where it is"] * forgotten
        warn(plan, notes + _left_out(state, trained) * weights)

    for name in plan.names():
        optimizer.state[trained[name].param] = _state(plan, name, trained[name], optimizer, stock)
    for name, array in plan.weights():
        assign(tensors[name], array)
    for name, array in plan.companions.averages(present):
        assign(averages[name], array)
    companions.set_count(averaged, plan.companions.count)
    companions.set_loss_scale(scaler, plan.companions.loss_scale)
    counts_updates = _stock.counts_updates(optimizer)
    for group, own in zip(optimizer.param_groups, scalars, strict=True):
        group |= own
        if counts_updates:
            group["updates"] = snap.count
        elif shared is not None and "scheduled_lr" in group:  # schedulefree's
            group["k"] = shared
        elif shared is not None:
            group["step"] = torch.tensor(float(shared))
    if stock is None:
        _join_in(optimizer, [bool(own) for own in scalars])


def _shared_slots(
    plan: Plan, trained: Mapping[str, _Trained], groups: int, stock: Stock | None
) -> list[dict[str, float]]:
    """Each group's. An optimizer that sums over the model in another library has them once."""
    if stock and any(_program(x).totals and x.rule._shared for x in trained.values()):
        return [plan.shared(trained, "the optimizer")] * groups
    members = ([name for name, x in trained.items() if x.group == at] for at in range(groups))
    return [plan.shared(names, f"param_groups[{at}]") for at, names in enumerate(members)]


def _join_in(optimizer: Any, are_restored: list[bool]) -> None:
    """A group that the mapping skips starts its shared slots as one that is added now would."""
    restored = list(compress(optimizer.param_groups, are_restored))
    for group in compress(optimizer.param_groups, map(not_, are_restored)):
        for slot in (rule := optimizer._rule_of(group))._shared:
            group.pop(slot, None)
        start_shared(group, rule, restored)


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
    in_stock = {
        name: program.work if name in program.axes else dtype
        for name in names
        if name not in rule._shared
    }
    slots = in_stock if stock and not stock.is_ours else program.slots
    return Target(rule, dtype, slots, forecast)


def _left_out(state: State, trained: Collection[str]) -> list[str]:
    names = [name for name in state.left_out if name not in trained]
    return [f"a snapshot holds plain tensors, so not the model's {listed(names)}"] * bool(names)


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
    for slot, array in plan.slots(name):
        whole = to_tensor(np.asarray(array))
        if stock and not stock.is_ours and slot in foreign.flat_slots(stock.kind):
            state[slot] = whole.to(param.device, copy=True).flatten()
        elif slot not in small:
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
    elif stock.counts == "state" or (stock.is_ours and optimizer._layout.keeps_count(group, rule)):
        state["step"] = torch.tensor(step, dtype=torch.float32, device=device)
    return state
