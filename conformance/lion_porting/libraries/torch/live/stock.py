"""An optimizer in the codec's plain form: ours, or one that a rule's dialect names."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lion_core import Rule
from lion_core._frontend import foreign
from lion_core._util.checks import live
from lion_torch._drop_in.optimizer import DropIn
from lion_torch._drop_in.spelling import default_eps1
from lion_torch._optim import groups
from lion_torch._optim.base import RuleOptimizer
from lion_torch._optim.optimizer import unwrapped
from lion_torch._optim.partition import Partitioned

from .. import codec
from ..rules import CLASSES, PLUMBING, Group, own_rule, stock_rule
from .model import stored


class Stock(NamedTuple):
    """A class of another library.

    Attributes:
        counts: Where it keeps its "step": in each tensor's "state", in each "group", or nowhere.
        is_ours: It is the subclass in `lion_torch.optim`, whose rules say how slots are stored.
    """

    kind: type[Rule]
    like: str
    counts: str | None
    is_ours: bool = False


# By package and class name: a package may have several classes of one name and formula.
_STOCK = {
    (path.split(".")[0], path.split(".")[-1]): Stock(kind, like, kind.dialects[like].counts)
    for path, (kind, like) in CLASSES.items()
}


def stock_of(optimizer: Any) -> Stock | None:
    """None for ours. A subclass of a stock optimizer is unknown: its step may be anything."""
    if isinstance(optimizer, RuleOptimizer):
        return None
    if isinstance(optimizer, DropIn):
        return Stock(optimizer._kind, "torch", optimizer._spelling.dialect.counts, is_ours=True)
    kind = type(optimizer)
    if not isinstance(optimizer, torch.optim.Optimizer) or not (stock := stock_class(kind)):
        known = ", ".join(f"{library}'s {name}" for library, name in _STOCK)
        raise TypeError(
            f"{kind.__module__}.{kind.__qualname__} is not an optimizer whose formula is known: "
            f"those are lion_torch's own, {known}"
        )
    return stock


def stock_class(kind: type) -> Stock | None:
    return _STOCK.get((kind.__module__.split(".")[0], kind.__name__))


def rules_of(optimizer: Any) -> list[Rule]:
    """The rule of each group as it is now, with its live lr."""
    optimizer = unwrapped(optimizer)
    stock = stock_of(optimizer)
    if stock is None or isinstance(optimizer, DropIn):
        return [own_rule(optimizer._kind_of(x), _plain(x)) for x in optimizer._engine_groups()]
    rules = (stock_rule((stock.kind, stock.like), group) for group in groups_of(optimizer))
    return list(map(as_run_on, rules, optimizer.param_groups))


def as_run_on(rule: Rule, group: Group) -> Rule:
    """A stock group's rule, with the default that depends on its weights."""
    is_open = getattr(rule, "eps1", 0) is None
    return rule.replace(eps1=default_eps1(group["params"])) if is_open else rule


def main_rule(optimizer: Any) -> Rule:
    """The first group's. Or a partition with its live lr, if each group has its part's settings."""
    rules = rules_of(optimizer)
    if not isinstance(optimizer, Partitioned):
        return rules[0]
    whole: Any = optimizer._rule
    parts = [whole._rules[group[groups.PART]] for group in optimizer.param_groups]
    scales = [rule.lr / part.lr for rule, part in zip(rules, parts, strict=True) if part.lr]
    is_scaled = all(math.isclose(scale, scales[0], rel_tol=1e-6) for scale in scales)
    if not is_scaled or any(a.replace(lr=b.lr) != b for a, b in zip(rules, parts, strict=True)):
        return rules[0]
    is_first = parts[0].lr == whole.reference_lr
    return whole.replace(
        lr=rules[0].lr if is_first else live(whole.reference_lr * (scales or [1])[0])
    )


def tensor_rules_of(optimizer: Any) -> dict[Tensor, Rule]:
    every = optimizer._engine_groups() if isinstance(optimizer, DropIn) else optimizer.param_groups
    return {
        param: own
        for group, rule in zip(every, rules_of(optimizer), strict=True)
        for param, own in zip(group["params"], groups.tensor_rules(rule, group), strict=True)
    }


def groups_of(optimizer: Any) -> list[Group]:
    """With only what its class reads: no label, and no key that a load has left."""
    if isinstance(optimizer, RuleOptimizer):
        own = map(_plain, optimizer.param_groups)  # With this key, a group would pass for torch's.
        return [{k: x for k, x in group.items() if k != "differentiable"} for group in own]
    read, added = {"lr", *optimizer.defaults, *PLUMBING}, {}
    if counts_updates(optimizer):
        read.add("updates")
    if "max_grad_norm" in optimizer.defaults:  # timm's Lamb reads no group's.
        added["max_grad_norm"] = optimizer.defaults["max_grad_norm"]
    if getattr(optimizer, "maximize", None) is True:  # pytorch_optimizer's
        added["maximize"] = True
    if getattr(optimizer, "decoupled_wd", False) and hasattr(optimizer, "_init_lr"):  # lion-pytorch
        added |= {"decoupled_weight_decay": True, "reference_lr": optimizer._init_lr}
    kept = ({k: x for k, x in group.items() if k in read} for group in optimizer.param_groups)
    return foreign.as_read([_plain(group | added) for group in kept])


def updates_of(optimizer: Any) -> int:
    """The updates so far, or 0 if the optimizer keeps no count."""
    if counts_updates(optimizer):
        return int(optimizer._engine_groups()[0]["updates"])
    return groups.most_steps(foreign.as_read(optimizer.param_groups), optimizer.state)


def counts_updates(optimizer: Any) -> bool:
    """Whether its groups hold the "updates" that index our schedule."""
    is_scheduled = isinstance(optimizer, DropIn) and "schedule" in optimizer._own
    return is_scheduled or isinstance(optimizer, RuleOptimizer)


def trained_of(optimizer: Any, param: Tensor, group: int, rule: Rule) -> codec.Trained:
    state, stock = optimizer.state.get(param, {}), stock_of(optimizer)
    held = {key: stored(x) if isinstance(x, Tensor) else x for key, x in state.items()}
    if stock and not (stock.counts or stock.is_ours):
        held.pop("step", None)  # A load has left it, and no step moves it.
    return codec.Trained(group, rule, stored(param), held)


def _plain(group: Group) -> dict[str, Any]:
    def number(x: Any) -> Any:
        return x.item() if isinstance(x, Tensor) and x.numel() == 1 else x

    return {
        key: tuple(map(number, x)) if isinstance(x, tuple | list) else number(x)
        for key, x in group.items()
        if key != "params"
    }
