"""A Partition's groups as version 0.1 saved them: the user's, each with the whole partition."""

from collections.abc import Mapping, Sequence
from typing import Any

from lion_core._backend import Partition

from . import factors
from . import groups as _groups
from .checkpoints import without_absent
from .groups import PART, Group
from .parts import by_part

#: For a group, the number of the user's group that it came from, and its tensors' places there.
Origin = tuple[int, list[int]]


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
    return factors.remembered(others | group, old, number, old_rule(old)._rules[group[PART]].lr)
