"""A partition for one model: what its layers say of each tensor decides which go to Muon, and how.

An adapter reads its framework's layers. What holds in every framework is here.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ._partition import Part, Partition
from ._rule import Rule
from ._rules import Muon

#: In a tensor's own name or its layer's, where no layer's type tells that it is no linear map.
_TABLE = re.compile(r"(?i)embed|(^|[._/])(emb|pos|position|cls)s?([._/]|$)|bias$")
#: The names of output layers.
HEADS = ("lm_head", "head", "classifier", "score", "logits", "qa_outputs")
#: A convolution with at most so many inputs reads pixels, and is an embedding.
PIXEL_CHANNELS = 4


class Weight(NamedTuple):
    """One of a model's tensors.

    Attributes:
        is_hidden: False in an embedding, a head or a normalisation.
        out_axes: As for `Muon`, where its layer tells. Otherwise three axes are a stack.
        aliases: Its other names, if it is tied.
    """

    shape: tuple[int, ...]
    is_hidden: bool = True
    out_axes: tuple[int, ...] | None = None
    batch_axes: tuple[int, ...] | None = None
    aliases: tuple[str, ...] = ()


def for_weights(rule: Rule, weights: Mapping[str, Weight]) -> Rule:
    """With the names of the hidden matrices in each part whose Muon has `infer_axes`."""
    if not isinstance(rule, Partition):
        return rule
    parts, left = list[Part](), dict(weights)
    for given in rule.parts:
        part = _with_tied_names(given, weights)
        own = {name: x for name, x in left.items() if part._claims(name, len(x.shape))}
        if isinstance(muon := part.rule, Muon) and muon.infer_axes and own:
            own = {name: x for name, x in own.items() if part.names or _is_matrix(name, x)}
            names: dict[Rule, list[str]] = {}
            for name, weight in own.items():
                names.setdefault(_with_axes(muon, weight), []).append(name)
            parts += [Part(its, _patterns(found, weights)) for its, found in names.items()]
        else:
            parts.append(part)
        left = {name: x for name, x in left.items() if name not in own}
    return rule.replace(parts=parts or rule.parts)


def _with_tied_names(part: Part, weights: Mapping[str, Weight]) -> Part:
    """An optimizer knows a tied tensor by its first name alone."""
    names = []
    for pattern in part.names:
        tied = [k for k, x in weights.items() if any(re.search(pattern, y) for y in x.aliases)]
        names += [pattern] if not tied or any(re.search(pattern, k) for k in weights) else []
        names += _patterns([k for k in tied if not re.search(pattern, k)], weights)
    return replace(part, names=names) if tuple(names) != part.names else part


def _is_matrix(name: str, weight: Weight) -> bool:
    own = ".".join(re.split("[./]", name)[-2:])
    return weight.is_hidden and sum(n > 1 for n in weight.shape) > 1 and not _TABLE.search(own)


def _with_axes(muon: Muon, weight: Weight) -> Muon:
    if muon.out_axes or muon.batch_axes:
        return muon
    is_stack = len(weight.shape) == 3 and not weight.out_axes
    return muon.replace(
        out_axes=weight.out_axes, batch_axes=(0,) if is_stack else weight.batch_axes
    )


def _patterns(names: Sequence[str], among: Mapping[str, Weight]) -> list[str]:
    """For these names and no other. Where it can, one stands for a tensor of every layer."""

    def general(name: str) -> str:
        return re.sub(r"\d+", r"\\d+", f"^{re.escape(name)}$")

    others = set(map(general, among.keys() - names))
    found = (f"^{re.escape(x)}$" if general(x) in others else general(x) for x in names)
    return list(dict.fromkeys(found))
