"""Recognising a tensor's name in another framework's spelling."""

import re
from collections.abc import Iterable, Mapping
from itertools import takewhile
from typing import TypeVar

Words = tuple[str, ...]
K = TypeVar("K")

_ROLES = {
    **dict.fromkeys(("kernel", "scale", "gamma", "embedding", "embeddings", "w"), "weight"),
    **dict.fromkeys(("beta", "offset", "b"), "bias"),
    **dict.fromkeys(("running_mean", "moving_mean"), "mean"),
    **dict.fromkeys(("running_var", "moving_variance"), "var"),
}


class Names:
    """The names of both sides, and which layers are known to correspond."""

    def __init__(self, sources: Iterable[str], targets: Iterable[str]) -> None:
        self._sources = {name: words(name) for name in sources}
        self._targets = {name: words(name) for name in targets}
        self._short_targets = without_common_prefix(self._targets)
        self._by_words = _inverted(self._sources)
        self._by_short_words = _inverted(without_common_prefix(self._sources))
        self._layers: dict[Words, set[Words]] = {}

    def learn(self, source: str, target: str) -> None:
        """Values or the user showed that these are one tensor, so their layers are one layer."""
        self._layers.setdefault(self._targets[target][:-1], set()).add(self._sources[source][:-1])

    def is_learnt(self, target: str) -> bool:
        return self._targets[target][:-1] in self._layers

    def sources_for(self, target: str) -> list[str]:
        """The sources that go by the target's name. What values showed outranks the spelling."""
        own = self._targets[target]
        layers = self._layers.get(own[:-1], set())
        if len(layers) == 1:
            found = self._by_words.get((*next(iter(layers)), own[-1]), [])
        else:
            found = self._by_words.get(own) or self._by_short_words.get(
                self._short_targets[target], []
            )
        return [target] if target in found else found


def split(name: str, numbers: bool = False) -> Words:
    """The parts of a path, in lower case. With `numbers`, "layers_0" is two."""
    name = re.sub(r"in_proj_(?=weight$|bias$)", "in_proj.", name.lower())
    parts = [x for x in re.split(r"[./]|_(?=\d)" if numbers else r"[./]", name) if x] or [""]
    if len(parts) > 1 and parts[-1] == "value":  # The array inside a variable of flax.nnx.
        parts.pop()
    return tuple(parts)


def words(name: str) -> Words:
    """The same for "layers.0.weight" as for "layers_0/kernel"."""
    *layer, role = split(name, numbers=True)
    return (*layer, _ROLES.get(role, role))


def without_common_prefix(names: Mapping[K, Words]) -> dict[K, Words]:
    """Such as flax's "params", a Keras model's name, or DistributedDataParallel's "module"."""
    columns = zip(*(own[:-1] for own in names.values()), strict=False)
    shared = len(list(takewhile(lambda column: len(set(column)) == 1, columns)))
    return {name: own[shared:] for name, own in names.items()}


def _inverted(names: Mapping[str, Words]) -> dict[Words, list[str]]:
    inverse: dict[Words, list[str]] = {}
    for name, own in names.items():
        inverse.setdefault(own, []).append(name)
    return inverse
