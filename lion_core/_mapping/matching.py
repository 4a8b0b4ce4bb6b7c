"""Settling each target: by the user's mapping, then by values, then by names."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._lists import listed, shortened
from .._progress import progress
from . import explicit, layouts
from .layouts import Layout
from .links import Link, Matching
from .names import Names
from .values import Summary, casts_between, ends_agree, equal_in, summarise

Weights = Mapping[str, np.ndarray]


def match(
    source: Weights,
    target: Weights,
    mapping: Any = None,
    *,
    verify: bool = True,
    same_framework: bool = False,
) -> Matching:
    """Find each target tensor among the source's. It never guesses: see `Matching.check`.

    Args:
        source: Weights by name. They are read one at a time, so they may be loaded on demand.
        target: Likewise.
        mapping: By target name: a source's name; `(name, function)` or `(names, function)`, where
            the function makes the target's array of the sources'; or None to skip the target.
        verify: If false, a target whose values are not the source's may be settled by its name or
            the mapping. Its link is then not `verified`.
        same_framework: Where values do not show a layout, equal shapes mean equal layouts.
    """
    return _Matcher(source, target, verify, same_framework).run(mapping)


class _Matcher:
    def __init__(self, source: Weights, target: Weights, verify: bool, same: bool) -> None:
        self.source, self.target = source, target
        self.verify, self.same_framework = verify, same
        self.sources = _summaries(source)
        self.targets = _summaries(target)
        self.names = Names(source, target)
        self.links: dict[str, Link] = {}
        self.problems: dict[str, str] = {}
        self.taken: set[str] = set()

    def run(self, mapping: Any) -> Matching:
        entries = explicit.read(mapping, self.sources, self.targets)
        for name, entry in entries.items():
            self._follow(name, entry)
        pending = self._candidates([name for name in self.targets if name not in entries])
        self._settle_unique(pending, learn=True)
        self._settle_named(pending)
        self._settle_unique(pending, learn=False)
        for name, candidates in pending.items():
            self.problems[name] = self._why_not(name, candidates, pending)
        read = {source for link in self.links.values() for source in link.sources}
        return Matching(
            {name: self.links[name] for name in self.targets if name in self.links},
            {name: self.problems[name] for name in self.targets if name in self.problems},
            [name for name in self.sources if name not in read],
        )

    def _follow(self, name: str, entry: explicit.Entry) -> None:
        self.taken.update(entry.sources)
        if entry.arrange is None:
            for source in entry.sources:
                self._settle(name, source, self._fits(source, name, self.target[name]), "mapping")
            return
        given, about = [self.source[source] for source in entry.sources], self.targets[name]
        explicit.check_function(name, entry.arrange, given, about.shape)
        made, found = np.asarray(entry.arrange(*given)), self.target[name]
        casts = casts_between(summarise(made), about)
        verified = any(equal_in(dtype, made, found).all() for dtype in casts)
        if verified or not self.verify:
            whole = len(given) == 1 and given[0].size == about.size
            self.links[name] = Link(entry.sources, entry.arrange, whole, "mapping", verified)
        else:
            self.problems[name] = (
                f"does not hold what its mapping makes of {listed(list(entry.sources))}"
            )

    def _candidates(self, targets: list[str]) -> dict[str, dict[str, list[Layout]]]:
        """For each target, the free sources with its values, and the layouts in which they fit."""
        by_size: dict[int, list[str]] = {}
        for name, about in self.sources.items():
            if name not in self.taken:
                by_size.setdefault(about.size, []).append(name)
        ends = {n: np.array([self.sources[s].ends for s in names]) for n, names in by_size.items()}
        found: dict[str, dict[str, list[Layout]]] = {name: {} for name in targets}
        for name in progress(targets, "matching weights"):
            about = self.targets[name]
            if about.size in by_size:
                array = self.target[name]
                for at in np.flatnonzero(ends_agree(ends[about.size], about.ends)):
                    source = by_size[about.size][at]
                    if (fits := self._fits(source, name, array)) is not None:
                        found[name][source] = fits
        return found

    def _fits(self, source: str, target: str, array: np.ndarray) -> list[Layout] | None:
        """The layouts that the values allow; none if they are constant, None if they differ."""
        a, b = self.sources[source], self.targets[target]
        if a.size != b.size:
            return None
        for dtype in casts_between(a, b):
            if not equal_in(dtype, a.end_values, b.end_values).all():
                continue
            if a.constant and b.constant:
                return [] if layouts.by_shape(a.shape, b.shape) else None
            if fits := layouts.by_values(self.source[source], array, dtype):
                return fits
        return None

    def _settle_unique(self, pending: dict[str, dict[str, list[Layout]]], learn: bool) -> None:
        """Settle the targets with one free candidate that no other target has."""
        free = {name: [s for s in found if s not in self.taken] for name, found in pending.items()}
        claims = Counter(source for sources in free.values() for source in sources)
        for name, sources in free.items():
            if len(sources) == 1 and claims[sources[0]] == 1:
                source = sources[0]
                telling = not self.targets[name].constant
                if telling or self.verify:  # Fresh zeros and ones may match by chance.
                    self._settle(name, source, pending.pop(name)[source], "values")
                if telling and learn:
                    self.names.learn(source, name)

    def _settle_named(self, pending: dict[str, dict[str, list[Layout]]]) -> None:
        named = {}
        for name, candidates in pending.items():
            sources = [s for s in self.names.sources_for(name) if s not in self.taken]
            if self.verify or (candidates and not self.targets[name].constant):
                sources = [source for source in sources if source in candidates]
            if len(sources) == 1:
                named[name] = sources[0]
        claims = Counter(named.values())
        for name, source in named.items():
            if claims[source] == 1:
                self._settle(name, source, pending.pop(name).get(source), "name")

    def _settle(self, name: str, source: str, fits: list[Layout] | None, how: str) -> None:
        """Link the target to its source, if the layout is certain."""
        self.taken.add(source)
        a, b = self.sources[source], self.targets[name]
        options = fits or layouts.by_shape(a.shape, b.shape)
        shown = [str(option) for option in options]
        if self.same_framework and a.shape == b.shape and (not fits or fits[0].keeps_order):
            options, shown = [layouts.unchanged(a.shape)], []
        elif not fits and self._may_follow_flatten(a):
            shown.append("or one that also reorders the inputs, if the layer follows a flatten")
        if fits is None and self.verify:
            self.problems[name] = f"does not hold the values of {source!r}, in any layout"
        elif not options:
            self.problems[name] = f"has shape {b.shape}, but {source!r} has {a.shape}"
        elif len(shown) > 1:
            self.problems[name] = (
                f"is {source!r}, but its values do not show the layout. Map it to "
                f"({source!r}, function) with the right one of: {'; '.join(shortened(shown))}"
            )
        else:
            self.links[name] = Link((source,), options[0], True, how, fits is not None)

    def _may_follow_flatten(self, about: Summary) -> bool:
        """Whether a matrix could take the output of one of the source's convolutions."""
        shapes = [other.shape for other in self.sources.values() if len(other.shape) > 2]
        channels = {max(shape[0], shape[-1]) for shape in shapes} - {0, 1}
        return len(about.shape) == 2 and any(
            n > c and n % c == 0 for n in about.shape for c in channels
        )

    def _why_not(
        self, name: str, candidates: Mapping[str, Any], pending: Mapping[str, Mapping[str, Any]]
    ) -> str:
        free = [source for source in candidates if source not in self.taken]
        if len(free) > 1:
            return f"has the values of several tensors. Map it to one of {listed(free)}"
        if free and (rivals := [t for t in pending if t != name and free[0] in pending[t]]):
            return f"has the values of {free[0]!r}, but so has {listed(rivals)}. Map each of them"
        if candidates and not free:
            return f"has the values of {listed(list(candidates))}, which went to another tensor"
        left = [source for source in self.sources if source not in self.taken]
        if self.verify and (named := [s for s in self.names.sources_for(name) if s in left]):
            return f"has the name of {listed(named)}, but not its values in any layout"
        alike = [source for source in left if self.sources[source].size == self.targets[name].size]
        hint = (
            f"Of its size are {listed(alike)}" if alike else f"Left over: {listed(left) or 'none'}"
        )
        return f"matches no tensor by {'value' if self.verify else 'value or name'}. {hint}"


def _summaries(weights: Weights) -> dict[str, Summary]:
    return {name: summarise(weights[name]) for name in progress(weights, "reading weights")}
