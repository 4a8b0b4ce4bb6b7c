"""A run from the dicts that torch code saves: the model's, the optimizer's and the scheduler's."""

import math
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lion_core import Clip, Rule
from lion_core._frontend import foreign
from lion_core._util.lazy import Stored
from lion_core._util.lists import listed, one_line

from ..libraries.torch import codec, third_party
from ..libraries.torch.rules import Group, is_ours, plain, rules_of
from ..schedules import from_torch
from ..snapshot import LossScale, Run, Scheduled, with_torch_clip
from . import positions, torch_tree
from .given import Given
from .torch_tree import Unordered, Weights

#: From the shapes at each group's positions, to their names, if groups keep the model's order.
Namer = Callable[[list[positions.Group]], list[list[str]]]

_NAMES = "--names FILE.json (names=)"
_IN_GROUPS = "a list of names for each group, in its order"


class Saved(NamedTuple):
    """One group of an optimizer, with the state at each of its positions."""

    group: Group
    rule: Rule
    states: list[Mapping[str, Any]]


class Loop(NamedTuple):
    """What is saved of the loop around the optimizer.

    Attributes:
        schedule_of: Our equal of the scheduler for a group, or a ValueError.
        updates: The trainer's count, which serves if the optimizer has none.
        shows_clip: The file says whether the loop clips.
    """

    scheduler: Mapping[str, Any] | None
    schedule_of: Callable[[Group], Scheduled]
    updates: int | None = None
    loss_scale: LossScale | None = None
    shows_clip: bool = False


def read(tree: Any, given: Given) -> Run:
    """From a `torch.save`, a Lightning checkpoint or a distributed one."""
    nodes = torch_tree.dicts(tree)
    optimizers = {key: x for key, node in nodes.items() if (x := torch_tree.as_optimizer(node))}
    if not optimizers:
        whole = "whole objects are not read, so save state_dicts. " * (not nodes)
        keys = listed(list(map(str, nodes.get("", ())))) or "none"
        raise ValueError(f"it holds no optimizer's state_dict: {whole}its keys are {keys}")
    inside = tuple(f"{key}/" if key else "" for key in optimizers)
    rest = {key: node for key, node in nodes.items() if not f"{key}/".startswith(inside)}
    weights = torch_tree.weights(rest, given.weights)
    saved = [x for each in optimizers.values() for x in groups_of(each, given.optimizer)]
    loop = loop_in(rest, len(optimizers))
    if "pytorch-lightning_version" in nodes.get("", ()) and len(optimizers) == 1:
        loop = loop._replace(updates=tree["global_step"])
    run = assembled(weights, saved, given, loop)
    if _own_count(saved) is given.updates is loop.updates is None and run.count:
        run = _with_doubts(run, torch_tree.are_updates(run.count, rest, weights))
    averages = torch_tree.averages(rest, weights)
    if averages and given.weights is None:
        torch_tree.check_trained(weights, averages)
    return run._replace(averages=averages)


def loop_in(nodes: torch_tree.Nodes, optimizers: int = 1) -> Loop:
    schedulers = torch_tree.schedulers(nodes)

    def schedule_of(group: Group) -> Scheduled:
        if len(schedulers) != 1 or optimizers != 1:
            raise ValueError(f"it holds {len(schedulers)} schedulers for {optimizers} optimizers")
        return from_torch(plain(schedulers[0]), group)

    scheduler = schedulers[0] if len(schedulers) == 1 else None
    return Loop(scheduler, schedule_of, None, torch_tree.loss_scale(nodes))


def _with_doubts(run: Run, are_updates: bool | None) -> Run:
    """For a run whose count is that of its scheduler, which may count epochs."""
    if are_updates:
        return run
    doubt = "may be epochs" if are_updates is None else "are not updates, so it is left out"
    what = f"the optimizer keeps no count, and the {run.count} steps of the schedule {doubt}"
    run = run._replace(lacks={**run.lacks, "updates": what})
    return run if are_updates is None else run._replace(count=None, schedules={})


def _as_run_on(saved: Saved, first: Any) -> Saved:
    """With the default that torch takes from a group's first weight."""
    if is_ours(saved.group) or getattr(saved.rule, "eps1", 0) is not None:
        return saved
    return saved._replace(rule=saved.rule.replace(eps1=foreign.adafactor_eps1(first.dtype.name)))


def assembled(
    weights: Weights, saved: list[Saved], given: Given, loop: Loop, namer: Namer | None = None
) -> Run:
    if given.updates is not None and (own := _own_count(saved)) not in (None, given.updates):
        raise ValueError(f"--updates is {given.updates}, but its optimizer has counted {own}")
    names = _names(weights, saved, given, namer or partial(in_saved_order, weights))
    saved = [
        _as_run_on(x, weights[own[0]]) if own else x for x, own in zip(saved, names, strict=True)
    ]
    trained = {}
    for number, ((group, rule, states), own_names) in enumerate(zip(saved, names, strict=True)):
        seen = group.get("param_names", ())
        seen = seen if len(seen) == len(own_names) else own_names
        for name, called, state in zip(own_names, seen, states, strict=True):
            its = rule._for_tensor(called, len(weights[name].shape))
            trained[name] = codec.Trained(number, its, weights[name], state)
    run = codec.decode(
        [(each.group, each.rule) for each in saved],
        trained,
        None if all(third_party.ignores_lr(each.rule) for each in saved) else loop.scheduler,
        lambda _, group: loop.schedule_of(group),
        loop.updates if given.updates is None else given.updates,
        loop.loss_scale,
    )
    if not loop.shows_clip and not any(each.rule.clip for each in saved):
        unsaid = "the checkpoint does not say whether gradients were clipped"
        run = run._replace(lacks={**run.lacks, "clip": unsaid})
    held, untied = {id(weights[name]) for name in trained}, torch_tree.untied(weights)
    return run._replace(untrained={name: x for name, x in untied.items() if id(x) not in held})


def groups_of(
    optimizer: Mapping[str, Any], name: str | None, hint: str | None = None
) -> list[Saved]:
    state = {str(key): own for key, own in optimizer.get("state", {}).items()}
    groups = foreign.as_read(list(map(plain, optimizer["param_groups"])))
    states = [
        [third_party.respelled(group, state.get(str(key), {})) for key in group["params"]]
        for group in groups
    ]
    held = {slot: x for own in states for each in own for slot, x in each.items() if x is not None}
    held.pop("step", None)
    extra = [str(key) for key in optimizer if key not in ("state", "param_groups")]
    if extra and name is None and not all(map(is_ours, groups)):
        raise ValueError(
            f"its optimizer also saved {listed(extra)}, so it may wrap or extend a stock one. "
            "Only if it computes what that does, give --optimizer (optimizer=)"
        )
    rules = rules_of(groups, held, name, hint)
    if odd := [slot for slot, value in held.items() if not isinstance(value, Stored)]:
        raise ValueError(
            f"{listed(odd)} in its state is no plain tensor: it may be one rank's shard"
        )
    return [Saved(*each) for each in zip(groups, rules, states, strict=True)]


def clipped(saved: list[Saved], limit: float | None) -> list[Saved]:
    """With a trainer's limit on the gradients' norm."""
    if not limit or not 0 < limit < math.inf:
        return saved
    return [x._replace(rule=with_torch_clip(x.rule, Clip(global_norm=limit))) for x in saved]


def in_saved_order(
    weights: Weights, groups: list[positions.Group], undecayed: Collection[str] | None = None
) -> list[list[str]]:
    """A `Namer` that has only the weights to go by."""
    shapes = torch_tree.trainable(weights)
    if isinstance(weights, Unordered):
        places = {name: positions.place_of(name) for name in shapes}
        return positions.by_places(shapes, places, groups, undecayed)
    return positions.in_order(shapes, groups, undecayed or ())


def _own_count(saved: list[Saved]) -> int | None:
    states = (state for each in saved for state in each.states)
    return codec.own_count([(each.group, each.rule) for each in saved], states)


def _names(weights: Weights, saved: list[Saved], given: Given, namer: Namer) -> list[list[str]]:
    shapes: list[positions.Group] = [[_shape(each, x) for x in each.states] for each in saved]
    names: Any = given.names
    if names is None:
        own = [each.group.get("param_names", each.group["params"]) for each in saved]
        if any(isinstance(key, str) for each in saved for key in each.group["params"]):
            return _resolved(own, weights)
        with suppress(TypeError, ValueError):  # It has none, or those of a part of the model.
            return _resolved(own, weights)
        return _by_position(weights, saved, shapes, given.order, namer)
    if names and isinstance(names, list | tuple) and not isinstance(names[0], str):
        if [*map(len, names)] != [*map(len, shapes)]:
            raise ValueError(f"its groups have {[*map(len, shapes)]} tensors, unlike the names")
        return _resolved(names, weights)
    try:
        listed_ = {name: weights[name].shape for name in positions.resolved(names, weights)}
        return positions.in_order(listed_, shapes)
    except positions.Undecided as error:
        raise _question(error, f"Give {_NAMES}: {_IN_GROUPS}") from None


def _resolved(groups: Any, weights: Weights) -> list[list[str]]:
    names = iter(positions.resolved([name for keys in groups for name in keys], weights))
    return [[next(names) for _ in keys] for keys in groups]


def _by_position(
    weights: Weights,
    saved: list[Saved],
    shapes: list[positions.Group],
    order: str | None,
    namer: Namer,
) -> list[list[str]]:
    try:
        if any(_hides_shape(each, state) for each in saved for state in each.states):
            raise positions.Undecided("its slots do not show their tensors' shapes")
        return positions.by_shape(torch_tree.trainable(weights), shapes)
    except positions.Undecided as error:
        unsure = error
    try:
        names = namer(shapes)
    except positions.Undecided as error:
        needed = (
            f"{_IN_GROUPS}, or one list of the trained parameters if each group keeps its order"
        )
        raise _question(error, f"Give {_NAMES}: {needed}") from None
    if order is None:
        raise _question(
            unsure,
            "If each group keeps the order of model.parameters(), give --order model "
            f'(order="model"). Otherwise give {_NAMES}: {_IN_GROUPS}',
        )
    return names


def _question(cause: Exception, answer: str) -> ValueError:
    return ValueError(f"its state is stored by position, and {one_line(cause, 400)}. {answer}")


def _hides_shape(saved: Saved, state: Mapping[str, Any]) -> bool:
    has_slots = any(x is not None for key, x in state.items() if key != "step")
    return has_slots and _shape(saved, state) is None


def _shape(saved: Saved, state: Mapping[str, Any]) -> positions.Shape | None:
    """torch keeps an axis of length 1 where a slot lacks one, and our own classes do not."""
    slots = saved.rule._all_slots.items()
    whole = [key for key, x in slots if x.axes is None or (x.axes and not is_ours(saved.group))]
    flat = () if is_ours(saved.group) else foreign.flat_slots(type(saved.rule))
    shapes = [state[x].shape for x in whole if state.get(x) is not None and x not in flat]
    return np.broadcast_shapes(*shapes) if shapes else None
