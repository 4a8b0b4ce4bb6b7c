"""Finding the parts of a run in a saved dict, whose keys are the user's own."""

import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from lion_core._util.lazy import Stored
from lion_core._util.lists import listed

from ..libraries.torch import codec
from ..libraries.torch.rules import plain
from ..snapshot import Averages, LossScale
from . import positions, torch_file
from .files import safetensors_in

Weights = Mapping[str, Stored]
#: The dicts of a tree, by their paths.
Nodes = Mapping[str, dict[Any, Any]]

_USUAL_KEYS = ("model", "state_dict", "model_state_dict", "model_state", "net", "module")
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|avg|averaged?|polyak)(?![a-z])", re.IGNORECASE)
_STEPS = re.compile(r"(global_|train_|num_)?(step|iter|iteration|update)s?(_num)?")
_MAX_DEPTH = 4
_CONTAINERS = dict | list | tuple
_ONLY_AVERAGED = (
    "it holds only averaged weights, and not those that its optimizer trained. "
    "To go on from the average, give --weights (weights=): "
)


class Unordered(dict[str, Stored]):
    """Weights that are not in the model's order: safetensors sorts them."""


def dicts(tree: Any) -> Nodes:
    """Each once. A pickle can refer to one object any number of times."""
    level, seen = [("", tree)], set()
    found: dict[str, dict[Any, Any]] = {}
    for _ in range(_MAX_DEPTH + 1):
        below = []
        for path, node in level:
            if isinstance(node, _CONTAINERS) and id(node) not in seen:
                seen.add(id(node))
                found |= {path: node} if isinstance(node, dict) else {}
                children = node.items() if isinstance(node, dict) else enumerate(node)
                nested = ((key, x) for key, x in children if isinstance(x, _CONTAINERS))
                keyed = ((key, x) for key, x in nested if isinstance(key, str | int))
                below += [(f"{path}/{key}".lstrip("/"), x) for key, x in keyed]
        level = below
    return found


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


def schedulers(nodes: Nodes) -> list[dict[Any, Any]]:
    """Without those that are part of another."""
    found = {key: x for key, x in nodes.items() if x.keys() & {"last_epoch", "_schedulers"}}
    return [x for key, x in found.items() if key.rsplit("/", 2)[0] not in found.keys() - {key}]


def loss_scale(nodes: Nodes) -> LossScale | None:
    found = {codec.loss_scale_of(x) for x in nodes.values() if "_growth_tracker" in x}
    if len(found) > 1:
        warnings.warn(f"it holds {len(found)} loss scales, and none is kept", stacklevel=2)
    return found.pop() if len(found) == 1 else None


def are_updates(steps: int, nodes: Nodes, weights: Weights) -> bool | None:
    """Whether the file's other counts show that a scheduler's steps are updates, or None."""
    entries = ((k, x) for node in nodes.values() for k, x in node.items() if isinstance(k, str))
    numbers = [(k, plain(x)) for k, x in entries if _STEPS.fullmatch(k) or k.startswith("epoch")]
    counts = [x for key, x in numbers if type(x) is int and _STEPS.fullmatch(key)]
    counts += [plain(x) for name, x in weights.items() if name.endswith("num_batches_tracked")]
    if any(abs(count - steps) <= 1 for count in counts):
        return True
    epochs = [x for key, x in numbers if type(x) is int and key in ("epoch", "epochs")]
    return False if any(counts) or any(abs(x - steps) <= 1 for x in epochs) else None


def weights_in(path: Path) -> Weights:
    if path.suffix == ".safetensors":
        return Unordered(safetensors_in(path))
    return weights(dicts(torch_file.load(path)), None)


def weights(nodes: Nodes, choice: str | None) -> Weights:
    """The trained ones. `choice` is the user's key or file."""
    found = _sets(nodes)
    if choice is not None and choice not in found:
        with suppress(OSError):
            if Path(choice).is_file():
                return weights_in(Path(choice))
        raise ValueError(f"--weights is neither a file nor one of its keys {listed(list(found))}")
    if choice is not None:
        return found[choice]
    trained = [key for key in found if not _is_averaged(key, nodes)]
    usual = [key for key in trained if key.rpartition("/")[2] in _USUAL_KEYS]
    keys = ["current_model_state"] if "current_model_state" in found else usual or list(found)
    if found and not trained:
        raise ValueError(_ONLY_AVERAGED + listed(list(found)))
    if len(keys) != 1:
        what = f"the key of the trained ones, of {listed(keys)}" if keys else "their file"
        raise ValueError(f"it holds {len(keys)} sets of weights. Give --weights (weights=): {what}")
    return found[keys[0]]


def averages(nodes: Nodes, trained: Weights) -> Averages | None:
    """The set whose key says that it is an average, if it has the names and shapes of `trained`."""
    found = {}
    for key, own in _sets(nodes).items():
        if _is_averaged(key, nodes) and own != trained:
            found[key] = dict(_matching(own, trained))
    if len(found) == 1 and all(found.values()):
        ((key, own),) = found.items()
        holders = (
            nodes[key],
            nodes.get("averaging_state", {}),
            nodes.get(key.rpartition("/")[0], {}),
        )
        return Averages(
            own, next((plain(x["n_averaged"]) for x in holders if "n_averaged" in x), None)
        )
    if found:
        warnings.warn(f"the averaged weights in {listed(list(found))} are not kept", stacklevel=2)
    return None


def check_trained(weights: Weights, averages: Averages) -> None:
    """When a fit ends, Lightning copies the average into the model."""
    names = [name for name in trainable(weights) if name in averages.weights]
    same = (np.array_equal(weights[name], averages.weights[name]) for name in names)
    if names and (averages.count or 0) > 1 and all(same):
        raise ValueError(_ONLY_AVERAGED + "their key")


def _matching(averaged: Weights, trained: Weights) -> Iterator[tuple[str, Stored]]:
    for own, tensor in zip(
        positions.spelled(averaged, untied(trained)), averaged.values(), strict=True
    ):
        if own is not None and trained[own].shape == tensor.shape:
            yield own, tensor


def _is_averaged(key: str, nodes: Nodes) -> bool:
    """Lightning's WeightAveraging puts its average in place of the model's state."""
    callbacks = (str(name) for name in nodes.get("callbacks", ()))
    replaced = "current_model_state" in nodes or any(map(_is_averaging, callbacks))
    return bool(_AVERAGED.search(key)) or (key == "state_dict" and replaced)


def _is_averaging(callback: str) -> bool:
    return "WeightAveraging" in callback and "Stochastic" not in callback


def _sets(nodes: Nodes) -> dict[str, Weights]:
    found = {
        key: {n: x for n, x in node.items() if isinstance(n, str) and isinstance(x, Stored)}
        for key, node in nodes.items()
    }
    return {key: own for key, own in found.items() if any(trainable(own).values())}


def trainable(weights: Weights) -> dict[str, positions.Shape]:
    """The shapes of the tensors that may be parameters."""
    return {
        name: x.shape
        for name, x in untied(weights).items()
        if x.dtype.kind not in "iub" and not name.endswith(("running_mean", "running_var"))
    }


def untied(weights: Weights) -> Weights:
    """A tensor goes by its first name, as in `named_parameters`."""
    first = {id(tensor): name for name, tensor in reversed(list(weights.items()))}
    return {name: tensor for name, tensor in weights.items() if first[id(tensor)] == name}
