"""What version 0.1 saved, in today's form.

Its pickles lack `rounding`, and have bare 8-bit codes in the state. A Partition's groups were the
user's, each with the whole partition, and their lr was a factor.

A scheduler that was saved with those has one factor for each of the user's groups, and its floors
and peaks are factors too. So it goes on as it is: during its step it sees those groups, and each
part's lr follows from what it wrote. An optimizer cannot see when a scheduler is made or loaded, so
this wraps the methods of their classes, in a process that has loaded such a run. Any other
scheduler passes through.
"""

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from itertools import compress
from types import FunctionType
from typing import Any
from weakref import WeakSet

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lion_core import SGD, Partition
from lion_core._util.dtypes import name_of, working
from lion_engines.torch.int8_slot import wrap

from . import groups as _groups
from .checkpoints import without_absent
from .groups import LR_FACTOR, PART, SCHEDULED_LRS, Group
from .parts import by_part

#: For a group, the number of the user's group that it came from, and its tensors' places there.
Origin = tuple[int, list[int]]
_unseen: WeakSet[Optimizer] = WeakSet()  # Those that have not stepped since they were loaded.


def unpickled(optimizer: Any) -> None:
    """One of our own classes."""
    if "rounding" not in optimizer.defaults:
        for group in (optimizer.defaults, *optimizer.param_groups):
            group |= optimizer._kind._implied(group) | group
        _hide_codes(optimizer, optimizer.param_groups)


def drop_in_unpickled(optimizer: Any, groups: list[Group], own: Group) -> None:
    """Given its groups and our settings as they would be loaded from a state_dict."""
    optimizer._own = own
    optimizer.defaults |= own
    for group, new in zip(optimizer.param_groups, groups, strict=True):
        group["rounding"] = new["rounding"]
    optimizer._forget()
    _hide_codes(optimizer, optimizer._engine_groups())


def _hide_codes(optimizer: Any, groups: list[Group]) -> None:
    for group in groups:
        slots = _groups.rule_of(optimizer._kind, group)._all_slots
        for own in (optimizer.state[x] for x in group["params"] if x in optimizer.state):
            wrap(own, [x for x in slots if getattr(own.get(x), "dtype", None) == torch.int8])


def is_old(saved: Any) -> bool:
    return isinstance(saved, Mapping) and any(map(_is_old, saved.get("param_groups", ())))


def old_rule(old: Mapping[str, Any]) -> Any:
    """Its lr was a factor."""
    return _groups.rule_of(Partition, Partition._implied(old) | dict(old) | {"reference_lr": 1.0})


def from_pickle(old: Sequence[Group]) -> tuple[list[Group], list[Origin]]:
    split = [(n, *x) for n, group in enumerate(old) for x in by_part(old_rule(group), group)]
    return [_completed(its, old[n], n) for n, its, _ in split], [(n, x) for n, _, x in split]


def from_state_dict(
    saved: Sequence[Group], groups: Sequence[Group], origins: Sequence[Origin], parts: Any
) -> list[Group]:
    """The saved groups, split as these `groups` are. A flat checkpoint cannot bring its `parts`."""
    sizes = [0] * (1 + origins[-1][0])
    for number, places in origins:
        sizes[number] += len(places)
    saved_sizes = [len(group["params"]) for group in saved]
    # torch.distributed.checkpoint has regrouped them, and maybe left the settings in only one.
    is_split = saved_sizes == [len(group["params"]) for group in groups]
    if len(groups) != len(origins) or not (is_split or saved_sizes == sizes):
        raise ValueError(
            f"the saved groups hold {saved_sizes} parameters, but the optimizer's hold {sizes}"
        )
    numbers = [number for number, _ in origins] if is_split else range(len(saved))
    olds = {n: without_absent(x) for n, x in zip(numbers, saved, strict=True) if _is_old(x)}
    new = []
    for at, (group, (number, places)) in enumerate(zip(groups, origins, strict=True)):
        old = {"parts": parts, **olds[number]}
        own: Group = {key: group[key] for key in ("params", "param_names") if key in group}
        if len(names := old.get("param_names", ())) == sizes[number]:
            own["param_names"] = [names[place] for place in places]
        (its, _), *others = by_part(old_rule(old), own)
        if others:
            raise ValueError("the saved partition gives these parameters to other parts")
        keys = saved[at]["params"] if is_split else [old["params"][place] for place in places]
        new.append(_completed(its, old, number) | {"params": keys})
    return new


def renumbered(saved: Mapping[str, Any]) -> dict[str, Any]:
    """With keys that count the tensors in their new order, as ZeroRedundancyOptimizer needs."""
    groups = saved["param_groups"]
    numbers = {key: at for at, key in enumerate(key for x in groups for key in x["params"])}
    return {
        "state": {numbers[key]: x for key, x in saved["state"].items()},
        "param_groups": [{**x, "params": [numbers[key] for key in x["params"]]} for x in groups],
    }


def _is_old(group: Mapping[str, Any]) -> bool:
    return group.get("rule_id") == Partition._id


def _completed(group: Group, old: Mapping[str, Any], number: int) -> Group:
    """A part's group, with what else the old one held."""
    others = {k: x for k, x in old.items() if k not in {*Partition._settings(), "param_names"}}
    return remembered(others | group, old, number, old_rule(old)._rules[group[PART]].lr)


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
