"""The counters of torch's lr schedulers: reading them, and bringing a scheduler up to them."""

import copy
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import ChainedScheduler, LRScheduler, ReduceLROnPlateau

from lion_core import Snapshot
from lion_core._progress import progress

from ._stock import unwrapped

_PLATEAU_COUNTS = ("num_bad_epochs", "cooldown_counter")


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


def counters(scheduler: Any) -> dict[str, Any]:
    found: dict[str, Any] = {"steps": _steps(scheduler)}
    if isinstance(scheduler, ReduceLROnPlateau):
        best = float(scheduler.best) if math.isfinite(scheduler.best) else None
        found["plateau"] = {"best": best, **{n: getattr(scheduler, n) for n in _PLATEAU_COUNTS}}
    return found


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


def _steps(scheduler: Any) -> int:
    if isinstance(scheduler, ChainedScheduler):
        return _steps(scheduler._schedulers[0])
    return int(scheduler.last_epoch)


def _advance(scheduler: Any, snap: Snapshot) -> None:
    saved = snap._header.scheduler or {"steps": snap.count}
    if isinstance(scheduler, ReduceLROnPlateau):
        _set_plateau(scheduler, saved)
        return
    steps, done = saved["steps"], _steps(scheduler)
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
    for name in _PLATEAU_COUNTS:
        setattr(scheduler, name, saved["plateau"][name])
