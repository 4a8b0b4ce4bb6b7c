"""Between parameter groups and rules.

A group holds only plain values, so that `torch.load(weights_only=True)` opens it: every setting of
its rule, the "rule_id", the "updates" so far, and "foreach", "fused" and "capturable".
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from numbers import Real
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from lion_core import Partition, Rule
from lion_core._frontend import check_rule_id, foreign, name_of_id, named, resolve, stock_settings
from lion_core._util.checks import finite, non_negative
from lion_core._util.dtypes import HALF, SUPPORTED, name_of
from lion_engines.torch.unsupported import unsupported

Group = dict[str, Any]
#: The key of a group whose slots have their parameter's dtype, unless `slot_dtype` names another.
STOCK_STORAGE = "_stock_storage"
#: In a Partition's optimizer, the key for the number of a group's part.
PART = "rule_part"
#: There too, for a group that version 0.1 saved: its number, the lr of the part's rule, and
#: the factors that stood for its lrs. In any other it is None.
LR_FACTOR = "lr_factor"
#: These describe this process, not the run.
MODES = ("foreach", "fused", "capturable")
#: Where torch's schedulers keep their lrs in a group.
SCHEDULED_LRS = ("initial_lr", "min_lr", "max_lr", "swa_lr")
#: It is False in a group whose momentum a scheduler may not switch on.
HAS_MOMENTUM = "has_momentum"
#: With a rule that has `evaluate`: False in eval mode, when each state has the training weights.
TRAIN_MODE, TRAIN_WEIGHTS = "train_mode", "train_weights"

# A scheduler may take these past 0, by rounding or by a step too many. torch.optim steps on.
_SCHEDULED = ("lr", "weight_decay", "momentum")
# torch.optim has no such settings, so scripts mark groups with these words: {"no_decay": True}.
_LABELS = ("no_decay", "decay", "schedule", "clip")
# What torch.optim, its schedulers and we keep in a group, and a constructor's own arguments.
_TAKEN = {"params", "param_names", "differentiable", "self", "base_momentum", "max_momentum"}
_TAKEN |= {*MODES, *SCHEDULED_LRS, "rule_id", "updates", PART, HAS_MOMENTUM, TRAIN_MODE}


def check_names(rule: Rule) -> None:
    """A state's own keys, "step" and "carry", are refused when a rule is written."""
    shared, settings = {*rule._shared}, rule._settings().keys()
    if taken := _TAKEN & (settings | shared) or shared & {*settings, "like"}:
        what = "shared slot" if min(taken) in shared else "setting"
        raise TypeError(
            f"{rule._name} has a {what} {min(taken)!r}, but that name has another meaning in a "
            f"torch optimizer's groups: rename the {what}"
        )


def settings_of(rule: Rule, given: Mapping[str, Any]) -> Group:
    """A rule's entries in a group. Tensors, labels and signs stay as they were `given`."""
    plain = rule._to_dict()
    entries = {name: plain[name] for name in rule._settings()}
    entries |= {name: tuple(x) for name, x in entries.items() if isinstance(x, list)}
    entries |= {name: -abs(entries[name]) for name in below_zero(type(rule), given)}
    tensors = [name for name in entries if isinstance(given.get(name), Tensor)]
    kept = {name: given[name] for name in tensors + labels(given)}
    return {**entries, **kept, "like": rule.like, "rule_id": rule._id}


def new_rule(kind: type[Rule], options: Mapping[str, Any]) -> Rule:
    """The rule of a constructor's arguments."""
    settings = {name: options[name] for name in kind._settings() if name in options}
    rule = kind(**settings, like=options.get("like"))
    check_rule_id(rule, options.get("rule_id", rule._id))
    return rule


def rule_of(kind: type[Rule], group: Mapping[str, Any]) -> Rule:
    """A group's settings as they are now, checked. Of those `below_zero` it has the size."""
    return new_rule(kind, unlabelled(group) | {n: -group[n] for n in below_zero(kind, group)})


def kind_of(group: Mapping[str, Any]) -> type[Rule]:
    return named(name_of_id(group["rule_id"]))


def inherited(kind: type[Rule], group: Group) -> Group | None:
    """A copy of a dict that is another optimizer's group, without what only that one understands.

    As in torch.optim, the numbers that it has filled in hold for the next optimizer too.
    """
    if not group.get("rule_id"):
        return None
    other = kind_of(group)
    usual = settings_of(other(like=group.get("like")), {})
    stock = (stock_settings(other, like) for like in foreign.dialects_of(other))
    shared = {"lr", "weight_decay"}.union(*stock)
    idle = [name for name in usual.keys() - shared if group.get(name) == usual[name]]
    alien = () if kind is Partition else other._settings().keys() - kind._settings().keys()
    dropped = {*idle, *alien, "rule_id", "updates", LR_FACTOR, PART, HAS_MOMENTUM, TRAIN_MODE}
    dropped |= {*rule_of(other, {**usual, **group})._shared}
    dropped |= {name for name in MODES if not group.get(name)}
    return {key: value for key, value in group.items() if key not in dropped}


def without_momentum(kind: type[Rule], group: Group) -> Group:
    """The mark of a new group in which a momentum would add a slot that torch's class lacks."""
    about = kind._settings().get("momentum")
    is_torchs = "torch" in kind.dialects and "momentum" in stock_settings(kind, "torch")
    is_off = about and about.term and not (group["momentum"] or is_torchs)
    return {HAS_MOMENTUM: False} if is_off else {}


def follow_cycle(kind: type[Rule], group: Group) -> None:
    """OneCycleLR and CyclicLR write "momentum" into every group, whatever its rule is."""
    if "max_momentum" not in group:
        if group["momentum"]:  # The script has switched it on.
            del group[HAS_MOMENTUM]
    elif HAS_MOMENTUM in group:
        group["momentum"] = 0.0
    elif PART in group and "betas" in group and "momentum" in group.keys() - kind._settings():
        group["betas"] = (group["momentum"], *group["betas"][1:])


def below_zero(kind: type[Rule], group: Mapping[str, Any]) -> list[str]:
    """The settings that a scheduler has taken out of their range."""
    negative = [n for n in _SCHEDULED if _is_negative(group.get(n)) and n in kind._settings()]
    return [name for name in negative if kind._settings()[name].check is not finite]


def checked_lr(lr: Any) -> float:
    with unsupported():
        return -non_negative("lr", -lr) if _is_negative(lr) else non_negative("lr", lr)


def labels(group: Mapping[str, Any]) -> list[str]:
    """The keys that hold a user's mark in place of our setting, which then has its default."""
    return [name for name in _LABELS if isinstance(group.get(name), bool)]


def unlabelled(group: Mapping[str, Any]) -> Group:
    marks = labels(group)
    return {key: value for key, value in group.items() if key not in marks}


def check_labels(kind: type[Rule], group: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
    """Refuse a label that would push one of these settings out of the group."""
    for name in set(labels(group)) - set(labels(settings)):
        if name in settings and settings[name] != getattr(rule_of(kind, group), name):
            raise ValueError(
                f"a group's {name!r} is {group[name]}, which hides the optimizer's "
                f"{name}={settings[name]!r}: give that label another key"
            )


def _is_negative(value: Any) -> bool:
    is_number = isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)
    return is_number and bool(value < 0)


def names_of(group: Mapping[str, Any]) -> Sequence[str | None]:
    """Each parameter's name, or None. A wrapper that splits a group may leave a longer list."""
    names = group.get("param_names", ())
    return names if len(names) == len(group["params"]) else [None] * len(group["params"])


def paths_of(group: Mapping[str, Any], number: int) -> list[str]:
    """What errors call each parameter."""
    return [
        name or f"param_groups[{number}]['params'][{at}]" for at, name in enumerate(names_of(group))
    ]


def tensor_rules(rule: Rule, group: Mapping[str, Any]) -> list[Rule]:
    """The rule of each of a group's parameters, with `no_decay` applied."""
    rules = resolve(rule, names_of(group), list(map(_shape, group["params"])), whole_model=False)
    if STOCK_STORAGE not in group:
        return rules
    return list(map(cache(_stored_as), rules, (name_of(p.dtype) for p in group["params"])))


def _stored_as(rule: Rule, dtype: str) -> Rule:
    if dtype not in HALF or isinstance(rule.slot_dtype, str):
        return rule
    if rule.slot_dtype is None:
        return rule.replace(slot_dtype=dtype)
    is_narrow = dtype == "float16" and rule.rounding == "stochastic"
    usual = {
        name: "float32" if is_narrow and slot.second_moment else dtype
        for name, slot in rule._all_slots.items()
        if slot.axes is None
    }
    return rule.replace(slot_dtype=usual | dict(rule.slot_dtype))


def is_inert(param: Tensor) -> bool:
    """Whether it is frozen in a dtype that no rule updates, as a quantised weight is."""
    return not param.requires_grad and param.grad is None and name_of(param.dtype) not in SUPPORTED


def check_patterns(rules: Iterable[Rule], groups: Sequence[Group]) -> None:
    """Refuse a pattern that matches no parameter in any of the groups."""
    names = [name for group in groups for name in names_of(group)]
    shapes = [_shape(param) for group in groups for param in group["params"]]
    for rule in {repr(rule._selectors): rule for rule in rules}.values():
        resolve(rule, names, shapes)


def has_shape(param: Tensor) -> bool:
    return not (is_lazy(param) or param.is_nested)


def _shape(param: Tensor) -> Sequence[int]:
    return param.shape if has_shape(param) else (0,) * param.ndim


def most_steps(groups: Iterable[Mapping[str, Any]], state: Mapping[Any, Any]) -> int:
    """A stock optimizer's updates: the highest "step" of any group or tensor, or else 0."""
    holders = [*groups, *state.values()]
    return max(int(holder.get("step") or 0) for holder in holders if isinstance(holder, Mapping))
