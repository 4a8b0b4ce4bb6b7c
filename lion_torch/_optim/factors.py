"""Schedulers that were saved while a Partition's lr was a factor, as it was in version 0.1.

Such a state has one factor for each of the user's groups, and its floors and peaks are factors
too. So the scheduler goes on as it is: during its step it sees those groups, and each part's lr
follows from what it wrote. An optimizer cannot see when a scheduler is made or loaded, so this
wraps the methods of their classes, in a process that has loaded such a run. Any other scheduler
passes through.
"""

import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from itertools import compress
from types import FunctionType
from typing import Any
from weakref import WeakSet

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lion_core._backend import SGD, Partition, name_of, working

from .groups import LR_FACTOR, SCHEDULED_LRS, Group

_unseen: WeakSet[Optimizer] = WeakSet()  # Those that have not stepped since they were loaded.


def remembered(group: Group, old: Mapping[str, Any], number: int, own: float) -> Group:
    """A part's group, with real lrs for the `old` one's factors."""
    factors = {key: float(old[key]) for key in ("lr", *SCHEDULED_LRS) if key in old}
    real = {key: _real(group, own, factor) for key, factor in factors.items()}
    return group | real | {LR_FACTOR: (number, own, factors)}


def serve_schedulers(optimizer: Optimizer) -> None:
    """After a load, if the groups come from such a run."""
    if any(group.get(LR_FACTOR) for group in optimizer.param_groups):
        _unseen.add(optimizer)
        _wrap_classes(optimizer)


def look_again(optimizer: Optimizer) -> None:
    """Before a step, for a scheduler of another library that was made after the load."""
    if _unseen and optimizer in _unseen:
        _unseen.discard(optimizer)
        _wrap_classes(optimizer)


def holds_factors(scheduler: Any) -> bool:
    """Whether one of its lists has the old groups' first or last factors."""
    if parts := getattr(scheduler, "_schedulers", None):
        return any(map(holds_factors, parts))
    records = (group.get(LR_FACTOR) for group in _groups_of(scheduler))
    old = list({record[0]: record[2] for record in records if record}.values())
    known = [[each.get(key, 1.0) for each in old] for key in ("initial_lr", "lr")]
    lists = (x for x in vars(scheduler).values() if isinstance(x, list) and len(x) == len(old))
    return any(all(isinstance(n, float) for n in x) and any(x) and x in known for x in lists)


@contextmanager
def old_groups(scheduler: Any) -> Iterator[None]:
    """Its optimizer has those for the while. What is written to their lr reaches the parts."""
    groups = _groups_of(scheduler)
    real, old, firsts = list(groups), dict[int, Group](), []
    for at, group in enumerate(real):
        if group.get(LR_FACTOR) and group[LR_FACTOR][0] in old:
            continue
        firsts.append(at)
        if group.get(LR_FACTOR):
            number, own, factors = group[LR_FACTOR]
            old[number] = {**group, **factors, LR_FACTOR: None}
            if own and group["lr"] != _real(group, own, factors["lr"]):  # It was set since.
                old[number]["lr"] = float(group["lr"]) / own
    if len(getattr(scheduler, "lr_lambdas", ())) == len(real):  # The one list that is not saved.
        scheduler.lr_lambdas = [scheduler.lr_lambdas[at] for at in firsts]
    before = {number: dict(group) for number, group in old.items()}
    groups[:] = [
        old[real[at][LR_FACTOR][0]] if real[at].get(LR_FACTOR) else real[at] for at in firsts
    ]
    try:
        yield
    finally:
        groups[:] = real
        for group in (group for group in real if group.get(LR_FACTOR)):
            number, own, _ = group[LR_FACTOR]
            if old[number]["lr"] != before[number]["lr"]:
                group |= remembered(group, old[number], number, own)


def _real(group: Group, own: float, factor: float) -> float:
    """Rounded as the step of version 0.1 did."""
    work = working(name_of(group["params"][0].dtype)) if group["params"] else "float32"
    lr = Partition([SGD(own)], lr=abs(factor), reference_lr=1.0)._lr_of(own, work)
    return -lr if factor < 0 else lr


def _groups_of(scheduler: Any) -> list[Group]:
    held = (
        x for key, x in vars(scheduler).items() if key == "optimizer" or isinstance(x, Optimizer)
    )
    return getattr(next(held, None), "param_groups", [])


def _wrap_classes(optimizer: Optimizer) -> None:
    """All that derive from torch's, and that of any other scheduler of this optimizer."""
    kinds: list[type] = [LRScheduler]
    for kind in kinds:
        kinds += kind.__subclasses__()
    objects = gc.get_objects()
    others = set(filter(_is_scheduler, set(map(type, objects))))
    for x in compress(objects, map(others.__contains__, map(type, objects))):
        if hasattr(x, "__dict__") and _groups_of(x) is optimizer.param_groups:
            kinds += type(x).__mro__
    for kind in set(kinds):
        for name in {"step", "step_update", "_update_lr", "get_last_lr"} & vars(kind).keys():
            method = vars(kind)[name]
            if isinstance(method, FunctionType) and not hasattr(method, "serves_factors"):
                setattr(kind, name, _serving(method))


def _is_scheduler(kind: type) -> bool:
    has_methods = all(any(x in vars(k) for k in kind.__mro__) for x in ("step", "load_state_dict"))
    return has_methods and Optimizer not in kind.__mro__


def _serving(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def serving(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not holds_factors(self):
            return method(self, *args, **kwargs)
        if method.__name__ == "get_last_lr":
            return [group["lr"] for group in _groups_of(self)]
        if hasattr(self, "_schedulers"):  # It only calls those.
            return method(self, *args, **kwargs)
        with old_groups(self):
            return method(self, *args, **kwargs)

    vars(serving)["serves_factors"] = True
    return serving
