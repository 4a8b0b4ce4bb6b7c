"""Which of B's tensors is which of A's, and in what layout."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from lion_conformance._common.arrays import norm, wide
from lion_core._util.lazy import Lazy
from lion_core._util.lists import listed, shortened

from ..mapping import Link, Matching, match
from ..mapping.layouts import Layout, Shape, by_shape
from ..mapping.patterns import alternatives
from ..trace import Trace
from .gaps import Arrays, Gaps, epsilon, gap, only
from .report import Finding
from .shortlist import Shortlist, sample

#: Runs that have drifted no further apart than this can still be paired by their values.
_NEAR = 0.05
#: The gradients of this many steps decide between those, if one gap is this share of the next.
_STEPS, _CLEARLY = 3, 0.5
#: Tensors with up to this many elements stay in memory.
_SMALL = 2**12


class Pairing(NamedTuple):
    """Tensors go by their names in A.

    Attributes:
        finding: Set if a tensor has no partner because the weights are not the same.
        doubt: Why some tensors that do have a partner could not be paired.
    """

    links: dict[str, Link]
    finding: Finding | None
    doubt: str
    notes: list[str]

    def as_a(self, arrays: Arrays) -> Arrays:
        """B's arrays, with A's names and layouts."""
        held = {n: link for n, link in self.links.items() if all(s in arrays for s in link.sources)}
        return Lazy({name: partial(link.apply, arrays) for name, link in held.items()})

    def partners(self, side: int) -> dict[str, str]:
        """For each tensor of that side, one of the other's."""
        pairs = [(name, source) for name, link in self.links.items() for source in link.sources]
        return {pair[side]: pair[1 - side] for pair in pairs}

    def modules(self) -> dict[str, str]:
        """For each of A's modules that has weights, B's."""
        return {layer_of(name): layer_of(other) for name, other in self.partners(0).items()}

    def odd_squares(self) -> list[str]:
        """A square matrix that was copied as it is has the right values, but is the wrong layer."""
        links = self.links.items()
        layouts = {n: link.arrange for n, link in links if isinstance(link.arrange, Layout)}
        shapes = {n: min(x.shape, x.source_shape, key=len) for n, x in layouts.items()}
        matrices = {n: shape for n, shape in shapes.items() if len(shape) == 2 and min(shape) > 1}
        squares = [name for name, shape in matrices.items() if shape[0] == shape[1]]
        others = matrices.keys() - squares or matrices
        transposed = any(not layouts[name].keeps_order for name in others)
        return [name for name in squares if layouts[name].keeps_order == transposed]


def pair(a: Trace, b: Trace, first: int, mapping: Mapping[str, Any]) -> Pairing:
    """Match the earliest weights that both have. `first` is the first step that both hold."""
    together = a.start.updates == b.start.updates
    ours, theirs = (t.start.weights if together else t.weights_before(first) for t in (a, b))
    step = (a.start.updates or 0) + 1 if together else first
    same_framework = a.start.framework == b.start.framework
    found = match(theirs, ours, mapping, verify=False, same_framework=same_framework)

    steps = range(first, min(first + _STEPS, a.numbers.stop, b.numbers.stop))
    grads = [(a.step(number).grads, b.step(number).grads) for number in steps]
    links = found.links | _by_nearness(found, (ours, theirs), grads)
    if found.problems.keys() - links.keys():
        links |= _fused(*_left_over(found, links), (ours, theirs), grads)
    links = {name: links[name] for name in ours if name in links}
    unpaired, free = _left_over(found, links)
    problems = {name: found.problems[name].partition(". ")[0] for name in unpaired}

    strangers = _strangers(problems, free, ours, theirs)
    sizes = sum(ours[name].size for name in problems), sum(theirs[name].size for name in free)
    regrouped = sizes[0] == sizes[1] and _alike(_joined(ours, problems), _joined(theirs, free))
    doubt = ""
    if problems and (regrouped or not strangers):
        lines = [f"{name!r} {problem}" for name, problem in problems.items()]
        advice = f"Left over in B: {listed(free)}. Pair them with --mapping."
        heading = "cannot tell which of B's tensors these of A are:"
        doubt = "\n  ".join([heading, *shortened(lines)]) + f"\n{advice}"
        if strangers or not links:
            raise ValueError(doubt)

    finding, notes = None, []
    if strangers:
        cause = "weights" if step == 1 or sizes[0] != sizes[1] else "earlier"
        message = (
            f"No tensor of B has the values that {listed(strangers)} had before step {step}. "
            f"Left over in B: {listed(free) or 'none'}."
        )
        summary = f"the {'initial ' * (step == 1)}values of {strangers[0]!r}"
        summary = summary if free else f"only A trains {strangers[0]!r}"
        finding = Finding(cause, step, strangers[0], summary, message)
    elif free and not doubt and None not in mapping.values():
        summary = f"only B trains {free[0]!r}"
        finding = Finding("weights", step, free[0], summary, f"A lacks {listed(free)}.")
    elif free:
        notes.append(f"Not compared, in B: {listed(free)}.")
    if skipped := [name for name in ours if name not in links]:
        notes.append(f"Not compared, in A: {listed(skipped)}.")
    if not links and not finding:
        raise ValueError("the mapping leaves no tensor to compare")
    return Pairing(links, finding, doubt, notes)


def layer_of(name: str) -> str:
    """The module that holds a weight, by the name that its sketches have."""
    return re.sub(r"[./]?[^./]*$", "", name.removesuffix("/value").removeprefix("params/"), count=1)


def layer_scales(gaps: Gaps, least: float = 0.0) -> dict[str, float]:
    """For each tensor, the size of the largest in its module."""
    layers = _grouped(list(gaps.each), layer_of).values()
    sizes = [max(least, *(gaps.each[name].size for name in own)) for own in layers]
    return {name: size for own, size in zip(layers, sizes, strict=True) for name in own}


def _left_over(found: Matching, links: Mapping[str, Link]) -> tuple[list[str], list[str]]:
    """Of A, and of B."""
    taken = {source for link in links.values() for source in link.sources}
    free = [name for name in found.unused if name not in taken]
    return [name for name in found.problems if name not in links], free


def _fused(
    names: list[str],
    free: list[str],
    weights: tuple[Arrays, Arrays],
    grads: list[tuple[Arrays, Arrays]],
) -> dict[str, Link]:
    """A query, key and value that are one on the other side: by weights, and then by gradients."""

    def matched(targets: list[str], sources: list[str], mapping: Any = None) -> Matching:
        ours, theirs = (only(x, own) for x, own in zip(weights, (targets, sources), strict=True))
        return match(theirs, ours, mapping, verify=False)

    def apart(links: Mapping[str, Link], a: Arrays, b: Arrays) -> float:
        held = Pairing(dict(links), None, "", []).as_a(b)
        return Gaps(a, held).overall.relative()

    found: dict[str, Link] = {}
    for key, choices in matched(names, free).drafts.items():
        targets, ranked = [key] if key in names else alternatives(key), []
        for choice in choices if isinstance(choices, list) else ():
            sources = [choice] if choice in free else alternatives(choice)
            links = (
                {}
                if len(sources) == len(targets)
                else matched(targets, sources, {key: choice}).links
            )
            if len(links) == len(targets) and apart(links, *weights) <= _NEAR:
                ranked.append((sum(apart(links, *step) for step in grads), links))
        if best := _clearly_best(sorted(ranked, key=itemgetter(0))):
            found |= best[1]
    return found


def _by_nearness(
    found: Matching,
    weights: tuple[Arrays, Arrays],
    grads: list[tuple[Arrays, Arrays]],
) -> dict[str, Link]:
    """Among the tensors and layouts with near weights, the one with clearly the nearest gradients.

    Fresh norms and biases are all equal, and stay so while a warm-up's lr is 0.
    """
    shapes = _grouped(found.unused, lambda source: weights[1][source].shape)
    by_layer = _grouped(found.unused, layer_of)
    partners = {layer_of(name): layer_of(link.sources[0]) for name, link in found.links.items()}

    small: dict[tuple[int, str], list[np.ndarray]] = {}

    def arrays(side: int, name: str) -> list[np.ndarray]:
        """The weight, and its gradients at a size of 1, since a loop may scale or clip them."""
        if (side, name) in small:
            return small[side, name]
        weight = weights[side][name]
        own = [step[side].get(name, np.zeros_like(weight)) for step in grads]
        with np.errstate(all="ignore"):
            scaled = [weight, *(grad / (norm(grad) or 1) for grad in own)]
        return small.setdefault((side, name), scaled) if weight.size <= _SMALL else scaled

    @cache
    def shortlist(target: Shape) -> Shortlist[tuple[str, Layout]]:
        options = [
            (s, x) for shape in shapes for x in _layouts(shape, target) for s in shapes[shape]
        ]
        return Shortlist(options, (sample(*map(x, arrays(1, s))) for s, x in options))

    def candidates(name: str) -> Iterator[tuple[float, str, Layout]]:
        own = arrays(0, name)
        siblings = by_layer.get(partners.get(layer_of(name)), [])
        options = [(s, x) for s in siblings for x in _layouts(weights[1][s].shape, own[0].shape)]
        for source, layout in options or shortlist(own[0].shape).nearest(sample(*own)):
            theirs = [layout(x) for x in arrays(1, source)]
            if (apart := gap(own[0], theirs[0]).relative()) <= _NEAR:
                gaps = (gap(*pair).relative() for pair in zip(own[1:], theirs[1:], strict=True))
                yield apart + sum(gaps), source, layout

    ranked = {name: sorted(candidates(name), key=itemgetter(0)) for name in found.problems}
    links, left = {}, set(found.unused)
    for name in sorted(filter(ranked.get, ranked), key=lambda name: ranked[name][0][0]):
        if best := _clearly_best([each for each in ranked[name] if each[1] in left]):
            links[name] = Link((best[1],), best[2], True, "values", False)
            left.remove(best[1])
    return links


def _clearly_best(ranked: list[tuple[Any, ...]]) -> tuple[Any, ...] | None:
    """Each begins with its gap."""
    is_clear = len(ranked) == 1 or (ranked and ranked[0][0] < _CLEARLY * ranked[1][0])
    return ranked[0] if is_clear else None


def _layouts(source: Shape, target: Shape) -> list[Layout]:
    """Orders of whole axes, or else the ways to split or join axes, as for attention heads."""
    size = math.prod(source)
    if (
        (whole := by_shape(source, target))
        or len(source) == len(target)
        or size != math.prod(target)
    ):
        return whole
    rows = sorted({math.prod(source[:axis]) for axis in range(1, len(source))} - {0, 1, size})
    transposed = [Layout(source, (n, size // n), (1, 0), target) for n in rows if len(target) > 1]
    return [Layout(source, (size,), (0,), target), *transposed]


def _strangers(names: Iterable[str], free: list[str], ours: Arrays, theirs: Arrays) -> list[str]:
    """Those of A's tensors whose values no free tensor of B has, in any order."""
    sizes = _grouped(free, lambda source: theirs[source].size)

    @cache
    def shortlist(size: int) -> Shortlist[str]:
        sources = sizes.get(size, [])
        return Shortlist(sources, (sample(np.sort(wide(theirs[source]))) for source in sources))

    def is_stranger(name: str) -> bool:
        own = ours[name]
        near = shortlist(own.size).nearest(sample(np.sort(wide(own))))
        return not any(_alike(own, theirs[source]) for source in near)

    return list(filter(is_stranger, names))


def _grouped(names: list[str], key: Callable[[str], Any]) -> dict[Any, list[str]]:
    groups: dict[Any, list[str]] = {}
    for name in names:
        groups.setdefault(key(name), []).append(name)
    return groups


def _alike(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether two tensors hold the same values, in any order."""
    return gap(np.sort(wide(a)), np.sort(wide(b))).relative() <= max(1e-4, epsilon(a, b))


def _joined(arrays: Arrays, names: Any) -> np.ndarray:
    return np.concatenate([np.zeros(0), *(wide(arrays[name]) for name in names)])
