"""Reading an optimizer's rule and state: ours, or one of torch.optim, timm or lion-pytorch."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from lion_core import AdamW, Rule
from lion_core._define import foreign
from lion_core._define.registry import BUILT_IN
from lion_torch._drop_in.optimizer import DropIn
from lion_torch._engine.arrays import copy_of
from lion_torch._optim import groups
from lion_torch._optim.base import RuleOptimizer
from lion_torch._optim.partition import Partitioned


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
    (path[0], path[-1]): Stock(kind, like, dialect.counts)
    for kind in BUILT_IN.values()
    for like, dialect in foreign.dialects_of(kind).items()
    for path in [str(dialect.optimizer).split(".")]
}

# The wrappers that only hand calls on, and the attribute that holds the optimizer.
_WRAPPERS = {"AcceleratedOptimizer": "optimizer", "LightningOptimizer": "_optimizer"}


def unwrapped(optimizer: Any) -> Any:
    """The optimizer inside accelerate's or Lightning's wrapper, or else the argument."""
    for kind in type(optimizer).__mro__:
        if kind.__name__ in _WRAPPERS:
            return unwrapped(getattr(optimizer, _WRAPPERS[kind.__name__]))
    return optimizer


def stock_of(optimizer: Any) -> Stock | None:
    """None for ours. A subclass of a stock optimizer is unknown: its step may be anything."""
    if isinstance(optimizer, RuleOptimizer):
        return None
    if isinstance(optimizer, DropIn):
        return Stock(optimizer._kind, "torch", optimizer._spelling.dialect.counts, is_ours=True)
    kind = type(optimizer)
    key = (kind.__module__.split(".")[0], kind.__name__)
    if not isinstance(optimizer, torch.optim.Optimizer) or key not in _STOCK:
        known = ", ".join(f"{library}'s {name}" for library, name in _STOCK)
        raise TypeError(
            f"{kind.__module__}.{kind.__qualname__} is not an optimizer whose formula is known: "
            f"those are lion_torch's own, {known}"
        )
    return _STOCK[key]


def rules_of(optimizer: Any) -> list[Rule]:
    """The rule of each group as it is now, with its live lr."""
    optimizer = unwrapped(optimizer)
    stock = stock_of(optimizer)
    if stock is None or isinstance(optimizer, DropIn):
        return [groups.rule_of(optimizer._kind_of(x), x) for x in optimizer._engine_groups()]
    return [_stock_rule(stock, optimizer, group) for group in optimizer.param_groups]


def main_rule(optimizer: Any) -> Rule:
    """The first group's. Or a partition with its live lr, if each group has its part's settings."""
    rules = rules_of(optimizer)
    if not isinstance(optimizer, Partitioned):
        return rules[0]
    whole: Any = optimizer._rule
    parts = [whole._rules[group[groups.PART]] for group in optimizer.param_groups]
    scales = [rule.lr / part.lr for rule, part in zip(rules, parts, strict=True) if part.lr]
    is_scaled = all(math.isclose(scale, scales[0], rel_tol=1e-6) for scale in scales)
    if not is_scaled or any(a._with(lr=b.lr) != b for a, b in zip(rules, parts, strict=True)):
        return rules[0]
    is_first = parts[0].lr == whole.reference_lr
    return whole._with(lr=rules[0].lr if is_first else whole.reference_lr * (scales or [1])[0])


def tensor_rules_of(optimizer: Any) -> dict[torch.Tensor, Rule]:
    every = optimizer._engine_groups() if isinstance(optimizer, DropIn) else optimizer.param_groups
    return {
        param: own
        for group, rule in zip(every, rules_of(optimizer), strict=True)
        for param, own in zip(group["params"], groups.tensor_rules(rule, group), strict=True)
    }


def updates_of(optimizer: Any) -> int:
    """The updates so far, or 0 if the optimizer keeps no count."""
    if counts_updates(optimizer):
        return int(optimizer._engine_groups()[0]["updates"])
    return groups.most_steps(optimizer.param_groups, optimizer.state)


def counts_updates(optimizer: Any) -> bool:
    """Whether its groups hold the "updates" that index our schedule."""
    is_scheduled = isinstance(optimizer, DropIn) and "schedule" in optimizer._own
    return is_scheduled or isinstance(optimizer, RuleOptimizer)


def step_of(state: dict[str, Any], group: groups.Group, count: int | None) -> int:
    """One tensor's updates. Without a count, a buffer still shows that the first is over."""
    step: Any = state.get("step", group.get("step", count or 1))
    return int(step) if state else 0


def slots_of(state: dict[str, Any], rule: Rule) -> dict[str, np.ndarray]:
    """Copies of those of one tensor's slots that exist."""
    return {s: copy_of(state[s]) for s in (*rule._all_slots, "carry") if state.get(s) is not None}


def _stock_rule(stock: Stock, optimizer: Any, group: groups.Group) -> Rule:
    # It reads no other key: not a label, and none of ours that a load has left.
    options = {name: group[name] for name in optimizer.defaults if name in group}
    if "max_grad_norm" in optimizer.defaults:  # timm's Lamb reads no group's.
        options["max_grad_norm"] = optimizer.defaults["max_grad_norm"]
    if stock.like == "lion-pytorch" and getattr(optimizer, "decoupled_wd", False):
        options |= {"decoupled_weight_decay": True, "reference_lr": optimizer._init_lr}
    if stock.kind is AdamW and not options.get("decoupled_weight_decay", True):
        options["decay"] = "l2"
    settings = foreign.translate(stock.kind, options)
    return groups.rule_of(stock.kind, {**settings, "like": stock.like})
