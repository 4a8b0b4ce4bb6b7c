"""Splitting a user's group into one for each part of a `Partition`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lion_core import Partition
from lion_core._util.dtypes import name_of, working
from lion_engines.torch.private import is_flat_parameter, is_flattened

from . import groups as _groups
from .groups import LR_FACTOR, PART, Group

#: New groups, each with its tensors' places in the group that was split.
Split = list[tuple[Group, list[int]]]


def divided(defaults: Group, given: Group) -> Split:
    """A setting of the user's holds in each part that has it, and other keys go to all."""
    given["params"] = _listed(given["params"])
    rule = _groups.new_rule(Partition, defaults)
    if PART in given and _groups.kind_of(given) in map(type, rule._parts.values()):
        return [(dict(given), list(range(len(given["params"]))))]
    rest = _groups.inherited(Partition, given) or dict(given)
    if "parts" in rest:  # It has a partition of its own, as a copy of `defaults` does.
        whole = {key: rest.pop(key) for key in [*Partition._settings(), "like"] if key in rest}
        rule = _groups.new_rule(Partition, defaults | whole)
        rest = {k: x for k, x in rest.items() if x is not None or k not in ("betas", "momentum")}
    if rest.pop("like", None) is not None:
        raise ValueError("like belongs to a part's rule; in a group, set the options")
    known = {name for part in rule._parts.values() for name in part._settings()}
    split = by_part(rule, rest)
    for group, _ in split:
        kind = _groups.kind_of(group)
        others = known - kind._settings().keys() | {"params", "param_names"}
        settings = {key: x for key, x in rest.items() if key not in others}
        _groups.check_labels(kind, group | settings, group)
        if isinstance(by_slot := settings.get("slot_dtype"), Mapping):
            slots = _groups.rule_of(kind, group)._all_slots
            settings["slot_dtype"] = {name: x for name, x in by_slot.items() if name in slots}
        group |= settings
    return split


def by_part(rule: Any, group: Mapping[str, Any]) -> Split:
    """With the parts' own settings. Each working precision has its group, as it rounds the lr."""
    params, names = group["params"], _groups.names_of(group)
    places: dict[tuple[int, str], list[int]] = {}
    for at, item in enumerate(params):
        name, param = item if isinstance(item, tuple) else (names[at], item)
        if not isinstance(param, Tensor):
            raise TypeError(f"an optimizer takes tensors, got a {type(param).__name__}")
        (number,) = rule._for_tensor(name, _rank(rule, name, param))._numbers
        places.setdefault((number, working(name_of(param.dtype))), []).append(at)
    split = []
    for (number, work), own in sorted((places or {(0, "float32"): []}).items()):
        part = rule._rules[number]
        _groups.check_names(part)
        its = {"params": [params[at] for at in own], PART: number, LR_FACTOR: None}
        if names is group.get("param_names"):
            its["param_names"] = [names[at] for at in own]
        split.append(
            (its | _groups.settings_of(part.replace(lr=rule._lr_of(part.lr, work)), {}), own)
        )
    return split


def _rank(rule: Any, name: str | None, param: Tensor) -> int:
    """The part is chosen once, so the tensor must show what it is by then."""
    by_rank = any(part.min_rank or part.max_rank is not None for part in rule.parts)
    tensor = repr(name) if name else "a parameter"
    if is_flat_parameter(param) or (by_rank and is_flattened(param)):
        raise ValueError(
            f"FullyShardedDataParallel has flattened {tensor}, but this Partition needs each "
            "tensor's own name and axes: use torch.distributed.fsdp.fully_shard (FSDP2)"
        )
    if torch.nn.parameter.is_lazy(param):
        if by_rank:
            raise ValueError(f"{tensor} has no shape yet: run a forward pass before this")
        return 1
    return len(getattr(param, "ds_shape", param.shape))  # DeepSpeed's ZeRO-3 has emptied it.


def _listed(params: Any) -> list[Any]:
    if isinstance(params, set):
        raise TypeError("a group's parameters must be in an ordered collection, not a set")
    return [params] if isinstance(params, Tensor) else list(params)
