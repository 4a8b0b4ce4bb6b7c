"""Reading a state_dict, ours or a stock optimizer's, without touching the optimizer."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from lion_core import Rule
from lion_core._frontend import BUILT_IN, check_rule_id, foreign, stock_settings
from lion_core._util.checks import whole_number
from lion_engines.torch import state as _state
from lion_engines.torch.checks import State

from . import groups as _groups
from .checkpoints import without_absent
from .groups import Group

# These describe this optimizer, not the run that was saved.
_KEPT = ("params", _groups.PART, *_groups.MODES)
# What gives away the state of another optimizer: one that we have too, or Rprop or LBFGS.
_KNOWN_SLOTS = {"step_size", "old_dirs"}.union(*(kind()._all_slots for kind in BUILT_IN.values()))
_KNOWN_SETTINGS = {
    name
    for kind in BUILT_IN.values()
    for like in foreign.dialects_of(kind)
    for name in stock_settings(kind, like)
} - {"rho", "d", "r", "warmup_steps"}  # Wrappers such as SAM, and scripts, put these anywhere.


def read(
    kind_of: Callable[[Group], type[Rule]], groups: Sequence[Group], state_dict: Mapping[str, Any]
) -> tuple[list[Group], dict[Tensor, State]]:
    """The groups and state that an optimizer with these groups has after loading."""
    if not isinstance(state_dict, Mapping) or not {"state", "param_groups"} <= state_dict.keys():
        raise ValueError("an optimizer's state_dict has the keys 'state' and 'param_groups'")
    saved_groups = foreign.as_read(list(map(without_absent, state_dict["param_groups"])))
    sizes, saved_sizes = ([len(g["params"]) for g in each] for each in (groups, saved_groups))
    if sizes != saved_sizes:
        raise ValueError(
            f"the saved groups hold {saved_sizes} parameters, but the optimizer's hold {sizes}"
        )

    new_groups = []
    keys = {key for saved in saved_groups for key in saved["params"]}
    state = {key: value for key, value in state_dict["state"].items() if key not in keys}
    for number, (group, saved) in enumerate(zip(groups, saved_groups, strict=True)):
        _check_order(group, saved)
        merged, rule = _merge(kind_of(group), group, saved)
        new_groups.append(merged)
        paths, rules = _groups.paths_of(group, number), _groups.tensor_rules(rule, merged)
        for param, key, path, own in zip(
            group["params"], saved["params"], paths, rules, strict=True
        ):
            # torch's Adagrad has a state for every parameter, even for one that it cannot update.
            its_state = without_absent(state_dict["state"].get(key) or {})
            if its_state and not _groups.is_inert(param):
                if _is_stock(saved):
                    its_state = _from_stock(path, param, own, saved, foreign.respelled(its_state))
                state[param] = _state.loaded(path, param, own, its_state)
    pairs = zip(saved_groups, new_groups, strict=True)
    if stock := [merged for saved, merged in pairs if _is_stock(saved)]:
        updates = _groups.most_steps(saved_groups, state_dict["state"])
        for merged in stock:  # So that a schedule goes on, as it does after a restore.
            merged["updates"] = max(merged["updates"], updates)
    return new_groups, state


def _is_stock(saved: Mapping[str, Any]) -> bool:
    return "rule_id" not in saved or foreign.is_from_torch(saved)


def _merge(kind: type[Rule], group: Group, saved: Mapping[str, Any]) -> tuple[Group, Rule]:
    """Saved settings win, as in torch.optim. A stock optimizer's group leaves the rest as it is."""
    given = copy.deepcopy({key: value for key, value in saved.items() if key not in _KEPT})
    if "rule_id" in given:
        check_rule_id(kind(), given["rule_id"])
        base = _groups.settings_of(kind(), {})  # A setting that is newer than the file was off.
        base |= kind._implied(given)
        for name in foreign.stock_options(kind, given):
            given.pop(name, None)
        if foreign.is_from_torch(saved):
            given = foreign.translate(kind, given)
    else:
        base = {**group, **foreign.implied_options(kind, given), "updates": 0}
        if kind._implied(foreign.added_options(kind, given))["rounding"] == "nearest":
            base["rounding"] = "nearest"
        given = foreign.translate(kind, given)
        given.pop("step", None)
        _check_same_family(kind, given)
        _groups.check_labels(kind, base | given, base)
        if _groups.rule_of(kind, group).no_decay and "param_names" in group:
            given.pop("param_names", None)  # Its patterns were written for this optimizer's names.
    if _is_stock(saved):
        declined = foreign.declined_options(kind, saved)
        given |= {name: x for name, x in declined.items() if name not in _groups.labels(given)}
    names = {"param_names": group["param_names"]} if "param_names" in group else {}
    merged = {**base, **names, **given, **{key: group[key] for key in _KEPT if key in group}}
    rule = _groups.rule_of(kind, merged)
    merged |= {name: float(merged[name]) for name in rule._shared if name in merged}
    updates = whole_number("updates", merged.get("updates", 0))
    return {**merged, **_groups.settings_of(rule, merged), "updates": updates}, rule


def _from_stock(
    path: str, param: Tensor, rule: Rule, group: Mapping[str, Any], saved: Mapping[str, Any]
) -> State:
    """One tensor's state in a stock optimizer, if that was one of the same kind."""
    found = {name for name, value in saved.items() if name != "step" and value is not None}
    slots = rule._slots_of(param.shape)
    needed = set(slots) - foreign.optional_slots(rule)
    if found & (_KNOWN_SLOTS - slots.keys()) or (found and not needed <= found):
        raise ValueError(
            f"the saved state of {path!r} has the slots {sorted(found)}, "
            f"but this {rule._name} needs {sorted(slots)}"
        )
    shared_count = {"step": group["step"]} if "step" in group else {}  # timm's Lamb
    kept = {name: x for name, x in saved.items() if name != "carry" or _state.is_carry(x)}
    for name in foreign.flat_slots(type(rule)) & found:
        if kept[name].shape == (param.numel(),):
            kept[name] = kept[name].view(param.shape)
        elif not (kept[name].ndim or kept[name]):
            kept[name] = kept[name].expand(param.shape).contiguous()
    return _state.without_ones(kept, param, rule) | shared_count


def _check_same_family(kind: type[Rule], saved: Mapping[str, Any]) -> None:
    """A stock optimizer's state has no rule_id, but its settings give it away."""
    if alien := sorted((_KNOWN_SETTINGS - kind._settings().keys()) & saved.keys()):
        raise ValueError(
            f"the state belongs to another optimizer: {kind.__name__} has no {', '.join(alien)}"
        )


def _check_order(group: Group, saved: Mapping[str, Any]) -> None:
    """State loads by position. A wrapper may have changed the names, but not their order."""
    names, saved_names = _groups.names_of(group), _groups.names_of(saved)
    for at, (name, saved_name) in enumerate(zip(names, saved_names, strict=True)):
        if name != saved_name and saved_name is not None and saved_name in names:
            raise ValueError(
                f"the parameters were saved in another order: number {at} of the group "
                f"is {name!r}, but was {saved_name!r}"
            )
