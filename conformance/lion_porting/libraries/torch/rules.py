"""The rule of a group. A state_dict names no class, but its keys give one away."""

import warnings
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from lion_core import AdamW, Rule
from lion_core._define import foreign
from lion_core._define.registry import BUILT_IN, name_of_id, named
from lion_core._define.spelling import stock_settings
from lion_core._util.checks import finite, live
from lion_core._util.lazy import Stored
from lion_core._util.lists import listed
from lion_porting.differences import differences

Group = Mapping[str, Any]
_Class = tuple[type[Rule], str]

#: Keys of a group that torch and its schedulers use, and that are no part of a formula.
PLUMBING = {"params", "param_names", "foreach", "fused", "capturable", "differentiable", "step"}
PLUMBING |= {"initial_lr", "min_lr", "max_lr", "swa_lr", "base_momentum", "max_momentum"}
#: Every rule has these and no stock optimizer does, so in its groups they are a user's labels.
_OURS = {*Rule._settings(), "like", "rule_id", "updates"} - {"lr", "maximize", "weight_decay"}
#: The rule and the dialect of each stock class, by its import path.
CLASSES = {
    str(dialect.optimizer): (kind, like)
    for kind in BUILT_IN.values()
    for like, dialect in foreign.dialects_of(kind).items()
}


def is_ours(group: Group) -> bool:
    return "rule_id" in group and not foreign.is_from_torch(group)


def has_carry(group: Group) -> bool:
    """A stock optimizer hands on one that it has loaded, but does not keep it up."""
    return is_ours(group) or ("rule_id" not in group and group.get("kahan") is True)


def rules_of(
    groups: list[Group], slots: Collection[str], name: str | None, hint: str | None = None
) -> list[Rule]:
    """Each group's rule.

    Args:
        slots: The keys of the state that hold tensors, but for "step".
        name: The class's import path, from the user.
        hint: One from the checkpoint, which only breaks a tie.
    """
    if all(map(is_ours, groups)):
        kinds = [named(name_of_id(group["rule_id"])) for group in groups]
        return [own_rule(k, k._implied(g) | dict(g)) for k, g in zip(kinds, groups, strict=True)]
    if name is not None and name not in CLASSES:
        raise ValueError(f"--optimizer must be one of {', '.join(CLASSES)}, got {name!r}")
    name = name or _recognised(groups, slots, hint)
    rules = [stock_rule(CLASSES[name], group) for group in groups]
    if strays := set(slots) - {slot for rule in rules for slot in _possible_slots(rule)}:
        raise ValueError(f"its state has {listed(sorted(strays))}, which {name} does not keep")
    known = {*rules[0]._settings(), *PLUMBING, *_OURS}
    options = foreign.translate(CLASSES[name][0], _options(groups[0]))
    shared = [key for key in options if key not in known and all(key in g for g in groups)]
    if unknown := [key for key in shared if isinstance(options[key], int | float)]:
        warnings.warn(f"it is read as {name}, which has no {listed(unknown)}", stacklevel=2)
    return rules


def plain(value: Any) -> Any:
    """Without tensors: an lr or a count may be one."""
    if isinstance(value, Stored) and value.shape in ((), (1,)):
        return np.asarray(value).item()
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    return type(value)(map(plain, value)) if isinstance(value, tuple | list) else value


def _recognised(groups: list[Group], slots: Collection[str], hint: str | None) -> str:
    fitting, keys = {}, {}
    for name, (kind, like) in CLASSES.items():
        spelled = kind.dialects[like].names
        keys[name] = {spelled.get(setting, setting) for setting in stock_settings(kind, like)}
        if like == "torch" or not foreign.is_from_torch(groups[0]):
            try:
                if not keys[name] <= {*groups[0], *foreign.translate(kind, _options(groups[0]))}:
                    continue
                rules = [stock_rule((kind, like), group) for group in groups]
            except (TypeError, ValueError):
                continue
            always = (x._slots_of((1,)).keys() & x.slots.keys() for x in rules)
            needed = set().union(*always) - {"momentum_buffer"}
            possible = {slot for rule in rules for slot in _possible_slots(rule)}
            if not slots or needed <= set(slots) <= possible:
                fitting[name] = rules
    best = [name for name in fitting if not any(keys[name] < keys[other] for other in fitting)]
    if not best:
        settings = listed([key for key in groups[0] if key not in PLUMBING])
        raise ValueError(
            f"its optimizer is none that we know: it has the settings {settings} and the slots "
            f"{listed(sorted(slots)) or 'none'}. If it is a stock one, give --optimizer"
        )
    best.sort(
        key=lambda name: sum(len(x._arguments().keys() - {"weight_decay"}) for x in fitting[name])
    )
    if hint in best:
        return hint
    pairs = (pair for name in best for pair in zip(fitting[best[0]], fitting[name], strict=True))
    if any(differences(a, b) for a, b in pairs):
        raise ValueError(f"its optimizer may be {' or '.join(best)}: give --optimizer")
    return best[0]


def _possible_slots(rule: Rule) -> set[str]:
    """A carry is left by one of ours that ran before, and a buffer by a momentum that has ended."""
    return {*rule._all_slots, "carry", *["momentum_buffer"] * hasattr(rule, "momentum")}


def _options(group: Group) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _OURS}


def stock_rule(stock: _Class, group: Group) -> Rule:
    kind, like = stock
    options = _options(group)
    if kind is AdamW and not options.get("decoupled_weight_decay", True):
        options["decay"] = "l2"
    return own_rule(kind, foreign.translate(kind, options) | _added(kind, group) | {"like": like})


def _added(kind: type[Rule], group: Group) -> dict[str, Any]:
    """Those of our settings that a class of `lion_torch.optim` got."""
    if "rule_id" in group:  # It is a stock optimizer that has loaded our state.
        return {}
    added = {name: x for name, x in foreign.added_options(kind, group).items() if name in _OURS}
    return kind._implied(added) | {name: x for name, x in added.items() if x is not None}


def own_rule(kind: type[Rule], group: Group) -> Rule:
    """From a group with our names. A scheduler may have taken a number below 0."""
    labels = [name for name in _OURS - {"kahan"} | {"decay"} if isinstance(group.get(name), bool)]
    settings = {name: group[name] for name in kind._settings() if name in group.keys() - labels}
    for name in settings.keys() & {"lr", "weight_decay", "momentum"}:
        if isinstance(settings[name], float) and kind._settings()[name].check is not finite:
            settings[name] = live(settings[name])
    return kind(**settings, like=group.get("like"))
