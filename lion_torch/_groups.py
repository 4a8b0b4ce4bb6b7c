"""Between parameter groups and rules.

A group holds only plain values, so that `torch.load(weights_only=True)` opens it: every setting of
its rule, the "rule_id", the "updates" so far, and "foreach", "fused" and "capturable".
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from lion_core import Rule
from lion_core._mismatch import check_rule_id
from lion_core._no_decay import exclusions, is_excluded

Group = dict[str, Any]


def settings_of(rule: Rule, given: Mapping[str, Any]) -> Group:
    """A rule's entries in a group. A setting that was `given` as a tensor stays that tensor."""
    plain = rule._to_dict()
    entries = {name: plain[name] for name in rule._settings()}
    if "betas" in entries:
        entries["betas"] = tuple(entries["betas"])
    tensors = {name: given[name] for name in entries if isinstance(given.get(name), Tensor)}
    return {**entries, **tensors, "like": rule.like, "rule_id": rule._id}


def rule_of(kind: type[Rule], group: Mapping[str, Any]) -> Rule:
    """The group's settings as they are now, checked."""
    settings = {name: group[name] for name in kind._settings() if name in group}
    rule = kind(**settings, like=group.get("like"))
    check_rule_id(rule, group.get("rule_id", rule._id))
    return rule


def at_rest(kind: type[Rule], group: Mapping[str, Any]) -> tuple[Group, Rule]:
    """The plain settings and the rule of a group that is being saved or loaded.

    Its lr may be negative: after its last step, a linear OneCycleLR overshoots.
    """
    lr = group["lr"]
    overshot = isinstance(lr, float | Tensor) and lr < 0
    rule = rule_of(kind, {**group, "lr": -lr} if overshot else group)
    settings = settings_of(rule, group)
    return ({**settings, "lr": lr} if overshot else settings), rule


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
    without = rule._excluded() if rule.no_decay else rule
    return [
        without if is_excluded(rule.no_decay, name, param.ndim) else rule
        for name, param in zip(names_of(group), group["params"], strict=True)
    ]


def check_patterns(kind: type[Rule], groups: Sequence[Group]) -> None:
    """Refuse a `no_decay` pattern that matches no parameter in any of the groups."""
    names = [name for group in groups for name in names_of(group)]
    ranks = [param.ndim for group in groups for param in group["params"]]
    for no_decay in {rule_of(kind, group).no_decay for group in groups}:
        exclusions(no_decay, names, ranks)


def most_steps(groups: Iterable[Group], state: Mapping[Any, Any]) -> int:
    """A stock optimizer's updates: the highest "step" of any group or tensor, or else 0."""
    holders = [*groups, *state.values()]
    return max(int(holder.get("step", 0)) for holder in holders if isinstance(holder, Mapping))
