"""torch's lr schedulers: reading where one is and will go, and bringing one up to a snapshot."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from lion_core import Schedule
from lion_core._util.progress import progress
from lion_porting.schedules import from_lambda, from_torch
from lion_porting.snapshot import (
    Forecast,
    Snapshot,
    forecast,
)
from lion_torch._optim import migration
from lion_torch._optim.groups import LR_FACTOR
from lion_torch._optim.optimizer import unwrapped

from ..codec import PLATEAU_COUNTS, counters_of

#: A forecast takes every step, for every group.
_MAX_FORECAST_WORK = 2**14


def checked(scheduler: Any, optimizer: Any) -> Any:
    """The scheduler, out of accelerate's wrapper, or None."""
    if type(scheduler).__name__ == "AcceleratedScheduler":
        scheduler = scheduler.scheduler
    if scheduler is None:
        return None
    if not isinstance(scheduler, LRScheduler):
        raise TypeError(f"scheduler must be a torch LRScheduler, got {type(scheduler).__name__}")
    if unwrapped(scheduler.optimizer) is not optimizer:
        raise ValueError("scheduler belongs to another optimizer")
    return scheduler


def is_attached(optimizer: Any) -> bool:
    """Whether some scheduler has taken charge of the lr."""
    return any("initial_lr" in group for group in optimizer.param_groups)


def state_of(scheduler: Any) -> dict[str, Any]:
    """What torch's `state_dict` has of its counters. A subclass's own may leave them out."""
    parts = getattr(scheduler, "_schedulers", ())
    return {**vars(scheduler), "_schedulers": list(map(state_of, parts))}


def schedule_of(scheduler: Any, group: int = 0) -> tuple[float, Schedule]:
    """A group's lr and the factor on it, by the scheduler's steps, or a ValueError."""
    if migration.holds_factors(scheduler) and (
        old := scheduler.optimizer.param_groups[group][LR_FACTOR]
    ):
        with migration.old_groups(scheduler):
            factor, schedule = schedule_of(scheduler, old[0])
        return factor * old[1], schedule
    if type(scheduler) is LambdaLR:
        return from_lambda(scheduler.lr_lambdas[group], float(scheduler.base_lrs[group]))
    if scheduler is None:
        raise ValueError("the scheduler was not passed")
    if not isinstance(scheduler, ReduceLROnPlateau) and not _is_foreseeable(scheduler):
        raise ValueError(f"this {type(scheduler).__name__} is not made of torch's own classes")
    return from_torch(scheduler.state_dict(), scheduler.optimizer.param_groups[group])


def forecasts(scheduler: Any) -> dict[Tensor, Forecast]:
    """Each parameter's, from stepping a copy. None are made of a class that is not torch's."""
    if scheduler is None or not _is_foreseeable(scheduler):
        return {}
    groups = scheduler.optimizer.param_groups
    copies = [{**group, "lr": float(group["lr"])} for group in groups]
    stand_in = SimpleNamespace(param_groups=copies, defaults=scheduler.optimizer.defaults, step=id)
    ahead = _copy_for(scheduler, stand_in)
    lrs, fallen = [[group["lr"] for group in copies]], False
    with warnings.catch_warnings(action="ignore"), suppress(Exception):  # Some refuse to overrun.
        for _ in range(_MAX_FORECAST_WORK // len(groups)):
            ahead.step()
            now = [float(group["lr"]) for group in copies]
            if fallen and max(now) > max(lrs[-1]):  # A cosine rises again once its run is over.
                break
            fallen = fallen or max(now) < max(lrs[-1])
            lrs.append(now)
    by_group = [forecast(column.__getitem__) for column in zip(*lrs, strict=True)]
    return {p: own for group, own in zip(groups, by_group, strict=True) for p in group["params"]}


def _is_foreseeable(scheduler: Any) -> bool:
    """Another class's step may do anything, and a plateau depends on what is yet to be measured."""
    own = type(scheduler).__module__ == LRScheduler.__module__
    parts = _parts(scheduler)
    return own and not isinstance(scheduler, ReduceLROnPlateau) and all(map(_is_foreseeable, parts))


def _parts(scheduler: Any) -> Any:
    """The schedulers in a chained or sequential one."""
    lists = [x for x in vars(scheduler).values() if isinstance(x, list | tuple) and x]
    return next((x for x in lists if isinstance(x[0], LRScheduler)), [])


def _copy_for(scheduler: Any, optimizer: Any) -> Any:
    """Not a deep one: a LambdaLR's function may be a method of the whole model."""
    twin = copy.copy(scheduler)
    twin.optimizer = optimizer
    if hasattr(twin, "base_lrs"):
        twin.base_lrs = [float(lr) for lr in twin.base_lrs]
    for name, value in vars(scheduler).items():
        if value is _parts(scheduler):
            setattr(twin, name, [_copy_for(part, optimizer) for part in value])
    return twin


@contextmanager
def advanced(scheduler: Any, snap: Snapshot) -> Iterator[None]:
    """Bring the scheduler and the groups to where the snapshot was. An error undoes that."""
    if scheduler is None:
        yield
        return
    groups = scheduler.optimizer.param_groups
    state = copy.deepcopy(scheduler.state_dict())
    entries = [dict(group) for group in groups]
    # A scheduler writes into an lr that is a tensor.
    lrs = [
        (group["lr"], group["lr"].clone()) for group in groups if isinstance(group["lr"], Tensor)
    ]
    try:
        _advance(scheduler, snap)
        yield
    except BaseException:
        scheduler.load_state_dict(state)
        for group, before in zip(groups, entries, strict=True):
            group.update(before)
        for lr, value in lrs:
            lr.detach().copy_(value)
        raise


def _advance(scheduler: Any, snap: Snapshot) -> None:
    saved = snap._header.scheduler or {"steps": snap.count}
    if isinstance(scheduler, ReduceLROnPlateau):
        _set_plateau(scheduler, saved)
        return
    steps, done = saved["steps"], counters_of(state_of(scheduler))["steps"]
    if done > steps:
        raise ValueError(
            f"scheduler has taken {done} steps, but the snapshot's run had taken {steps}. "
            "A scheduler cannot go back: make a new optimizer and scheduler"
        )
    # Most schedulers derive each lr from the one before, so there is no other way to get there.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=r".*`optimizer\.step\(\)`")
        for _ in progress(range(steps - done), "advancing the scheduler"):
            scheduler.step()


def _set_plateau(scheduler: Any, saved: dict[str, Any]) -> None:
    if "plateau" not in saved:
        raise ValueError(
            "scheduler is a ReduceLROnPlateau, but the snapshot was not taken with one"
        )
    best = saved["plateau"]["best"]
    scheduler.best = scheduler.mode_worse if best is None else best
    scheduler.last_epoch = saved["steps"]
    for name in PLATEAU_COUNTS:
        setattr(scheduler, name, saved["plateau"][name])
