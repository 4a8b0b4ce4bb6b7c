"""A run from the dicts that torch code saves: the model's, the optimizer's and the scheduler's."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lion_core import Rule
from lion_core._util.lazy import Stored
from lion_core._util.lists import listed

from ..libraries.torch import codec
from ..libraries.torch.rules import Group, is_ours, plain, rules_of
from ..schedules import from_torch
from ..snapshot import Run, Scheduled
from . import positions, torch_file
from .files import safetensors_in
from .given import Given

Weights = Mapping[str, Stored]
#: From the shapes at each group's positions, to their names.
Namer = Callable[[list[positions.Group]], list[list[str]]]

_USUAL_KEYS = ("model", "state_dict", "model_state_dict", "model_state", "net", "module")
_MAX_DEPTH, _NESTS = 4, (dict, list, tuple)
_NAMES = "[n for n, p in model.named_parameters() if p.requires_grad]"


class Saved(NamedTuple):
    """One group of an optimizer, with the state at each of its positions."""

    group: Group
    rule: Rule
    states: list[Mapping[str, Any]]


def read(tree: Any, given: Given) -> Run:
    """From a `torch.save`, a Lightning checkpoint or a distributed one."""
    nodes = dict(_dicts(tree))
    optimizers = {key: found for key, node in nodes.items() if (found := as_optimizer(node))}
    if not optimizers:
        whole = "whole objects are not read, so save state_dicts. " * (not nodes)
        keys = listed(list(map(str, nodes.get("", ())))) or "none"
        raise ValueError(f"it holds no optimizer's state_dict: {whole}its keys are {keys}")
    inside = tuple(f"{key}/" if key else "" for key in optimizers)
    rest = {key: node for key, node in nodes.items() if not f"{key}/".startswith(inside)}
    weights = _weights(rest, given.weights)
    saved = [x for each in optimizers.values() for x in groups_of(each, given.optimizer)]
    is_lightning = "pytorch-lightning_version" in nodes.get("", ()) and len(optimizers) == 1
    found = {key: node for key, node in rest.items() if node.keys() & {"last_epoch", "_schedulers"}}
    schedulers = [
        x for key, x in found.items() if key.rsplit("/", 2)[0] not in found.keys() - {key}
    ]

    def schedule_of(group: Group) -> Scheduled:
        if len(schedulers) != 1 or len(optimizers) != 1:
            raise ValueError(f"it holds {len(schedulers)} schedulers")
        return from_torch(schedulers[0], group)

    run = assembled(
        weights,
        saved,
        given,
        partial(positions.in_order, trainable(weights)),
        schedulers[0] if len(schedulers) == 1 else None,
        schedule_of,
        tree["global_step"] if is_lightning else None,
    )
    clips = any(each.rule.clip for each in saved)
    unsaid = {} if clips else {"clip": "the checkpoint does not say whether gradients were clipped"}
    return run._replace(lacks={**run.lacks, **unsaid})


def assembled(
    weights: Weights,
    saved: list[Saved],
    given: Given,
    namer: Namer,
    scheduler: Mapping[str, Any] | None,
    schedule_of: Callable[[Group], Scheduled],
    updates: int | None,
) -> Run:
    """`updates` is the trainer's count, which serves if the optimizer has none."""
    names = _names(weights, saved, given.names, namer)
    trained = {}
    for number, ((group, rule, states), own) in enumerate(zip(saved, names, strict=True)):
        seen = group["param_names"] if len(group.get("param_names", ())) == len(own) else own
        for name, called, state in zip(own, seen, states, strict=True):
            its = rule._for_tensor(called, len(weights[name].shape))
            trained[name] = codec.Trained(number, its, weights[name], state)
    groups = [(each.group, each.rule) for each in saved]
    run = codec.decode(groups, trained, scheduler, lambda _, group: schedule_of(group), updates)
    held = {id(weights[name]) for name in trained}
    return run._replace(untrained={n: x for n, x in _untied(weights).items() if id(x) not in held})


def groups_of(
    optimizer: Mapping[str, Any], name: str | None, hint: str | None = None
) -> list[Saved]:
    state = {str(key): own for key, own in optimizer.get("state", {}).items()}
    groups = list(map(plain, optimizer["param_groups"]))
    states = [[state.get(str(key), {}) for key in group["params"]] for group in groups]
    held = {slot: x for own in states for each in own for slot, x in each.items() if x is not None}
    held.pop("step", None)
    rules = rules_of(groups, held, name, hint)
    if odd := [slot for slot, value in held.items() if not isinstance(value, Stored)]:
        raise ValueError(
            f"{listed(odd)} in its state is no plain tensor: it may be one rank's shard"
        )
    return [Saved(*each) for each in zip(groups, rules, states, strict=True)]


def as_optimizer(node: Any) -> Mapping[str, Any] | None:
    """Also from the flat form of distributed checkpoints: "state.NAME.SLOT" and so on."""
    if not isinstance(node, dict) or isinstance(node.get("param_groups"), list):
        return node if isinstance(node, dict) else None
    flat: dict[str, dict[str, Any]] = {"state": {}, "param_groups": {}}
    for key, value in node.items():
        if parts := re.fullmatch(r"(state|param_groups)\.(.+)\.(\w+)", str(key)):
            flat[parts[1]].setdefault(parts[2], {})[parts[3]] = value
    groups = [{**group, "params": [name]} for name, group in flat["param_groups"].items()]
    return {"state": flat["state"], "param_groups": groups} if groups else None


def weights_in(path: Path) -> Weights:
    if path.suffix == ".safetensors":
        return safetensors_in(path)
    return _weights(dict(_dicts(torch_file.load(path))), None)


def trainable(weights: Weights) -> dict[str, positions.Shape]:
    """The shapes of the tensors that may be parameters."""
    return {
        name: x.shape
        for name, x in _untied(weights).items()
        if x.dtype.kind not in "iub" and not name.endswith(("running_mean", "running_var"))
    }


def _untied(weights: Weights) -> Weights:
    """A tensor goes by its first name, as in `named_parameters`."""
    first = {id(tensor): name for name, tensor in reversed(list(weights.items()))}
    return {name: tensor for name, tensor in weights.items() if first[id(tensor)] == name}


def _names(weights: Weights, saved: list[Saved], given: Any, namer: Namer) -> list[list[str]]:
    groups = [each.group for each in saved]
    shapes: list[positions.Group] = [[_shape(each, x) for x in each.states] for each in saved]
    own = [group.get("param_names", group["params"]) for group in groups]
    if given and isinstance(given, list | tuple) and not isinstance(given[0], str):
        own = list(given)
        if [*map(len, own)] != [*map(len, shapes)]:
            raise ValueError(f"its groups have {[*map(len, shapes)]} tensors, unlike the names")
    elif given is not None or not all(isinstance(key, str) for keys in own for key in keys):
        try:
            if given is None:
                return namer(shapes)
            listed_ = {name: weights[name].shape for name in positions.resolved(given, weights)}
            return positions.in_order(listed_, shapes)
        except positions.Undecided as error:
            needed = _NAMES if given is None else "a list of names for each group, in its order"
            raise ValueError(
                f"its state is stored by position, and {error}. "
                f"Give --names FILE.json (names=): {needed}"
            ) from None
    names = iter(positions.resolved([name for keys in own for name in keys], weights))
    return [[next(names) for _ in keys] for keys in own]


def _shape(saved: Saved, state: Mapping[str, Any]) -> positions.Shape | None:
    """torch keeps an axis of length 1 where a slot lacks one, and our own classes do not."""
    slots = saved.rule._all_slots.items()
    whole = [key for key, x in slots if x.axes is None or (x.axes and not is_ours(saved.group))]
    shapes = [state[key].shape for key in whole if state.get(key) is not None]
    return np.broadcast_shapes(*shapes) if shapes else None


def _dicts(tree: Any) -> Iterator[tuple[str, dict[Any, Any]]]:
    """Each once, by its path. A pickle can refer to one object any number of times."""
    level, seen = [("", tree)], set()
    for _ in range(_MAX_DEPTH + 1):
        below = []
        for path, node in level:
            if isinstance(node, dict | list | tuple) and id(node) not in seen:
                seen.add(id(node))
                yield from [(path, node)] if isinstance(node, dict) else []
                children = node.items() if isinstance(node, dict) else enumerate(node)
                nests = ((key, x) for key, x in children if isinstance(x, _NESTS) and x)
                keyed = ((str(key)[:200], x) for key, x in nests if isinstance(key, str | int))
                below += [(f"{path}/{key}".lstrip("/"), x) for key, x in keyed]
        level = below


def _weights(nodes: Mapping[str, dict[Any, Any]], choice: str | None) -> Weights:
    found = {
        key: {n: x for n, x in node.items() if isinstance(n, str) and isinstance(x, Stored)}
        for key, node in nodes.items()
    }
    found = {key: own for key, own in found.items() if any(trainable(own).values())}
    if choice is not None and choice not in found:
        with suppress(OSError):
            if Path(choice).is_file():
                return weights_in(Path(choice))
        raise ValueError(f"--weights is neither a file nor one of its keys {listed(list(found))}")
    usual = [key for key in found if key.rpartition("/")[2] in _USUAL_KEYS]
    keys = [choice] if choice is not None else usual or list(found)
    if len(keys) != 1:
        what = f"the key of the trained ones, of {listed(keys)}" if keys else "their file"
        raise ValueError(f"it holds {len(keys)} sets of weights. Give --weights (weights=): {what}")
    return found[keys[0]]
