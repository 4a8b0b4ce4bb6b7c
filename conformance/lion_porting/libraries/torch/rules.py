"""The rule of a group. A state_dict names no class, but its keys give one away."""

import warnings
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from lion_core import Adam, AdamW, Lamb, Rule
from lion_core._frontend import BUILT_IN, foreign, name_of_id, named, stock_settings
from lion_core._util.checks import finite, live
from lion_core._util.lazy import Stored
from lion_core._util.lists import listed
from lion_porting.differences import differences

from . import third_party

Group = Mapping[str, Any]
_Class = tuple[type[Rule], str]

#: Keys of a group that torch and its schedulers use, and that are no part of a formula.
PLUMBING = {"params", "param_names", "foreach", "fused", "capturable", "differentiable", "step"}
PLUMBING |= {"initial_lr", "min_lr", "max_lr", "swa_lr", "base_momentum", "max_momentum"}
PLUMBING |= {"train_mode"}
PLUMBING |= {"lr_scale", "max_lr_snapshot"}  # timm's.
#: Keys that today's class of torch.optim has, and those that imitate it lack.
_MARKS = {"torch.optim.RAdam": "decoupled_weight_decay", "torch.optim.SGD": "fused"}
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
    other = None if name else third_party.recognised(_shared(groups))
    name = name or other or _recognised(groups, slots, hint)
    rules = [
        third_party.rule_of(other, group) if other else stock_rule(CLASSES[name], group)
        for group in groups
    ]
    if strays := set(slots) - {slot for rule in rules for slot in _possible_slots(rule)}:
        raise ValueError(f"its state has {listed(sorted(strays))}, which {name} does not keep")
    if not other and (unknown := _unknown(name, groups)):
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
        may_be = like == "torch" or not foreign.is_from_torch(groups[0])
        rules = _keeps(name, groups, slots) if may_be else []
        if rules and keys[name] <= {*groups[0], *foreign.translate(kind, _options(groups[0]))}:
            fitting[name] = rules
    best = [name for name in fitting if not any(keys[name] < keys[other] for other in fitting)]
    best.sort(
        key=lambda name: sum(len(x._arguments().keys() - {"weight_decay"}) for x in fitting[name])
    )
    if sure := [name for name in best if not _unknown(name, groups) and _is_marked(name, groups)]:
        pairs = (x for name in sure for x in zip(fitting[sure[0]], fitting[name], strict=True))
        if hint in sure or not any(differences(a, b) for a, b in pairs):
            return hint if hint in sure else sure[0]
        raise ValueError(f"its optimizer may be {' or '.join(sure)}: give --optimizer (optimizer=)")
    alike = [name for name in CLASSES if _keeps(name, groups, slots)]
    answer = f". Only if it computes what {' or '.join(alike)} does, give --optimizer (optimizer=)"
    raise ValueError(
        f"its optimizer is none that we know: it has the settings {listed(_shared(groups))} "
        f"and the slots {listed(sorted(slots)) or 'none'}{answer * bool(alike)}"
    )


def _keeps(name: str, groups: list[Group], slots: Collection[str]) -> list[Rule]:
    """Each group's rule, if that class could have made these slots."""
    try:
        rules = [stock_rule(CLASSES[name], group) for group in groups]
    except (TypeError, ValueError):
        return []
    always = (x._slots_of((1,)).keys() & x.slots.keys() for x in rules)
    needed = set().union(*always).difference(*map(foreign.optional_slots, rules))
    possible = {slot for rule in rules for slot in _possible_slots(rule)}
    return rules if not slots or needed <= set(slots) <= possible else []


def _shared(groups: list[Group]) -> list[str]:
    """The keys that may be settings: a class gives its own to every group, and labels are text."""
    shared = (key for key in groups[0] if key not in PLUMBING and all(key in g for g in groups))
    return [key for key in shared if not isinstance(groups[0][key], str)]


def _unknown(name: str, groups: list[Group]) -> list[str]:
    """The settings that this class lacks. Such a key marks another class, even if it is off."""
    kind, like = CLASSES[name]
    known = {*kind._settings(), *kind()._shared, *_OURS}
    if like != "torch":
        known |= _options(groups[0]).keys() - foreign.translate(kind, _options(groups[0])).keys()
    known |= {*kind.dialects[like].names.values(), "eps", "decoupled_weight_decay"}
    known |= {key for asked in kind.dialects[like].options.values() for key in asked}
    known |= {"decoupled_decay"} if kind is Lamb else set()
    return [key for key in _shared(groups) if key not in known]


def _is_marked(name: str, groups: list[Group]) -> bool:
    """timm's older SGDW has the keys of torch's older SGD, and differs only in its decay."""
    is_inert = name == "torch.optim.SGD" and not any(x.get("weight_decay") for x in groups)
    return is_inert or _MARKS.get(name, "lr") in groups[0]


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
    if kind is Lamb and options.get("decoupled_decay"):
        raise ValueError("Lamb does not support decoupled_decay=True")
    if issubclass(kind, Adam | AdamW) and isinstance(options.get("bias_correction"), bool):
        options["bias_correction"] = "moments" if options["bias_correction"] else "none"  # apex's.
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
