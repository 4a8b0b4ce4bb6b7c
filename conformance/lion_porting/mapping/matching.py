"""Settling each target: by the user's mapping, then by values, then by structure and names."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any

import numpy as np

from lion_core._util.lists import listed, shortened
from lion_core._util.progress import progress

from . import arranging, draft, explicit, layouts, structure
from .conventions import Model
from .known import Known
from .layouts import Layout
from .links import Link, Matching
from .names import Names, split
from .values import Summary, all_equal, casts_between, fingerprint, summaries, summarise

Weights = Mapping[str, np.ndarray]
#: For each open target, the sources with its values. Targets with the same ones share one set, so
#: that work on it is done once: thousands of tensors may all be zero.
_Pending = dict[str, frozenset[str]]


def match(
    source: Weights,
    target: Weights,
    mapping: Any = None,
    *,
    verify: bool = True,
    same_framework: bool = False,
    conventions: bool = False,
    known: tuple[Known, Known] = (Known(), Known()),
) -> Matching:
    """Find each target tensor among the source's. It never guesses: see `Matching.check`.

    Args:
        source: Weights by name. They are read one at a time, so they may be loaded on demand.
        target: Likewise.
        mapping: By target name: a source's name; `(name, function)` or `(names, function)`, where
            the function makes the target's array of the sources'; or None to skip the target.
            It may have patterns, and be in a file: see `explicit`.
        verify: If false, a target whose values are not the source's may be settled by its name or
            the mapping. Its link is then not `verified`.
        same_framework: Where values do not show a layout, equal shapes mean equal layouts.
        conventions: Also go by the layers' sizes and numbers, and by each framework's usual layout.
        known: Of the source's model and the target's.
    """
    return _Matcher(source, target, verify, same_framework, conventions, known).run(mapping)


class _Matcher:
    def __init__(
        self,
        source: Weights,
        target: Weights,
        verify: bool,
        same: bool,
        conventions: bool,
        known: tuple[Known, Known],
    ) -> None:
        self.source, self.target = source, target
        self.verify, self.same_framework = verify, same
        self.sources = summaries(source)
        self.targets = summaries(target)
        self.names = Names(source, target)
        self.conventions = conventions
        self.old, self.new = (
            Model({name: about.shape for name, about in side.items()}, own)
            for side, own in zip((self.sources, self.targets), known, strict=True)
        )
        self.assumed: dict[str, Layout] = {}
        self.doubts: dict[str, str] = {}
        self.drafts: dict[str, Any] = {}
        self.compared: dict[tuple[bytes, bytes], list[Layout] | None] = {}
        self.links: dict[str, Link] = {}
        self.problems: dict[str, str] = {}
        self.taken: set[str] = set()

    def run(self, mapping: Any) -> Matching:
        entries = explicit.read(mapping, self.sources, self.targets)
        for name, entry in entries.items():
            self._follow(name, entry)
            if name in self.links and self.links[name].whole:
                self.names.learn(entry.sources[0], name)
        pending = self._candidates([name for name in self.targets if name not in entries])
        self._settle_unique(pending, learn=True)
        if self.conventions and not self.verify:
            self._settle_named(pending, only_learnt=True)
            self._settle_by_structure(pending)
        self._settle_named(pending)
        if self.conventions and self.verify and pending:
            self._settle_by_structure(pending)
        self._settle_unique(pending, learn=False)
        self.problems.update(self._why_not(pending))
        read = {source for link in self.links.values() for source in link.sources}
        unused = [name for name in self.sources if name not in read]
        drafts = {name: self.drafts.get(name, []) for name in self.targets if name in self.problems}
        return Matching(
            {name: self.links[name] for name in self.targets if name in self.links},
            {name: self.problems[name] for name in self.targets if name in self.problems},
            unused,
            draft.with_fused(drafts, [self.old[name] for name in unused], self.new),
            self.assumed,
        )

    def _follow(self, name: str, entry: explicit.Entry) -> None:
        self.taken.update(entry.sources)
        if entry.arrange is not None:
            given = [self.source[source] for source in entry.sources]
            explicit.check_function(name, entry.arrange, given, self.targets[name].shape)
            self._link(name, entry.sources, entry.arrange, "mapping")
        elif entry.parts or len(entry.sources) > 1:
            self._regroup(name, entry.sources, entry.parts or (name,), "mapping")
        elif entry.sources:
            self._settle(name, entry.sources[0], "mapping")

    def _link(self, name: str, sources: tuple[str, ...], arrange: Any, how: str) -> None:
        if (verified := self._holds(name, sources, arrange)) or not self.verify:
            whole = len(sources) == 1 and self.sources[sources[0]].size == self.targets[name].size
            self.links[name] = Link(sources, arrange, whole, how, verified)
        else:
            self.problems[name] = f"does not hold what its {how} makes of {listed(list(sources))}"

    def _holds(self, name: str, sources: Sequence[str], arrange: Any) -> bool:
        made, found = np.asarray(arrange(*(self.source[x] for x in sources))), self.target[name]
        casts = casts_between(summarise(made).precision, self.targets[name].precision)
        return any(all_equal(dtype, made, found) for dtype in casts)

    def _regroup(self, name: str, sources: tuple[str, ...], parts: Sequence[str], how: str) -> None:
        """Link one of the `parts` of a fused source, or a target that fuses several sources."""
        ways = arranging.regrouped([self.old[x] for x in sources], [self.new[x] for x in parts])
        options = [way[parts.index(name)] for way in ways]
        if len(options) > 1 and not self.targets[name].constant:
            options = [x for x in options if self._holds(name, sources, x)] or options
        if len(options) == 1:
            self._link(name, sources, options[0], how)
        else:
            why = (
                "their names do not show which axis has the outputs" if options else "sizes differ"
            )
            self.problems[name] = (
                f"cannot be made of {listed(list(sources))} as one of {listed(list(parts))}: {why}"
            )
            self.drafts[name] = draft.choice_of_source(sources)

    def _settle_by_structure(self, pending: _Pending) -> None:
        """A pair of layers counts only if values and the mapping have said nothing else of them."""
        free = self.old.keys() - self.taken
        pairs = structure.pairs(self.old.layers_of(free), self.new.layers_of(pending))
        for layer, in_doubt in pairs:
            linked = [(x, a) for a, b in layer for x in b if x in self.links]
            if any(self.links[name].sources != sources for name, sources in linked):
                continue
            if in_doubt and not linked:
                self.doubts |= {name: sources[0] for sources, parts in layer for name in parts}
                continue
            for sources, parts in layer:
                if not (free >= set(sources) and pending.keys() >= set(parts)):
                    continue
                single = len(sources) == len(parts) == 1
                if single and self.verify and self._fits(sources[0], parts[0]) is None:
                    continue
                self.taken.update(sources)
                for name in parts:
                    del pending[name]
                    if single:
                        self._settle(name, sources[0], "structure")
                    else:
                        self._regroup(name, sources, parts, "structure")

    def _candidates(self, targets: list[str]) -> _Pending:
        """Only tensors that share landmarks are compared, and of equal ones only the first."""
        olds = _twins(self.sources, (name for name in self.sources if name not in self.taken))
        news = _twins(self.targets, targets)
        precisions: dict[int, tuple[set[str], set[str]]] = defaultdict(lambda: (set(), set()))
        for side, model in enumerate((self.sources, self.targets)):
            for about in model.values():
                precisions[about.size][side].add(about.precision)

        def keys(about: Summary, side: int) -> Iterator[tuple[Any, ...]]:
            """For each precision that the other side has at this size, and each cast to it."""
            for other in precisions[about.size][1 - side]:
                pair = (other, about.precision) if side else (about.precision, other)
                for dtype, marks in product(casts_between(*pair), about.landmarks):
                    yield dtype, about.size, pair, fingerprint(marks, dtype)

        index = defaultdict(list)
        for name in olds:
            for key in keys(self.sources[name], 0):
                index[key].append(name)

        @cache
        def by_fingerprint(key: tuple[Any, ...]) -> dict[int, list[str]]:
            found = defaultdict(list)
            for name in index[key]:
                found[fingerprint(self.source[name], key[0])].append(name)
            return found

        def near(name: str) -> Iterator[str]:
            for key in keys(self.targets[name], 1):
                if len(index[key]) < 2:
                    yield from index[key]
                else:
                    yield from by_fingerprint(key)[fingerprint(self.target[name], key[0])]

        with_twins = cache(lambda firsts: frozenset(s for first in firsts for s in olds[first]))
        found: _Pending = {}
        for name in progress(news, "matching weights"):
            fitting = frozenset(s for s in near(name) if self._fits(s, name) is not None)
            found |= dict.fromkeys(news[name], with_twins(fitting))
        return {name: found[name] for name in targets}

    def _fits(self, source: str, target: str) -> list[Layout] | None:
        """The layouts that the values allow; none if they are constant, None if they differ."""
        key = self.sources[source].digest, self.targets[target].digest
        if key not in self.compared:
            self.compared[key] = self._compare(source, target)
        return self.compared[key]

    def _compare(self, source: str, target: str) -> list[Layout] | None:
        a, b = self.sources[source], self.targets[target]
        if a.size != b.size:
            return None
        for dtype in casts_between(a.precision, b.precision):
            marks = zip(a.landmarks, b.landmarks, strict=False)
            if all(fingerprint(x, dtype) != fingerprint(y, dtype) for x, y in marks):
                continue
            if a.constant and b.constant:
                return (
                    []
                    if layouts.by_shape(a.shape, b.shape) or self._usual(source, target)
                    else None
                )
            if fits := layouts.by_values(self.source[source], self.target[target], dtype):
                return fits
        return None

    def _claims(self, pending: _Pending) -> tuple[dict[frozenset[str], list[str]], Counter[str]]:
        """The free sources in each set of candidates, and how many targets could have each."""
        free, claims = {}, Counter[str]()
        for candidates, targets in Counter(pending.values()).items():
            free[candidates] = sorted(candidates - self.taken)
            claims.update(dict.fromkeys(free[candidates], targets))
        return free, claims

    def _settle_unique(self, pending: _Pending, learn: bool) -> None:
        """Settle the targets with one free candidate that no other target has."""
        free, claims = self._claims(pending)
        for name, candidates in list(pending.items()):
            if len(free[candidates]) == 1 and claims[source := free[candidates][0]] == 1:
                telling = not self.targets[name].constant
                if telling or self.verify:  # Fresh zeros and ones may match by chance.
                    del pending[name]
                    self._settle(name, source, "values")
                if telling and learn:
                    self.names.learn(source, name)

    def _settle_named(self, pending: _Pending, only_learnt: bool = False) -> None:
        named = {}
        for name, candidates in pending.items():
            sources = [s for s in self.names.sources_for(name) if s not in self.taken]
            if (only_learnt or name in self.doubts) and not self.names.is_learnt(name):
                continue
            if self.verify or (candidates and not self.targets[name].constant):
                sources = [source for source in sources if source in candidates]
            if len(sources) == 1:
                named[name] = sources[0]
        claims = Counter(named.values())
        for name, source in named.items():
            if claims[source] == 1:
                del pending[name]
                self._settle(name, source, "name")

    def _settle(self, name: str, source: str, how: str) -> None:
        """Link the target to its source, if the layout is certain."""
        self.taken.add(source)
        a, b, fits = self.sources[source], self.targets[name], self._fits(source, name)
        options = fits or layouts.by_shape(a.shape, b.shape)
        old, new = self.old[source], self.new[name]
        usual, flattened = self._usual(source, name), ""
        is_alike = self.same_framework and self._held_alike(source, name)
        if is_alike and a.shape == b.shape and (not fits or fits[0].keeps_order):
            options = [layouts.unchanged(a.shape)]
        elif not fits:
            is_torch = new.inputs_first is False  # Its layers come in their order.
            model, own = (self.new, name) if is_torch else (self.old, source)
            alike = usual is not None and old.inputs_first == new.inputs_first
            flattened = "inputs" * (not alike and model.may_follow_flatten(own))
            if self.conventions and self.old.channels_last != self.new.channels_last:
                model, own = (self.old, source) if self.new.channels_last else (self.new, name)
                flattened = flattened or "outputs" * model.may_precede_unflatten(own)
            if usual:
                options = [usual]
            elif self.conventions and options and arranging.may_be_transposed(old, new):
                options = self._transposed_convolutions(source, name, options)
            elif old.is_certain and new.is_certain and old.kind == new.kind == "kernel":
                options = []  # Its inputs would become outputs.
        elif usual and usual.flipped and self._holds(name, [source], usual):
            options = [usual]  # A symmetric window does not show the flip.
        shown = [str(option) for option in options]
        if flattened:
            place = "follows a flatten" if flattened == "inputs" else "feeds a convolution"
            shown.append(f"or one that also reorders the {flattened}, if the layer {place}")
        if fits is None and self.verify:
            self.problems[name] = f"does not hold the values of {source!r}, in any layout"
        elif not options:
            self.problems[name] = f"has shape {b.shape}, but {source!r} has {a.shape}"
        elif len(shown) > 1:
            self.problems[name] = (
                f"is {source!r}, but its values do not show the layout. Map it to "
                f"({source!r}, function) with the right one of: {'; '.join(shortened(shown))}"
            )
            self.drafts[name] = draft.choice_of_layout(source, options, flattened)
        else:
            self.links[name] = Link((source,), options[0], True, how, fits is not None)

    def _held_alike(self, source: str, target: str) -> bool:
        """Within one framework too, flax's layers differ from equinox's, and Conv1D from Linear."""
        a, b = self.old[source], self.new[target]
        if a.kind != "kernel" or b.kind != "kernel" or not self.conventions:
            return True
        if a.is_certain and b.is_certain:
            return (a.inputs_first, a.adjoint) == (b.inputs_first, b.adjoint)
        if None not in (a.inputs_first, b.inputs_first) and a.inputs_first != b.inputs_first:
            return not a.comes_both_ways and (source.endswith(target) or target.endswith(source))
        return split(source)[-1] == split(target)[-1]

    def _transposed_convolutions(
        self, source: str, name: str, orders: list[Layout]
    ) -> list[Layout]:
        """Where both of flax's kinds fit, it is the default one unless the model has the other."""
        old, new = self.old[source], self.new[name]
        ways = arranging.convolutions(old, new)
        if not ways:
            window = tuple(range(len(orders[0].axes)))
            window = window[:-2] if new.inputs_first else window[2:]
            return [*orders, *(replace(x, flipped=window) for x in orders)]
        shown = (self.new if new.adjoint is None else self.old).adjoints
        if len(ways) == 1 or True in shown or not arranging.is_transposed(old, new):
            return ways
        if not shown:
            self.assumed[name] = ways[1]
        return ways[:1]

    def _usual(self, source: str, target: str) -> Layout | None:
        a, b = self.old[source], self.new[target]
        unsure = [x for x in (a, b) if not (x.is_certain or x.comes_both_ways)]
        is_alike = self.same_framework and split(source)[-1] == split(target)[-1]
        if is_alike and len(unsure) == 1 and a.inputs_first != b.inputs_first:
            return None  # One is a Conv1D's, and the other may be too.
        return arranging.conventional(a, b) if self.conventions else None

    def _why_not(self, pending: _Pending) -> Iterator[tuple[str, str]]:
        free, claims = self._claims(pending)
        shown = cache(lambda candidates: listed(free[candidates] or sorted(candidates)))
        sharing, by_size = defaultdict(list), defaultdict(list)
        rivals: dict[str, list[str]] = defaultdict(list)
        for name, candidates in pending.items():
            sharing[candidates].append(name)
        for candidates, names in sharing.items():
            for source in free[candidates]:
                rivals[source] += names[:2]
        left = [source for source in self.sources if source not in self.taken]
        for source in left:
            by_size[self.old[source].size, self.old[source].kind == "bias"].append(source)

        for name, candidates in pending.items():
            own = free[candidates]
            named = [s for s in self.names.sources_for(name) if s not in self.taken]
            size, is_bias = self.new[name].size, self.new[name].kind == "bias"
            alike = by_size[size, is_bias] or by_size[size, not is_bias]
            if name in self.doubts and len(own) != 1:
                likely = self.doubts[name]
                why = f"is {likely!r} only if both models run these layers in the order of their "
                why += "numbers, which nothing shows. Map its layer"
                own = [likely, *(x for x in own or alike if x != likely)]
            elif len(own) > 1:
                why = f"has the values of several tensors. Map it to one of {shown(candidates)}"
            elif own and claims[own[0]] > 1:
                rival = next(other for other in rivals[own[0]] if other != name)
                more = f" and {claims[own[0]] - 2} more" * (claims[own[0]] > 2)
                why = f"has the values of {own[0]!r}, but so has {rival!r}{more}. Map each of them"
            elif candidates and not own:
                why = f"has the values of {shown(candidates)}, which went to another tensor"
            elif self.verify and named:
                why = f"has the name of {listed(named)}, but not its values in any layout"
            else:
                hint = "Of its size are" if alike else "Left over:"
                why = f"matches no tensor by {'value' if self.verify else 'value or name'}."
                why += f" {hint} {listed(alike or left) or 'none'}"
            self.drafts[name] = draft.choice_of_source(own or alike)
            yield name, why


def _twins(summaries: Mapping[str, Summary], names: Iterable[str]) -> dict[str, list[str]]:
    """The names of equal tensors, under the first of them."""
    groups = defaultdict(list)
    for name in names:
        groups[summaries[name].digest].append(name)
    return {group[0]: group for group in groups.values()}
