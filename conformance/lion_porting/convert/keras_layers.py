"""The variables in a Keras weights file, which numbers them within each layer and names none."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lion_core._util.dtypes import to_numpy
from lion_core._util.lazy import Stored

from ..mapping.known import Known, in_turn
from .files import stored
from .positions import Place, sortable

#: By a pattern for the class's name, in lower case.
_VARIABLES = {
    "batchnorm": ("gamma", "beta", "moving_mean", "moving_variance"),
    "rmsnorm": ("scale",),
    "(layer|group)norm": ("gamma", "beta"),
    "^normalization": ("mean", "variance", "count"),
    "embedding$": ("embeddings",),
    "cell$": ("kernel", "recurrent_kernel", "bias"),
    "separable": ("depthwise_kernel", "pointwise_kernel", "bias"),
    "prelu": ("alpha",),
    r"dense$|conv\dd": ("kernel", "bias"),
}
_LAYOUTS = {r"Conv\dDTranspose": "adjoint", r"Conv\dD|Dense": "inputs_first"}
_STATISTICS = ("moving_mean", "moving_variance", "mean", "variance", "count")
_OPTIMIZER = re.compile(
    r"optim|(?<![a-z])(opt|sgd|ada(m[wax]*|grad|delta|factor)|nadam|rm_?sprop|lion|lamb|muon)"
    r"(?![a-z])",
    re.IGNORECASE,
)
#: The attributes of Keras's own composite layers, in the order in which they are made.
_PARTS = [
    ("query_dense", "key_dense", "value_dense", "output_dense"),
    ("forward_layer", "backward_layer"),
]


class Variable(NamedTuple):
    """`layers` are the names that lead to it, from below the model."""

    layers: tuple[str, ...]
    role: str
    place: Place
    frozen: bool
    array: Stored
    has_lora: bool
    layout: str | None

    @property
    def is_statistic(self) -> bool:
        return self.role in _STATISTICS


def variables(path: Path, root: Any, config: Mapping[str, Any]) -> dict[str, Variable]:
    """By path, in the model's order as far as that is known."""
    found, seen = {}, Counter[str]()
    for variable in sorted(
        _walk(path, root, config, (), (), False), key=lambda v: sortable(v.place)
    ):
        name = "/".join((*variable.layers, variable.role))
        seen[name] += 1
        found[name if seen[name] == 1 else f"{name}#{seen[name]}"] = variable
    return found


def known(variables: Mapping[str, Variable], config: Mapping[str, Any]) -> Known:
    """What the config shows: the layers' classes, and that a Sequential runs them in turn."""
    paths = {
        variable.layers[:end]: "/".join(parts[: len(parts) - 1 - len(variable.layers) + end])
        for name, variable in variables.items()
        for parts in [name.split("/")]
        for end in range(1, len(variable.layers) + 1)
    }
    turns, level = dict[str, bool](), [((), config)]
    for chain, own in level:
        inner = list(_layer_configs(own.get("config", {})))
        chains: list[Any] = [(*chain, each["config"]["name"]) for each in inner]
        if own.get("class_name") == "Sequential":
            turns |= in_turn({str(at): paths[x] for at, x in enumerate(chains) if x in paths})
        level += zip(chains, inner, strict=True)
    return Known("keras", {name: x.layout for name, x in variables.items() if x.layout}, turns)


def own_arrays(path: Path, group: Any) -> list[Stored]:
    held = children(group).get("vars")
    datasets = {} if held is None else children(held)
    return [_stored(path, datasets[str(at)]) for at in range(len(datasets))]


def optimizer_groups(group: Any) -> dict[str, Any]:
    """By their paths. A model's attributes may hold several, and an inner model its own."""
    found = {}
    for key, child in children(group).items():
        if key != "vars" and _is_optimizer(child):
            found[child.name.lstrip("/")] = child
        elif key != "vars" and hasattr(child, "keys"):
            found |= optimizer_groups(child)
    return found


def _is_optimizer(group: Any) -> bool:
    """The file has no classes. It begins with a count or our stamp, and is named as one."""
    own = children(group).get("vars") if hasattr(group, "keys") else None
    first = None if own is None else children(own).get("0")
    if (
        own is None
        or first is None
        or first.shape not in ((), (2,))
        or first.dtype.kind not in "iu"
    ):
        return False
    words = f"{group.name.rpartition('/')[2]} {own.attrs.get('name', '')}"
    return bool(_OPTIMIZER.search(words))


def children(group: Any) -> dict[str, Any]:
    """Keras writes no link, and one may lead to another file."""
    if any(type(group.get(key, getlink=True)).__name__ != "HardLink" for key in group):
        raise ValueError(f"its weights have a link in {group.name}")
    return {key: group[key] for key in group}


def _stored(path: Path, dataset: Any) -> Stored:
    if dataset.chunks or dataset.external or dataset.is_virtual:
        raise ValueError(f"{dataset.name} in its weights is not stored as Keras does")
    if dataset.id.get_storage_size() < dataset.nbytes:
        raise ValueError(f"{dataset.name} in its weights was never written")
    dtype = to_numpy("bfloat16") if dataset.attrs.get("dtype") == "bfloat16" else dataset.dtype
    return stored(path, dataset.shape, dtype, lambda: np.asarray(dataset[()]).view(dtype))


def _walk(
    path: Path, group: Any, config: Any, layers: tuple[str, ...], place: Place, frozen: bool
) -> Iterator[Variable]:
    """`config` is the layer's own, or that of the layer around a list or a private layer."""
    name, settings = name_of(group), config.get("config", {})
    own = settings if name == settings.get("name") else {}
    frozen = not own.get("trainable", not frozen)
    arrays = own_arrays(path, group)
    hints = [config["class_name"]] if own else [group.name.rpartition("/")[2], name or ""]
    for at, role in enumerate(_roles(hints, own, arrays)):
        has_lora = at == 0 and bool(own.get("lora_rank"))
        kinds = (x for pattern, x in _LAYOUTS.items() if re.fullmatch(pattern, hints[0]))
        layout = next(kinds, None) if own and at == 0 else None
        yield Variable(layers, role, (*place, at), frozen, arrays[at], has_lora, layout)

    inner = list(_layer_configs(settings))
    numbers = {each["config"]["name"]: at for at, each in enumerate(inner)}
    below = {key: x for key, x in children(group).items() if key != "vars"}
    attributes = {key.lstrip("_") for key in below}
    parts = next((own for own in _PARTS if attributes >= set(own)), ())
    for key, child in below.items():
        if _is_optimizer(child):
            continue
        called = name_of(child)
        stem, _, number = key.rpartition("_")
        step: Place = (key,)
        if called in numbers and "layers" in settings:
            step = ("", numbers[called])
        elif key.lstrip("_") in parts:
            step = ("", parts.index(key.lstrip("_")))
        elif name is None:  # In a list, the layers of each class are numbered.
            step = (stem, int(number)) if number.isdecimal() else (key, 0)
        its = inner[numbers[called]] if called in numbers else config
        chain = layers if called is None else (*layers, called)
        yield from _walk(path, child, its, chain, (*place, *step), frozen)


def name_of(group: Any) -> str | None:
    """None for a list of layers."""
    own = children(group).get("vars")
    if own is not None and "name" not in own.attrs:
        raise ValueError("its weights do not name their layers: save it again with a newer Keras")
    return None if own is None else str(own.attrs["name"])


def _layer_configs(settings: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    for value in settings.values():
        for each in value if isinstance(value, list) else [value]:
            own = each.get("config") if isinstance(each, dict) else None
            if isinstance(own, dict) and "name" in own and "class_name" in each:
                yield each


def _roles(hints: list[str], settings: Mapping[str, Any], arrays: list[Stored]) -> list[str]:
    """What the layer's class calls its variables. Where that is not saved, ranks tell."""
    off = {"gamma": not settings.get("scale", True), "beta": not settings.get("center", True)}
    for hint in hints:
        kind = re.sub(r"_\d+$|_", "", hint.lower())
        for pattern, usual in _VARIABLES.items():
            roles = [role for role in usual if not off.get(role)]
            counts = len(roles), len(roles) - ("bias" in roles)
            is_kernel = bool(arrays) and ("bias" not in roles or len(arrays[0].shape) > 1)
            if re.search(pattern, kind) and len(arrays) in counts and is_kernel:
                return roles[: len(arrays)]
    shapes = [array.shape for array in arrays]
    if len(set(shapes)) == 1 and len(shapes[0]) == 1 and len(shapes) in (2, 4):
        return list(_VARIABLES["batchnorm"][: len(shapes)])
    if len(shapes) == 2 and len(shapes[0]) > len(shapes[1]) > 0 and shapes[0][-1] == shapes[1][-1]:
        return ["kernel", "bias"]
    return [f"variable_{at}" for at in range(len(arrays))]
