"""Recognising a tensor's name in another framework's spelling."""

import re
from collections.abc import Iterable, Mapping
from itertools import takewhile

Words = tuple[str, ...]

_ROLES = {
    **dict.fromkeys(("kernel", "scale", "gamma", "embedding", "embeddings", "w"), "weight"),
    **dict.fromkeys(("beta", "offset", "b"), "bias"),
}


class Names:
    """The names of both sides, and which layers are known to correspond."""

    def __init__(self, sources: Iterable[str], targets: Iterable[str]) -> None:
        self._sources = {name: _words(name) for name in sources}
        self._targets = {name: _words(name) for name in targets}
        self._short_targets = _without_common_prefix(self._targets)
        self._by_words = _inverted(self._sources)
        self._by_short_words = _inverted(_without_common_prefix(self._sources))
        self._layers: dict[Words, set[Words]] = {}

    def learn(self, source: str, target: str) -> None:
        """Values showed that these are one tensor, so their layers are one layer."""
        self._layers.setdefault(self._targets[target][:-1], set()).add(self._sources[source][:-1])

    def sources_for(self, target: str) -> list[str]:
        """The sources that go by the target's name. What values showed outranks the spelling."""
        words = self._targets[target]
        layers = self._layers.get(words[:-1], set())
        if len(layers) == 1:
            found = self._by_words.get((*next(iter(layers)), words[-1]), [])
        else:
            found = self._by_words.get(words) or self._by_short_words.get(
                self._short_targets[target], []
            )
        return [target] if target in found else found


def _words(name: str) -> Words:
    """The same for "layers.0.weight" as for "layers_0/kernel"."""
    words = [word for word in re.split(r"[./]|_(?=\d)", name.lower()) if word] or [""]
    if len(words) > 1 and words[-1] == "value":  # The array inside a variable of flax.nnx.
        words.pop()
    return (*words[:-1], _ROLES.get(words[-1], words[-1]))


def _without_common_prefix(names: Mapping[str, Words]) -> dict[str, Words]:
    """Such as flax's "params", a Keras model's name, or DistributedDataParallel's "module"."""
    columns = zip(*(words[:-1] for words in names.values()), strict=False)
    shared = len(list(takewhile(lambda column: len(set(column)) == 1, columns)))
    return {name: words[shared:] for name, words in names.items()}


def _inverted(names: Mapping[str, Words]) -> dict[Words, list[str]]:
    inverse: dict[Words, list[str]] = {}
    for name, words in names.items():
        inverse.setdefault(words, []).append(name)
    return inverse
