"""The rule of the optimizer to translate: read where its formula is known, and else probed."""

import functools
import inspect
from typing import Any, NamedTuple

import numpy as np

from lion_core import NoDecay, Rule
from lion_core._dialects import DIALECTS
from lion_core._differences import differences
from lion_core._rule import RULES

from .._identify import identify
from .._targets import spelling
from .._targets.target import describe, is_subclass
from .._targets.text import optimizer_from

_KERAS_OPTIONS = ("use_ema", "gradient_accumulation_steps", "loss_scale_factor")


class NoEquivalent(ValueError):
    """The optimizer runs, and computes what none of our rules does."""


class Source(NamedTuple):
    rule: Rule
    notes: tuple[str, ...] = ()


def read(source: Any) -> Source:
    if isinstance(source, str):
        source = optimizer_from(source)
    function = source.func if isinstance(source, functools.partial) else source
    if isinstance(function, type) and issubclass(function, Rule):
        source = source()
    if isinstance(source, Rule):
        return Source(source)
    if not callable(source) and (found := _read_instance(source)):
        return found
    if is_subclass(function, "torch.optim", "Optimizer"):
        import torch

        return _read_built(source, [torch.zeros(1, 1, requires_grad=True)])
    if is_subclass(function, "keras", "Optimizer"):
        return _read_built(source)
    return _read_optax(source, function) or _probe(source)


def _probe(source: Any) -> Source:
    found = identify(source)
    if found.rule is None:
        raise NoEquivalent(
            f"none of our rules reproduces this optimizer. The nearest is {found.nearest!r}. "
            + " ".join(found.notes)
        )
    notes = ["The rule was found by probing, which does not see a schedule's later steps."]
    if found.undetermined:
        notes.append(f"Cannot be told from another value: {', '.join(found.undetermined)}.")
    return Source(found.rule, (*notes, *found.notes))


def _read_built(factory: Any, *inputs: Any) -> Source:
    try:
        optimizer = factory(*inputs)
    except Exception as error:
        raise ValueError(f"cannot build the optimizer: {describe(error)}") from error
    try:
        return _read_instance(optimizer) or _probe(factory)
    except TypeError:  # The readers do not know this class.
        return _probe(factory)


def _read_instance(optimizer: Any) -> Source | None:
    if is_subclass(type(optimizer), "torch.optim", "Optimizer"):
        return _read_torch(optimizer)
    if is_subclass(type(optimizer), "keras", "Optimizer"):
        return _read_keras(optimizer)
    return None


def _read_torch(optimizer: Any) -> Source:
    from lion_torch._stock import rules_of

    groups = optimizer.param_groups
    rules = rules_of(optimizer)
    rule = max(rules, key=lambda x: x._hypers["weight_decay"])
    # The usual two groups, of which one holds the biases and norm scales, are one rule.
    by_rank = all(
        not differences(own, rule._with(weight_decay=0.0) if param.ndim <= 1 else rule)
        for own, group in zip(rules, groups, strict=True)
        for param in group["params"]
    )
    differing = [(at, found) for at, own in enumerate(rules) if (found := differences(rule, own))]
    if differing and not by_rank:
        at, found = differing[0]
        raise ValueError(
            f"parameter groups {rules.index(rule)} and {at} differ ({'; '.join(map(str, found))}): "
            "translate an optimizer with one group at a time"
        )
    if differing:
        rule = rule._with(no_decay=NoDecay(max_rank=1))
    if any("initial_lr" in group for group in groups):
        return Source(
            rule, ("A scheduler drives the lr, and is not translated: this is its lr now.",)
        )
    return Source(rule)


def _read_keras(optimizer: Any) -> Source:
    from lion_tf._stock import rule_of, unwrapped

    rule, notes = rule_of(optimizer), []
    rule = rule._with(lr=float(str(np.float32(rule.lr))))  # As it was written.
    inner = unwrapped(optimizer)
    if inner is not optimizer:
        notes.append("The LossScaleOptimizer around it is not translated.")
    if used := [name for name in _KERAS_OPTIONS if getattr(inner, name)]:
        raise ValueError(f"{used[0]} is Keras's own, and no part of a rule: translate without it")
    if callable(inner._learning_rate):
        raise ValueError(
            "the learning_rate is a schedule, which is not translated: "
            "give its peak as a number, and add a lion_core.Schedule to the result"
        )
    if rule._hypers["weight_decay"] and _has_exclusions(inner):
        raise ValueError(
            "exclude_from_weight_decay names Keras's variables, and is not translated: "
            "translate without it, and add no_decay to the result"
        )
    return Source(rule, tuple(notes))


def _has_exclusions(optimizer: Any) -> bool:
    """Keras keeps them in private attributes, and so do we."""
    if hasattr(optimizer, "_exclusions"):
        return any(vars(optimizer._exclusions).values())
    stock = ("_exclude_from_weight_decay", "_exclude_from_weight_decay_pattern")
    return any(getattr(optimizer, name, None) for name in stock)


def _read_optax(source: Any, function: Any) -> Source | None:
    """From the arguments of one of optax's own factories, if each is a number or a flag of ours."""
    kinds = {name.lower(): kind for name, kind in RULES.items() if "optax" in DIALECTS[name]}
    if not str(getattr(function, "__module__", "")).startswith("optax."):
        return None
    if (kind := kinds.get(getattr(function, "__name__", ""))) is None:
        return None
    taken = spelling.parameters(function)
    given = {}
    if source is not function:
        given = inspect.signature(function).bind_partial(*source.args, **source.keywords).arguments
    rule = kind(like="optax")
    ours = {name: setting for setting, (name, _) in spelling.arguments(rule, taken).items()}
    changed = {name: value for name, value in given.items() if value is not taken[name].default}
    if not all(name in ours and _is_plain(value) for name, value in changed.items()):
        return None
    settings = {ours[name]: value for name, value in changed.items()}
    if "betas" in rule._settings():
        settings["betas"] = [settings.pop(x, rule._hypers[x]) for x in ("beta1", "beta2")]
    notes = () if "lr" in settings else (f"optax has no default lr: {rule.lr} is ours.",)
    return Source(kind(like="optax", **settings), notes)


def _is_plain(value: Any) -> bool:
    return isinstance(value, int | float | np.floating)
