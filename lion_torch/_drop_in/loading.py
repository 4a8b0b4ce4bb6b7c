"""Reading saved groups as those of a drop-in class, so that the settings in them hold."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from lion_core import Adam, AdamW, Rule
from lion_core._frontend import check_rule_id, foreign
from lion_core._util.dtypes import HALF, name_of

from .._optim import groups as _groups
from .._optim.checkpoints import without_absent
from .._optim.groups import Group
from .spelling import Spelling


def read_groups(
    spelling: Spelling, groups: list[Group], own: Group, saved: Mapping[str, Any]
) -> tuple[list[Group], Group]:
    """The groups for torch to load, and the settings of ours that the optimizer then has.

    Where a saved group lacks one of those, it keeps this optimizer's.
    """
    kind, merged, names = spelling.kind, [], dict.fromkeys(own)
    for group, its in zip(groups, map(without_absent, saved["param_groups"]), strict=True):
        is_half = any(name_of(param.dtype) in HALF for param in group["params"])
        if "rule_id" in its and not foreign.is_from_torch(its):
            its = _from_our_class(spelling, group, its, is_half)
        ours = foreign.added_options(kind, its)
        is_set = "kahan" in ours or any(x != spelling.own.get(n, x) for n, x in ours.items())
        if is_set and "rounding" not in ours:  # Version 0.1 had none.
            implied = kind._implied(ours | {"kahan": False} if is_half else ours)
            ours |= implied if implied["rounding"] == "nearest" else {}
        its |= spelling.flags(ours)
        ours = {name: x for name, x in ours.items() if name in spelling.own}
        names |= {name: None for name, x in ours.items() if x != spelling.own[name]}
        merged.append({name: group[name] for name in own} | its | ours)
    usual = {name: own.get(name, spelling.own[name]) for name in with_rounding(names)}
    idle = {"rule_id", "like", *spelling.own} - usual.keys()
    for at, its in enumerate(merged):
        dropped = idle - set(_groups.labels(its)) if "rule_id" in its else ()
        merged[at] = usual | {key: x for key, x in its.items() if key not in dropped}
    if "schedule" in usual:  # torch's class hands "updates" on, but does not advance them.
        steps = _groups.most_steps(merged, saved["state"])
        merged = [{**its, "updates": max(its.get("updates", 0), steps)} for its in merged]
    return merged, usual


def tensors(
    spelling: Spelling, groups: list[Group], own: Group, saved: list[Group]
) -> Iterator[tuple[Any, str, torch.Tensor, Rule]]:
    """Each parameter that a rule will step, with its key in the saved state, its path and rule."""
    for number, (group, its) in enumerate(zip(groups, saved, strict=True)):
        ours = spelling.translated(group | its | {"params": group["params"]}, own)
        try:
            rules = _groups.tensor_rules(_groups.rule_of(spelling.kind, ours), ours)
        except (TypeError, ValueError):  # The next step falls back, or says why it cannot.
            continue
        paths = _groups.paths_of(group, number)
        yield from zip(its["params"], paths, group["params"], rules, strict=True)


def with_rounding(own: Mapping[str, Any]) -> list[str]:
    """A file with any setting of ours has "rounding", or it would be taken for version 0.1's."""
    return list({**own, "rounding": None}) if own else []


def _from_our_class(spelling: Spelling, group: Group, saved: Group, is_half: bool) -> Group:
    """With torch's keys, and with the storage that 16-bit parameters had there."""
    kind = spelling.kind
    its_kind = _groups.kind_of(saved) if saved["rule_id"] else kind
    if {its_kind, kind} != {Adam, AdamW}:
        check_rule_id(kind(), saved["rule_id"])
    given = {**its_kind._defaults(), **its_kind._implied(saved), **saved}
    found = saved | _groups.settings_of(rule := _groups.rule_of(its_kind, given), given)
    if not is_half:
        found["kahan"] = False
    elif not isinstance(rule.slot_dtype, str):
        full = [name for name, slot in rule._all_slots.items() if slot.axes is None]
        by_slot = dict.fromkeys(full, "float32") | dict(rule.slot_dtype or ())
        found["slot_dtype"] = by_slot if rule.slot_dtype else "float32"
    if is_half and found.get("eps1", 0) is None:
        found["eps1"] = torch.finfo(torch.float32).eps
    modes = {key: group[key] for key in (*_groups.MODES, "differentiable") if key in group}
    return spelling.spelled({k: x for k, x in found.items() if k not in _groups.MODES}) | modes
