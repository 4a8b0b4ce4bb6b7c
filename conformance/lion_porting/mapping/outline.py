"""Each target's possible sources from names and shapes alone, which a tracer has too."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from . import explicit, structure
from .conventions import Model
from .layouts import Shape
from .names import Names


def possible_sources(
    sources: Mapping[str, Shape], targets: Mapping[str, Shape], mapping: Any
) -> dict[str, Sequence[str]]:
    """Those that the mapping, the structure or the name gives, or else all that could be it."""
    entries = explicit.read(mapping, sources, targets, loose=True)
    found = {name: entry.sources for name, entry in entries.items() if entry.sources}
    found = {n: (n,) for n, shape in targets.items() if sources.get(n) == shape} | found

    def free() -> list[str]:
        taken = {source for own in found.values() for source in own}
        return [name for name in sources if name not in taken]

    old, new, names = Model(sources), Model(targets), Names(sources, targets)
    for layer, _ in structure.pairs(old.layers_of(free()), new.layers_of(targets.keys() - found)):
        found = {name: own for own, parts in layer for name in parts} | found
    left = free()
    by_size, by_rank = defaultdict(list), defaultdict(list)
    for name in left:
        by_size[old[name].size].append(name)
    for name in sources:
        by_rank[old[name].is_vector].append(name)

    def open_(name: str) -> Sequence[str]:
        alike = by_size[math.prod(targets[name])]
        named = [x for x in names.sources_for(name) if x in alike]
        return named or alike or by_rank[new[name].is_vector]

    return {name: found.get(name) or open_(name) for name in targets}
