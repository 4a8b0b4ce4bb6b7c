"""Pairing two models' layers by their purposes, their sizes and their numbering.

A series is the layers whose names differ only in numbers, in the order of those. Two series are
one if each is the only one in its model with those names, that purpose or those sizes.
Where layers of equal sizes may not run in the order of their numbers, the pairs are in doubt.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any, NamedTuple

from .conventions import QKV, Tensor
from .names import Words, split, without_common_prefix

#: Names that say which of a block's norms it is, as numbers.
_NORMS = {
    r"(input|(self_|pre_)?att(entio)?n)_(layer_?|rms_?)?(norm|ln)$": "norm1",
    r"(post_att(entio)?n|(pre_)?(ffn?|ffw|mlp|feedforward))_(layer_?|rms_?)?(norm|ln)$": "norm2",
}
#: In "norm1.0" it is the last number that counts the blocks, so the first belongs to the name.
_INNER_FIRST = re.compile(r"(norm|ln|bn|dense|fc|linear|conv)_?(\d+)(?=[_./]\d+(\W|$))")
#: The norm that follows all blocks.
_LAST_NORM = re.compile(r"(^|/)(ln_f|norm_f|final_\w*(norm|ln))$|^(model/)?norm$")
#: A gate may be called "w1", as any first layer may.
_LOOSE = ("", "gate", "up")

#: For a weight or a bias: one tensor, or those of a query, a key and a value.
Parts = tuple[str, ...]


class _Layer(NamedTuple):
    name: Words
    purpose: str
    stem: str
    numbers: tuple[tuple[int, ...], ...]
    sizes: tuple[Any, ...]
    tensors: dict[bool, Parts]
    unordered: Words


_Series = list[_Layer]


class Pair(NamedTuple):
    """Two layers: the sources and targets of the weight and of the bias.

    Attributes:
        in_doubt: Only their numbers pair them, and those may not be the order in which they run.
    """

    tensors: list[tuple[Parts, Parts]]
    in_doubt: bool


def pairs(source: list[Tensor], target: list[Tensor]) -> Iterator[Pair]:
    fused = [any(x.purpose == "qkv" for x in model) for model in (source, target)]
    sides = [_layers(source, fused == [False, True]), _layers(target, fused == [True, False])]
    for series, key in _PASSES:
        while found := list(_unique(series(sides[0]), series(sides[1]), key)):
            for a, b, in_doubt in found:
                shared = a.tensors.keys() & b.tensors.keys()
                yield Pair([(a.tensors[x], b.tensors[x]) for x in shared], in_doubt)
            done = [{a.name for a, _, _ in found}, {b.name for _, b, _ in found}]
            sides = [
                [x for x in side if x.name not in own]
                for side, own in zip(sides, done, strict=True)
            ]


def _names(series: _Series) -> Hashable:
    return tuple(layer.name for layer in series)


def _sizes(series: _Series) -> Hashable:
    return tuple(layer.sizes for layer in series)


def _stem_and_sizes(series: _Series) -> Hashable:
    return series[0].stem, _sizes(series)


def _purpose_and_sizes(series: _Series) -> Hashable:
    return series[0].purpose, _sizes(series)


def _series(layers: list[_Layer], cut: bool = False) -> list[_Series]:
    """With `cut`, the layers of one also have equal sizes."""
    found = defaultdict(list)
    for layer in sorted(layers, key=lambda layer: layer.numbers):
        found[layer.stem, layer.purpose, layer.sizes if cut else layer.sizes[0]].append(layer)
    return list(found.values())


def _norms(layers: list[_Layer]) -> list[_Series]:
    """A model without blocks numbers all of its norms in one series, the last one too."""
    norms = [layer for layer in layers if layer.sizes[0] == "vector"]
    last = [x for x in norms if _LAST_NORM.search(x.stem) and not any(x.numbers)]
    found = _series([layer for layer in norms if layer not in last])
    return [found[0] + last] if len(found) == 1 and len(last) < 2 else []


#: What makes a series, and what must be equal in two.
_PASSES: list[tuple[Callable[[list[_Layer]], list[_Series]], Callable[[_Series], Hashable]]] = [
    (_series, _names),
    (_series, _stem_and_sizes),
    (_series, _purpose_and_sizes),
    (partial(_series, cut=True), _purpose_and_sizes),
    (_series, _sizes),
    (partial(_series, cut=True), _sizes),
    (_norms, _sizes),
]


def _unique(
    sources: list[_Series], targets: list[_Series], key: Callable[[_Series], Hashable]
) -> Iterator[tuple[_Layer, _Layer, bool]]:
    found: dict[Hashable, tuple[list[_Series], ...]] = defaultdict(lambda: ([], []))
    for at, side in enumerate((sources, targets)):
        for series in side:
            found[key(series)][at].append(series)
    for a, b in found.values():
        if len(a) == len(b) == 1 and len({a[0][0].purpose, b[0][0].purpose} - set(_LOOSE)) < 2:
            rivalled = _rivalled(a[0]) | _rivalled(b[0])
            for old, new in zip(a[0], b[0], strict=True):
                yield old, new, bool({old.sizes, new.sizes} & rivalled) and not _agree(old, new)


def _rivalled(series: _Series) -> set[tuple[Any, ...]]:
    """The sizes that layers share of which either could run first."""
    modules = defaultdict(set)
    for layer in series:
        modules[layer.sizes].add(layer.unordered)
    return {sizes for sizes, own in modules.items() if len(own) > 1}


def _agree(a: _Layer, b: _Layer) -> bool:
    """Whether both models spell out the numbers in doubt alike, so that no order is needed."""
    old, new = (re.findall(r"\d+", " ".join(x.unordered)) for x in (a, b))
    is_named = a.name == b.name and not "".join(a.name).isdecimal()
    return is_named or (a.stem, a.numbers) == (b.stem, b.numbers) or old == new != []


def _layers(model: list[Tensor], fuse: bool) -> list[_Layer]:
    """With `fuse`, each query, key and value are one layer, as they are in the other model."""
    members: dict[Words, list[Tensor]] = defaultdict(list)
    for tensor in model:
        joins = fuse and tensor.purpose in QKV
        members[(*tensor.layer[:-1], "qkv") if joins else tensor.layer].append(tensor)
    short = without_common_prefix({name: (*name, "") for name in members})
    found = []
    for name, tensors in members.items():
        tensors.sort(key=lambda x: QKV.index(x.purpose) if x.purpose in QKV else 0)
        roles = {bias: [x for x in tensors if (x.kind == "bias") == bias] for bias in (False, True)}
        roles = {bias: own for bias, own in roles.items() if own}
        fused = fuse and tensors[0].purpose in QKV
        if all(len(own) == (3 if fused else 1) for own in roles.values()):
            main = next(iter(roles.values()))
            names = {bias: tuple(x.name for x in own) for bias, own in roles.items()}
            purpose, sizes = "qkv" if fused else main[0].purpose, (*_measured(main), *roles)
            about = *_numbered(main[0]), sizes, names, main[0].unordered
            found.append(_Layer(short[name], purpose, *about))
    return found


def _measured(tensors: list[Tensor]) -> tuple[Any, ...]:
    """What no framework's layout changes. The first item tells convolutions, norms and others."""
    first, lengths = tensors[0], [n for n in tensors[0].shape if n != 1]
    if first.inputs_first is not None:
        kind = "convolution" if len(first.shape) > 3 else "dense"
        return kind, first.inputs, sum(x.outputs for x in tensors)
    return first.kind, *(lengths if first.kind == "table" else sorted(lengths))


def _numbered(tensor: Tensor) -> tuple[str, tuple[tuple[int, ...], ...]]:
    """A layer's name without its numbers, and those of each module. Keras's first has none."""
    own = split(tensor.name)
    path = "/".join(own[:-1] if len(tensor.layer) < len(split(tensor.name, numbers=True)) else own)
    for pattern, numbered in _NORMS.items():
        path = re.sub(rf"(?<![^/]){pattern}|(?<=\d_){pattern}", numbered, path)
    fixed = _INNER_FIRST.search(path)
    modules = re.split(r"/(?!\d)", path)
    stem = re.sub(r"[_/]?\d+", "", path) + (fixed[2] if fixed else "")
    return stem, tuple(tuple(map(int, re.findall(r"\d+", module))) for module in modules)
