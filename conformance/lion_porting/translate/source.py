"""The rule of the optimizer to translate: read where its formula is known, and else probed."""

import functools
import inspect
import pkgutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from lion_conformance._common.targets.spelling import OPTAX_BY_HAND
from lion_conformance._common.targets.target import (
    describe,
    is_from_optax,
    is_subclass,
    unbound,
    without_exits,
)
from lion_conformance._common.targets.text import optimizer_from
from lion_core import NoDecay, Rule, Schedule
from lion_core._frontend import BUILT_IN, argument_names, stock_settings, to_settings

from ..differences import differences
from ..identify import identify
from ..identify.confirm import STEPS
from ..identify.probed import Probed
from ..libraries.torch import third_party
from ..libraries.torch.rules import CLASSES
from ..schedules import from_keras, from_optax
from . import along_axes

_KERAS_OPTIONS = ("use_ema", "gradient_accumulation_steps", "loss_scale_factor")
_LIBRARIES = {"transformers", "lion_torch", "keras", "lion_tf", *(x.split(".")[0] for x in CLASSES)}
#: Of its steps' size. A rule that is further off is no suggestion.
_NEAR = 0.05


class NoEquivalent(ValueError):
    """The optimizer runs, and computes what none of our rules does."""


class Source(NamedTuple):
    """`left_out` has a sentence for each part of the optimizer that the rule does not hold."""

    rule: Rule
    notes: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()


@without_exits()
def read(source: Any) -> Source:
    if isinstance(source, str):
        source = optimizer_from(source)
    function = unbound(source)
    if isinstance(function, type) and issubclass(function, Rule):
        source = source()
    if isinstance(source, Rule):
        return Source(source)
    if is_subclass(type(source), "torch.optim.lr_scheduler", "LRScheduler"):
        return _read_scheduler(source)
    if not callable(source) and (rule := _read_instance(source)):
        return Source(rule, (), _around(source) + _alterations(source))
    if is_subclass(function, "torch.optim", "Optimizer"):
        import torch

        return _read_built(source, _build(source, [torch.zeros(1, 1, requires_grad=True)]))
    if is_subclass(function, "keras", "Optimizer"):
        return _read_built(source, _build(source))
    if is_from_optax(source) and (found := _read_optax(source)):
        return found
    probed = Probed(source)
    return _read_built(source, probed.optimizer, probed.given_lr)


def _build(factory: Any, *inputs: Any) -> Any:
    try:
        return factory(*inputs)
    except Exception as error:
        raise ValueError(f"cannot build the optimizer: {describe(error)}") from error


def _read_built(factory: Any, optimizer: Any, given_lr: float | None = None) -> Source:
    """Probes see what a subclass or a hook does, but not a schedule that could be read."""
    try:
        rule = _read_instance(optimizer)
    except TypeError:  # The readers do not know this class.
        rule = None
    if rule is None or (_alterations(optimizer) and not rule._has_schedule):
        return _probe(factory, optimizer)._replace(left_out=_around(optimizer))
    notes = () if given_lr is None else (f"It has no lr of its own, so it was given {given_lr}.",)
    return Source(rule, notes, _around(optimizer) + _alterations(optimizer))


def _probe(factory: Any, optimizer: Any) -> Source:
    schedule = None
    if is_optax := hasattr(optimizer, "init"):
        from . import chains, unprobed

        _refuse(unprobed.parts(optimizer))
        with _no_equivalent():
            factory, schedule = chains.without_schedule(optimizer) or (factory, None)
    found = identify(factory)
    if found.rule is None:
        nearest = f"The nearest is {found.nearest!r}. " + " ".join(found.notes)
        far = (
            "None that probing tries comes near it. It does not try Adafactor or Muon: "
            "`lion-suite check --rule` tests for one of those."
        )
        hint = nearest if found.error < _NEAR else far
        raise NoEquivalent(f"none of our rules reproduces this optimizer. {hint}")
    if is_optax:
        _refuse(unprobed.parts_beyond(optimizer, found.rule))
    notes = ["The rule was found by probing, which sees only what acts on its own small tensors."]
    if optimizer is None or hasattr(optimizer, "param_groups"):
        notes.append(f"A schedule that hardly acts in the first {STEPS} steps would go unseen.")
    if found.undetermined:
        notes.append(f"Cannot be told from another value: {', '.join(found.undetermined)}.")
    return Source(_scheduled(found.rule, found.rule.lr, schedule), (*notes, *found.notes))


def _scheduled(rule: Rule, lr: float, schedule: Schedule | None) -> Rule:
    if schedule is None or schedule == Schedule():
        return rule.replace(lr=lr)
    if rule.schedule:
        raise ValueError("the lr has a schedule, and the rule has another: translate one of them")
    return rule.replace(lr=lr, schedule=schedule)


@contextmanager
def _no_equivalent() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise NoEquivalent(str(error)) from error


def _read_scheduler(scheduler: Any) -> Source:
    from ..libraries.torch.live.schedulers import schedule_of
    from ..libraries.torch.live.stock import unwrapped

    optimizer = unwrapped(scheduler.optimizer)
    rules = _group_rules(optimizer)
    if all(map(third_party.ignores_lr, rules)):
        return Source(_one_rule(rules, optimizer.param_groups), (), _alterations(optimizer))
    with _no_equivalent():
        schedules = [schedule_of(scheduler, group) for group in range(len(rules))]
    rules = [_scheduled(rule, *own) for rule, own in zip(rules, schedules, strict=True)]
    left_out = _alterations(optimizer)
    if any("max_momentum" in group for group in optimizer.param_groups):
        left_out += ("The scheduler also moves the momentum. That is left out: this is it now.",)
    note = "The schedule counts updates: it is the same if the scheduler steps once after each."
    return Source(_one_rule(rules, optimizer.param_groups), (note,), left_out)


def _refuse(parts: Iterable[str]) -> None:
    if named := ", and ".join(parts):
        raise NoEquivalent(f"this optimizer has {named}. That is not translated: leave it out")


def _around(optimizer: Any) -> tuple[str, ...]:
    """What drives the optimizer from outside."""
    if any("initial_lr" in group for group in getattr(optimizer, "param_groups", ())):
        return ("A scheduler drives the lr, and this is its lr now: translate the scheduler.",)
    if hasattr(optimizer, "inner_optimizer"):
        return ("The LossScaleOptimizer around it is not translated.",)
    return ()


def _alterations(optimizer: Any) -> tuple[str, ...]:
    """What may change a step, and shows in none of the optimizer's settings."""
    own = getattr(optimizer, "inner_optimizer", optimizer)
    hooks = (getattr(own, f"_optimizer_step_{when}_hooks", None) for when in ("pre", "post"))
    if any(hooks):
        return ("Its step hooks are not translated.",)
    steps = (getattr(own, name, None) for name in ("step", "update_step", "apply"))
    if any(step.__module__.partition(".")[0] not in _LIBRARIES for step in filter(callable, steps)):
        return ("What its subclass adds to a step is not translated.",)
    return ()


def _read_instance(optimizer: Any) -> Rule | None:
    if is_subclass(type(optimizer), "torch.optim", "Optimizer"):
        return _read_torch(optimizer)
    if is_subclass(type(optimizer), "keras", "Optimizer"):
        return _read_keras(optimizer)
    ours: Any = getattr(getattr(optimizer, "update", None), "__self__", None)
    if is_subclass(type(ours), "lion_jax._engine.transformation", "Transformation"):
        return None if ours.live or ours.mask is not None else ours.rule
    return None


def _read_torch(optimizer: Any) -> Rule:
    return _one_rule(_group_rules(optimizer), optimizer.param_groups)


def _group_rules(optimizer: Any) -> list[Rule]:
    from ..libraries.torch.live.stock import rules_of, unwrapped

    own = unwrapped(optimizer)
    name = third_party.recognised(own.defaults) or ""
    package, *_, called = name.split(".") if name else ("", "")
    if (type(own).__module__.partition(".")[0], type(own).__name__) == (package, called):
        return [third_party.rule_of(name, group) for group in own.param_groups]
    return rules_of(optimizer)


def _one_rule(rules: list[Rule], groups: list[dict[str, Any]]) -> Rule:
    rule = max(rules, key=lambda x: x.weight_decay != 0)
    # The usual two groups, of which one holds the biases and norm scales, are one rule.
    exempt = rule.replace(weight_decay=0.0)
    by_rank = all(
        not differences(own, exempt if rank <= 1 else rule)
        for own, group in zip(rules, groups, strict=True)
        for rank in [param.ndim for param in group["params"]] or [2]
    )
    differing = [(at, found) for at, own in enumerate(rules) if (found := differences(rule, own))]
    if differing and not by_rank:
        at, found = differing[0]
        raise ValueError(
            f"parameter groups {rules.index(rule)} and {at} differ ({'; '.join(map(str, found))}): "
            "translate an optimizer with one group at a time"
        )
    return rule.replace(no_decay=NoDecay(max_rank=1)) if differing else rule


def _read_keras(optimizer: Any) -> Rule:
    """The refusals come first, since they hold for classes whose formula is not known too."""
    from ..libraries.keras.live.stock import rule_of, unwrapped

    inner = unwrapped(optimizer)
    if used := [name for name in _KERAS_OPTIONS if getattr(inner, name)]:
        raise ValueError(f"{used[0]} is Keras's own, and no part of a rule: translate without it")
    scheduled = callable(inner._learning_rate) and _keras_schedule(inner._learning_rate)
    if inner.weight_decay and _has_exclusions(inner):
        raise ValueError(
            "exclude_from_weight_decay names Keras's variables, and is not translated: "
            "translate without it, and add no_decay to the result"
        )
    rule = rule_of(optimizer)
    as_written = float(str(np.float32(rule.lr)))
    return _scheduled(rule, *scheduled or (as_written, None))


def _keras_schedule(schedule: Any) -> tuple[float, Schedule]:
    import keras

    if not type(schedule).__module__.startswith("keras."):
        raise ValueError(
            "the learning_rate is a schedule that is not one of Keras's own: "
            "give its peak as a number, and add a lion_core.Schedule to the result"
        )
    return from_keras(keras.optimizers.schedules.serialize(schedule))


def _has_exclusions(optimizer: Any) -> bool:
    """Keras keeps them in private attributes, and so do we."""
    if hasattr(optimizer, "_exclusions"):
        return any(vars(optimizer._exclusions).values())
    stock = ("_exclude_from_weight_decay", "_exclude_from_weight_decay_pattern")
    return any(getattr(optimizer, name, None) for name in stock)


def _read_optax(source: Any) -> Source | None:
    """From the arguments of one of optax's own factories, if each is a number or a flag of ours."""
    given, schedule = _bound(source), None
    if callable(given.get("learning_rate")):
        with _no_equivalent():
            given["learning_rate"], schedule = from_optax(given["learning_rate"])
    for name, own in OPTAX_BY_HAND.items():
        if unbound(source) is pkgutil.resolve_name(own):
            lr = 1.0 if name == "Adafactor" else BUILT_IN[name]().lr  # optax's own None is 1.
            with _no_equivalent():
                rule = along_axes.read(name, {"learning_rate": lr} | given)
            notes = _of_default_lr(given, lr) if name == "Muon" else ()
            return Source(_scheduled(rule, rule.lr, schedule), notes)
    for kind in BUILT_IN.values():
        path = "optax" in kind.dialects and kind.dialects["optax"].optimizer
        if not path or unbound(stock := pkgutil.resolve_name(path)) is not unbound(source):
            continue
        fixed = _bound(stock)  # optax.nadam is optax.adam with an argument bound.
        rest = {name: value for name, value in given.items() if name not in fixed}
        spelled = argument_names(kind, "optax")
        ours = [name for setting in stock_settings(kind, "optax") for name in spelled[setting]]
        plain = all(name in ours and _is_plain(value) for name, value in rest.items())
        if plain and all(given.get(name) is value for name, value in fixed.items()):
            settings = to_settings(kind, "optax", {**rest, "like": "optax"})
            rule = kind(**settings)
            return Source(_scheduled(rule, rule.lr, schedule), _of_default_lr(given, rule.lr))
    return None


def _of_default_lr(given: dict[str, Any], lr: float) -> tuple[str, ...]:
    return () if "learning_rate" in given else (f"optax has no default lr: {lr} is ours.",)


def _bound(factory: Any) -> dict[str, Any]:
    """By name, the arguments that `partial`s have set to something else than their default."""
    if not isinstance(factory, functools.partial):
        return {}
    own = inspect.signature(factory.func).bind_partial(*factory.args, **factory.keywords).arguments
    taken = inspect.signature(unbound(factory)).parameters
    return {k: v for k, v in (_bound(factory.func) | own).items() if v is not taken[k].default}


def _is_plain(value: Any) -> bool:
    return isinstance(value, int | float | np.floating)
